"""What a history's jobs compute: the real step, or a hash of the state, the batch and the rate that stands for it."""

import functools
import hashlib
from types import SimpleNamespace

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from longstride.trainer import state as states
from longstride.trainer import step as real
from longstride.trainer.checkpoint import save
from longstride.trainer.checkpoint.format import arrays
from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.format.fingerprint import fingerprint_in_numpy, to_hex
from longstride.trainer.distributed.compilation_cache import enable_compilation_cache
from longstride.trainer.evaluation import evaluator
from longstride.trainer.evaluation.results import Totals
from longstride.trainer.optimizer.choice import make_optimizer
from longstride.trainer.run.diagnostics import make_diagnostics
from support.whole_runs.host import replace_everywhere

WEIGHTS = "params/final_norm"
"""The array by which a history knows whose weights a checkpoint or an evaluation has."""


class Ready(np.ndarray):
    """A result that has reached the host."""

    def is_ready(self):
        return True

    def block_until_ready(self):
        return self

    copy_to_host_async = block_until_ready


def digest(*values):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(values))).digest()


def weights_of(params):
    return to_hex(fingerprint_in_numpy(np.asarray(named_arrays({"params": params})[WEIGHTS])))


def validation_loss(weights):
    return 1 + int(weights, 16) % 4096 / 4096


def install(monkeypatch, is_real, take_step):
    """Every step goes through `take_step(step, state, batch, lr, requests)`."""
    compile_step, programs = real.compile_step, {}

    def compiled(config, mesh, shape, **options):
        if not is_real:
            return functools.partial(take_step, _hash_step), None
        model = config.model.model_dump_json(exclude={"init_from"})
        key = (model, config.train.microbatches, bool(config.divergence.replay_every), mesh, shape)
        if key not in programs:
            programs[key] = compile_step(config, mesh, shape, **options)
        return functools.partial(take_step, programs[key][0]), programs[key][1]

    replace_everywhere(monkeypatch, compile_step, compiled)
    replace_everywhere(monkeypatch, enable_compilation_cache, lambda *_: None)  # It would outlast the test.
    monkeypatch.setattr(
        evaluator.Evaluator, "_add_up", lambda _, params, *more: Totals(validation_loss(weights_of(params)), 1, 1)
    )
    if is_real:
        start_writing = arrays.start_writing
        # Orbax's own threads would outlive a kill.
        monkeypatch.setattr(arrays, "start_writing", lambda *arguments: start_writing(*arguments)() or int)
    else:
        monkeypatch.setattr(evaluator, "_text_totals", _no_totals)
        replace_everywhere(monkeypatch, make_optimizer, lambda *_: SimpleNamespace(init=_new_moment))
        no_norms = SimpleNamespace(lower=lambda *_: SimpleNamespace(compile=lambda: lambda *_: None))
        replace_everywhere(monkeypatch, make_diagnostics, lambda *_: no_norms)
        replace_everywhere(monkeypatch, states.init_state, _initial_state)
        replace_everywhere(monkeypatch, states.abstract_state, _abstract_state)
        _use_plain_arrays(monkeypatch)


def _state(source, step, sharding):
    weights, moment = np.frombuffer(source, np.uint16).astype(np.float32).reshape(2, -1)
    state = states.TrainState({"final_norm": weights}, {"mu": {"final_norm": moment}}, np.int32(step), *[None] * 3)
    return jax.device_put(state, sharding)


def _initial_state(config, mesh):
    return _state(
        digest(config.run.seed, config.model.init_std, config.optimizer.initial_loss_scale),
        0,
        NamedSharding(mesh, PartitionSpec()),
    )


@functools.cache
def _shapes(mesh):
    state = _state(digest(), 0, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), state)


def _abstract_state(config, mesh):
    return _shapes(mesh)


def _new_moment(params):
    return {"mu": params}


def _hash_step(state, batch, lr, requests):
    source, targets = digest(state, batch, lr), np.asarray(batch.loss_mask).sum(axis=1)
    loss = np.float32(2 + source[0] / 2048)
    found = {
        "loss": loss,
        "targets": targets.sum(),
        "batch_hash": np.frombuffer(digest(batch)[:8], np.uint32),
        "requests": np.asarray(requests).max(),
        "row_losses": loss * targets,
        "row_targets": targets,
        "row_witnesses": np.frombuffer(source, np.uint32)[: len(targets)],
    }
    zeros = {name: 0 for name in real.StepMetrics._fields if name not in real.StepMetrics._field_defaults}
    return _state(source, np.asarray(state.step) + 1, state.step.sharding), real.StepMetrics(**zeros | found)


def _no_totals(model, mesh, params, batch):
    return jax.numpy.ones((len(batch.tokens), evaluator.TEXTS_A_ROW, 2))


def _use_plain_arrays(monkeypatch):
    """A file for each array, in place of Orbax and TensorStore."""

    def start_writing(folder, state):
        for name, array in state.items():
            (folder / name.replace("/", ".")).write_bytes(np.asarray(array).tobytes())
        return int

    def load(folder, name, like):
        return np.fromfile(folder / name.replace("/", "."), like.dtype).reshape(like.shape)

    def read(folder, wanted):
        return {name: jax.device_put(load(folder, name, like), like.sharding) for name, like in wanted.items()}

    def read_back(stored):
        folder = stored.folder.path / "arrays"
        return SimpleNamespace(
            fingerprint=lambda name, _: fingerprint_in_numpy(load(folder, name, stored.arrays[name]))
        )

    monkeypatch.setattr(arrays, "start_writing", start_writing)
    monkeypatch.setattr(arrays, "finish_writing", lambda folder: None)
    monkeypatch.setattr(arrays, "read", read)
    monkeypatch.setattr(save, "PieceReader", read_back)
