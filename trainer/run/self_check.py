"""Before a job's first step on a GPU, compares each GPU-only code path with a plain one on a small input."""

import json
import logging
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.engine.kernel_checks import refusal, verify_attention, verify_fp8, verify_grouped
from longstride.trainer.engine.training_spec import compiler_options, training_spec
from longstride.trainer.kernels.expert_tiles import obstacle
from longstride.trainer.model.compute_spec import compute_spec
from longstride.trainer.model.params import flatten, init_params
from longstride.trainer.model.random import Key
from longstride.trainer.model.slots import stored_weights
from longstride.trainer.parallel.axes import GATHERED_AXES, batch_parts, devices_along
from longstride.trainer.parallel.mesh import build_mesh

log = logging.getLogger(__name__)

_PLAIN = {"scan": "false", "remat": "none", "fp8": "false", "compute_dtype": "float32", "attention": "reference"}
_ROWS, _SEQ = 4, 128
_FLOAT16_SCALE = 1024.0


def check_gpu_paths(config: Config, mesh: Mesh) -> None:
    """Raises CheckFailedError if a kernel or the gradients are wrong. Every rank must call it."""
    spec = training_spec(config, mesh)
    if spec.precision.on_cpu:
        return
    verify_attention(spec)
    if config.eval.enabled and not spec.documents:  # Evaluation always keeps documents apart.
        verify_attention(compute_spec(config.model, mesh))
    if spec.fp8:
        verify_fp8(spec)
    if config.model.experts:
        verify_grouped(spec)
    verify_gradients(config, mesh)
    if jax.process_index() > 0:
        return
    if spec.attention == "blockwise" and config.model.attention == "auto":
        log.warning(f"Attention uses the blockwise kernel, which is slower than cuDNN's: {spec.cudnn_obstacle}.")
    if config.model.experts and config.model.experts.kernel == "auto" and spec.grouped_obstacle:
        log.warning(f"The experts use the loop, which is slower than the grouped kernel: {spec.grouped_obstacle}.")
    log.info(f"The {spec.attention} attention kernel{', the fp8 matmuls' * spec.fp8} and the gradients are right.")


def verify_gradients(config: Config, mesh: Mesh) -> float:
    """Compares a small model's gradients on the real mesh, with its loops and collectives, against unrolled layers in
    float32 on one device. Returns the largest error, as a share of that gradient's norm."""
    model, small, alone = config.model, _small(config, mesh), build_mesh(MeshConfig(), jax.local_devices()[:1])
    simpler = _PLAIN | ({"experts.kernel": "loop"} if model.experts else {})
    plain = with_overrides(small, [*(f"model.{key}={value}" for key, value in simpler.items()), "train.microbatches=1"])
    params = jax.device_get(jax.jit(partial(init_params, plain.model))(Key.of(0)))
    ids = np.random.default_rng(0).integers(small.model.vocab_size, size=(_ROWS, _SEQ + 1), dtype=np.int32)
    ones = np.ones((_ROWS, _SEQ), np.int32)
    batch = Batch(ids[:, :-1], ids[:, 1:], ones.cumsum(axis=1, dtype=np.int32) - 1, ones, ones > 0)

    def gradients(config: Config, mesh: Mesh, copies: int) -> dict[str, Any]:
        """Copies of the batch have the same mean gradient as the batch."""

        def run(params: Any, batch: Batch) -> Any:
            batch = jax.tree.map(lambda rows: jnp.tile(rows, (copies, 1)), batch)
            key = jnp.zeros(2, jnp.uint32)
            return loss_and_gradients(config, mesh, params, batch, key, _FLOAT16_SCALE * copies, crowded=False)[1]

        whole, options = NamedSharding(mesh, PartitionSpec()), compiler_options(training_spec(config, mesh))
        inputs = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__), (params, batch))
        return flatten(jax.device_get(jax.jit(run, out_shardings=whole, compiler_options=options)(*inputs)))

    found, wanted = gradients(small, mesh, batch_parts(mesh.shape)), gradients(plain, alone, 1)
    is_exact = model.compute_dtype == small.optimizer.reduce_dtype == "float32"
    tolerance = 0.3 if model.fp8 else 1e-3 if is_exact else 0.05
    counts = {path for path, weight in stored_weights(small.model).items() if not weight.trained}  # They are summed.
    wanted = {path: each for path, each in wanted.items() if path not in counts}
    # A gradient that is truly zero, such as that of a bias on the keys, is all rounding.
    least = 1e-3 * max(map(np.linalg.norm, wanted.values())) + 1e-12
    errors = {
        path: float(np.linalg.norm(found[path] - each) / max(np.linalg.norm(each), least))
        for path, each in wanted.items()
    }
    for path, error in errors.items():
        if not error <= tolerance:
            raise refusal(f"The backward pass is off by {error:.1%} in the gradient of {path}", "model.scan=false")
    return max(errors.values())


