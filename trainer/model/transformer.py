"""The definition of the model. The engine runs these same modules on a mesh, and tests compare its results with
these."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from longstride.data.base.errors import InputError
from longstride.data.batch import Batch
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model import slots, vocabulary
from longstride.trainer.model.compute_spec import on_one_device
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.layer import Layer
from longstride.trainer.model.layer_kinds import layer_kinds
from longstride.trainer.model.mtp import MtpModule, later_batches
from longstride.trainer.model.params import Params, flatten, init_params
from longstride.trainer.model.part_module import PartModule, variable
from longstride.trainer.model.random import Key


class Transformer(nnx.Module):
    """The model as an `nnx.Module` on JAX's default device. It has no dropout and no fp8, which only training uses.

    Give it `rngs` for new weights, or `params` as a checkpoint holds them.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs | None = None, params: Params | None = None) -> None:
        if params is None:
            if rngs is None:
                raise InputError("Transformer needs rngs for new weights, such as rngs=nnx.Rngs(0), or params.")
            params = jax.jit(partial(init_params, config))(Key.of(jax.random.bits(rngs.params())))
        self.config, self._spec = config, on_one_device(config)
        weights, tables = flatten(jax.tree.map(jnp.asarray, params)), slots.tables(config)
        self.embedding = variable(tables["embedding"], weights["embedding"])
        self.layers = nnx.List([self._layer(number, params) for number in range(config.layers)])
        self.final_norm = PartModule(self._spec, slots.FINAL_NORM, weights)
        self.head = variable(tables["head"], weights["head"]) if "head" in tables else self.embedding
        has_output = slots.OUTPUT in slots.outer_slots(config)
        self.output = PartModule(self._spec, slots.OUTPUT, weights) if has_output else None
        modules = [(each, self._layer(each.layer, params)) for each in slots.mtp_slots(config)]
        self.mtp = nnx.List([MtpModule(self._spec, each, weights, layer) for each, layer in modules])

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        extras: Extras | None = None,
    ) -> Array:
        """Maps [rows, seq] token ids to float32 [rows, seq, vocab_size] logits.

        A token sees only the earlier ones with the same segment id, and by default a row is one document. By default
        positions count from the start of each document. `extras` collects the parts' own losses.
        """
        tokens, extras = jnp.asarray(tokens), extras or Extras()
        return self._logits([tokens], _context(self.config, tokens, segment_ids, positions), extras)[0]

    def mtp_logits(self, batch: Batch, extras: Extras | None = None) -> list[Array]:
        """The logits of the next token, and then each MTP module's, for one token further than the last."""
        tokens = [jnp.asarray(each.tokens) for each in (batch, *later_batches(self.config, batch))]
        context = _context(self.config, tokens[0], batch.segment_ids, batch.positions)
        return self._logits(tokens, context, extras or Extras())

    def loss(self, batch: Batch) -> Array:
        """What a training step minimizes: the mean loss of the scored targets, plus MTP's and the parts' own losses."""

        def mean(logits: Array, batch: Batch) -> Array:
            losses = vocabulary.objective(self.config)(logits.reshape(-1, logits.shape[-1]), batch.labels.ravel())
            return losses.sum(where=batch.loss_mask.ravel()) / jnp.maximum(batch.loss_mask.sum(), 1)

        extras, mtp = Extras(), self.config.mtp
        loss, *further = map(mean, self.mtp_logits(batch, extras), (batch, *later_batches(self.config, batch)))
        loss += mtp.weight * sum(further) / mtp.depth if mtp else 0
        return loss + extras.loss / jnp.maximum((batch.segment_ids > 0).sum(), 1)

    def _logits(self, tokens: list[Array], context: Context, extras: Extras) -> list[Array]:
        """`tokens` are the model's, and then those of as many MTP modules as are wanted."""
        x, *later = (vocabulary.embed(self._spec, self.embedding[...], each) for each in tokens)  # [rows x seq, dim]
        for number, layer in enumerate(self.layers):
            x, of_layer = layer(x, context, number)
            extras.losses += of_layer.losses
        hidden = [self.final_norm(x, context, extras)]
        for module, embedded in zip(self.mtp, later, strict=False):
            hidden.append(module(embedded, hidden[-1], context, extras))
        logits = (vocabulary.head_logits(self._spec, self.output, x, self.head[...]) for x in hidden)
        return [each.reshape(*tokens[0].shape, -1) for each in logits]

    def _layer(self, number: int, params: Params) -> Layer:
        name, layers = next((name, s.layers) for name, s in slots.stacks(self.config).items() if number in s.layers)
        weights = {path: jnp.asarray(stack[layers.index(number)]) for path, stack in flatten(params[name]).items()}
        return Layer(self._spec.for_layer(layer_kinds(self.config)[min(number, self.config.layers - 1)]), weights)


def _context(config: ModelConfig, tokens: Array, segment_ids: ArrayLike | None, positions: ArrayLike | None) -> Context:
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"The model takes [rows, seq] integer ids, but was given {tokens.dtype}{list(tokens.shape)}.")
    if not isinstance(tokens, jax.core.Tracer) and not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
        raise InputError(f"The ids run from {tokens.min()} to {tokens.max()}, but vocab_size is {config.vocab_size:,}.")
    segment_ids = jnp.broadcast_to(1 if segment_ids is None else jnp.asarray(segment_ids), tokens.shape)
    if positions is None:
        places, is_first = jnp.arange(tokens.shape[1]), segment_ids != jnp.roll(segment_ids, 1, axis=1)
        positions = places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
    return Context.of(config, segment_ids, jnp.broadcast_to(jnp.asarray(positions), tokens.shape))
