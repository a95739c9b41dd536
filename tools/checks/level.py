"""muP's coordinate check: with `model.base`, training changes the activations about equally at every model size."""

import json
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from longstride.data.batch import Batch
from longstride.tools.checks.verdict import Verdict
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.engine import forward, head
from longstride.trainer.engine.layer_loop import LayerLoop
from longstride.trainer.engine.layer_weights import gather_outer
from longstride.trainer.model import vocabulary
from longstride.trainer.model.compute_spec import compute_spec
from longstride.trainer.model.params import Params, param_specs
from longstride.trainer.model.slots import stored_weights
from longstride.trainer.model.transfer import is_hidden
from longstride.trainer.parallel.mesh import build_mesh
from longstride.trainer.state import init_state
from longstride.trainer.step import make_step, place_requests

NARROW, WIDER, DEEPER = 32, 8, 6
LEAST, MOST = 0.25, (2.0, 2.0, 4.0)
"""The bounds on the three ratios. The random part of a change rightly falls with the square root of the size. A deeper
model also starts with a smaller residual stream, so its norms magnify a change."""
_STEPS, _TOKENS, _VOCABULARY, _MOST_EXPERTS = 3, 8, 256, 4
_GENTLY = 0.01
"""The check uses this share of the learning rate, as in a warm-up, since the norms would hide a large change."""


def check_level(config: Config, batch: Batch) -> Verdict:
    """Compares a small, a wider and a deeper model that are built from the config's parts, on one device."""
    if config.model.base is None:
        return Verdict(None, "model.base is not set")
    mesh = build_mesh(MeshConfig(), jax.local_devices()[:1])
    batch = Batch(*(array[:, :_TOKENS] for array in batch))
    batch = batch._replace(tokens=batch.tokens % _VOCABULARY, labels=batch.labels % _VOCABULARY)
    batch = batch._replace(loss_mask=np.ones_like(batch.loss_mask))
    small, wide, deep = (_moved(_resized(config, *by), mesh, batch) for by in ((1, 1), (WIDER, 1), (1, DEEPER)))
    if not all(0 < each < math.inf for each in small):
        return Verdict(False, f"{_STEPS} steps moved nothing, or gave no finite result. Look at optimizer.lr")
    ratios = wide[0] / small[0], wide[1] / small[1], deep[0] / small[0]
    detail = (
        f"{_STEPS} steps moved the layers' results {ratios[0]:.2f} times as far at {WIDER} times the width, the logits "
        f"{ratios[1]:.2f} times, and the layers' results {ratios[2]:.2f} times at {DEEPER} times the depth"
    )
    if all(LEAST <= ratio <= most for ratio, most in zip(ratios, MOST, strict=True)):
        return Verdict(True, detail)
    advice = "Does a part or an optimizer have its own scale?"
    return Verdict(False, f"{detail}. So the learning rate will not transfer. {advice}")


def _resized(config: Config, width: int, depth: int) -> Config:
    model, dim = config.model, NARROW * width
    pattern = list(dict.fromkeys(["default"] * bool(model.leading_layers) + list(model.pattern[: model.layers])))
    keys: dict[str, object] = {"layers": depth * max(len(pattern) + bool(model.leading_layers), 2)}
    keys |= {"pattern": f"[{','.join(pattern)}]", "dim": dim, "mlp_dim": 2 * dim, "heads": width, "kv_heads": width}
    keys |= {"vocab_size": _VOCABULARY, "compute_dtype": "float32", "fp8": "false", "dropout": 0}
    keys |= {"scan": "true", "attention": "reference", "remat": "none", "tie_embeddings": "false"}
    keys |= {key.removeprefix("model."): dim for key in model.split_dims}
    if model.experts:  # Every expert is active, since a change of routing would hide all other changes.
        count = min(model.experts.count, _MOST_EXPERTS)
        experts = {"count": count, "active": count, "groups": 1, "active_groups": 1, "shared_mlp_dim": "null"}
        experts |= {"mlp_dim": dim // 2, "dense_layers": min(model.leading_layers, 1)}
        keys |= {f"experts.{key}": value for key, value in experts.items()}
    if model.delta_net:
        keys |= {"delta_net.key_heads": width, "delta_net.value_heads": width}
    overrides = [f"model.{key}={value}" for key, value in keys.items()]
    config = with_overrides(config, [*overrides, "mesh=null", "train.microbatches=1", "divergence=null"])
    # Freeze the embedding and the norms. They change every size of model equally, which would hide a fault elsewhere.
    still = [
        path for path, w in stored_weights(config.model).items() if w.trained and not is_hidden(w) and path != "head"
    ]
    return with_overrides(config, [f"optimizer.frozen={json.dumps(still)}"])


def _moved(config: Config, mesh: Mesh, batch: Batch) -> list[float]:
    """The RMS of the change in each of `_activations`."""
    state, step = init_state(config, mesh), make_step(config, mesh)
    measure = jax.jit(partial(_activations, config.model, mesh))
    before = jax.device_get(measure(state.params, batch))
    for _ in range(_STEPS):
        state, _ = step(state, batch, np.float32(_GENTLY * config.optimizer.lr), place_requests(mesh, 0))
    after = measure(state.params, batch)
    return [float(jnp.sqrt(jnp.square(new - old).mean())) for old, new in zip(before, after, strict=True)]


def _activations(model: ModelConfig, mesh: Mesh, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """What the layers add to the embedding, and the logits."""
    spec = compute_spec(model, mesh)

    def on_device(params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        outer, context = gather_outer(spec, params), forward.context_of(spec, batch)
        x = embedded = vocabulary.embed(spec, outer["embedding"], batch.tokens)
        for layers in forward.loop_ranges(model):
            x = LayerLoop(spec, params, layers).apply(x, context)
        return x - embedded, head.logits_of(spec, outer)(forward.final_norm(spec, x, outer, context))

    run = forward.on_each_device(on_device, mesh, (param_specs(spec), forward.TOKENS), PartitionSpec())
    return run(params, batch)  # type: ignore[no-any-return]