def _small(config: Config, mesh: Mesh) -> Config:
    """A small version of the model: at least five layers, each kind of layer twice, as narrow as the mesh allows."""
    model, sizes, gathered = config.model, mesh.shape, devices_along(mesh.shape, GATHERED_AXES)
    dim, width = math.lcm(128, gathered if model.splits_among(gathered) else 1), math.lcm(256, sizes["tensor"])
    heads = {"heads": sizes["tensor"] * math.lcm(2, sizes["context"]), "kv_heads": sizes["tensor"]}
    pattern = list(dict.fromkeys(["default"] * bool(model.leading_layers) + list(model.pattern[: model.layers])))
    keys: dict[str, object] = {"layers": max(5, 2 * len(pattern) + 1), "pattern": json.dumps(pattern)}
    keys |= {"dim": dim, "mlp_dim": width, "vocab_size": width, **heads}
    keys |= {"init_std": 0.05 * (128 / dim) ** 0.5, "scan": model.scans, "dropout": 0, "base": "null"}
    if model.experts:
        # In 16 bits all experts are made active, since otherwise rounding could change the router's choice.
        count, dense = math.lcm(8, sizes["expert"]), min(model.experts.dense_layers, 1)
        experts: dict[str, object] = {
            "count": count,
            "active": 2 if model.compute_dtype == "float32" else count,
            "dense_layers": dense,
            "dispatch": model.experts.dispatch_among(sizes["expert"]),
        }
        experts |= {"groups": 1, "active_groups": 1, "exchange_capacity": 0.5}  # This forces a second round.
        keys |= {f"experts.{key}": value for key, value in experts.items()}
        is_unfit = obstacle(model.compute_dtype, model.dim, model.experts.mlp_dim // sizes["tensor"], generation=9)
        kernel = "loop" if is_unfit else model.experts.kernel  # The small sizes would fit where the real ones do not.
        keys |= {"experts.mlp_dim": 128 * sizes["tensor"], "experts.kernel": kernel}
    if model.delta_net:  # With a small epsilon, the norm of a result near zero would magnify its rounding.
        keys |= {"delta_net.key_heads": heads["heads"], "delta_net.value_heads": 2 * heads["heads"]}
        keys |= {"delta_net.norm_eps": 0.01}
    if model.latent:
        keys |= {"kv_heads": heads["heads"]} | {key.removeprefix("model."): dim for key in model.split_dims}
    if model.window:  # A pattern that repeats within so few layers, and a window that hides something.
        keys |= {"window": _SEQ // 4, "window_pattern": "LG"}
    changes = [f"model.{key}={value}" for key, value in keys.items()]
    if config.optimizer.reduce_dtype == "bfloat16":  # Adding up equal copies would round the same way every time.
        changes.append("optimizer.reduce_dtype=float32")
    return with_overrides(config, [*changes, f"train.microbatches={2 * sizes['pipeline']}"])
