"""Generates text a token at a time, with the same model code that training uses."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.base.errors import CheckFailedError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.engine.forward import hidden_states
from longstride.trainer.engine.head import logits_of
from longstride.trainer.model.compute_spec import ComputeSpec, compute_spec
from longstride.trainer.model.context import Context
from longstride.trainer.model.kv_cache import KeyValueCache
from longstride.trainer.model.params import Params, param_specs
from longstride.trainer.model.recurrent_cache import RecurrentCache
from longstride.trainer.model.slots import all_slots

_PROMPT_CHUNK = 256
_SLOTS = PartitionSpec(None, None, "tensor"), PartitionSpec(None, "tensor")
"""How the KV cache and the recurrent states are sharded."""
_EVERYWHERE = PartitionSpec()


class Decoder(Protocol):
    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """Appends these tokens to the text so far, and returns the logits of the next token."""


def open_decoder(model: ModelConfig, mesh: Mesh, params: Params, length: int) -> Decoder:
    """Opens a decoder for one text of up to `length` tokens. The weights stay sharded; all devices see every token."""
    mixes_tokens = any(slot.mixes_tokens(each) for each, slot in all_slots(model))
    return (_Rereading if mixes_tokens else _Cached)(model, mesh, params, length)


class _Rereading:
    """Runs the whole text again for each new token. It serves custom parts that mix tokens without a cache."""

    def __init__(self, model: ModelConfig, mesh: Mesh, params: Params, length: int) -> None:
        spec, self._vocab_size, self._params = compute_spec(model, mesh), model.vocab_size, params
        self._text, self._position = np.zeros(length + -length % mesh.shape["tensor"], np.int32), 0
        inputs = param_specs(spec), _EVERYWHERE, _EVERYWHERE
        run = jax.shard_map(partial(_logits, spec), mesh=mesh, in_specs=inputs, out_specs=_EVERYWHERE, check_vma=False)
        self._run = jax.jit(run)

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        self._text[self._position : self._position + len(tokens)] = tokens
        self._position += len(tokens)
        return np.asarray(self._run(self._params, self._text, self._position - 1))[: self._vocab_size]


class _Cached:
    """Decodes with a KV cache, and with the saved state of each recurrent part."""

    def __init__(self, model: ModelConfig, mesh: Mesh, params: Params, length: int) -> None:
        self._spec, self._params, self._position = compute_spec(model, mesh), params, 0
        self._tensor, specs = mesh.shape["tensor"], param_specs(self._spec)
        on_each_device = partial(jax.shard_map, mesh=mesh, check_vma=False)
        measure = on_each_device(self._measure, in_specs=(specs,), out_specs=_EVERYWHERE)
        (calls, width), (states, size) = np.asarray(jax.jit(measure)(params)).tolist()
        shapes = (calls, length + self._tensor, width * self._tensor), (states, size * self._tensor)
        self._slots = tuple(jnp.zeros(n, device=NamedSharding(mesh, s)) for n, s in zip(shapes, _SLOTS, strict=True))
        inputs = (specs, _SLOTS, _EVERYWHERE, _EVERYWHERE, _EVERYWHERE)
        advance = on_each_device(self._advance, in_specs=inputs, out_specs=(_SLOTS, _EVERYWHERE))
        self._run = jax.jit(advance, donate_argnums=1)

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        for first in range(0, len(tokens), _PROMPT_CHUNK):
            chunk = np.array(tokens[first : first + _PROMPT_CHUNK], np.int32)
            padded = np.pad(chunk, (0, -len(chunk) % self._tensor))  # The next tokens overwrite the padding's keys.
            self._slots, logits = self._run(self._params, self._slots, padded, self._position, len(chunk) - 1)
            self._position += len(chunk)
        return np.asarray(logits)[: self._spec.model.vocab_size]

    def _measure(self, params: Params) -> Array:
        cache = KeyValueCache(None, jax.new_ref(jnp.zeros(2, int)), jnp.int32(0))
        recurrent = RecurrentCache(None, jax.new_ref(jnp.zeros(2, int)), jnp.int32(1))
        _logits(self._spec, params, jnp.zeros(self._tensor, int), jnp.int32(0), cache, recurrent)
        return jnp.stack([cache.used[...], recurrent.used[...]])

    def _advance(
        self, params: Params, slots: tuple[Array, ...], tokens: Array, position: Array, last: Array
    ) -> tuple[tuple[Array, ...], Array]:
        cache = KeyValueCache(jax.new_ref(slots[0]), jax.new_ref(jnp.zeros(2, int)), position)
        recurrent = RecurrentCache(jax.new_ref(slots[1]), jax.new_ref(jnp.zeros(2, int)), last + 1)
        logits = _logits(self._spec, params, tokens, last, cache, recurrent)
        return (jax.freeze(cache.slots), jax.freeze(recurrent.slots)), logits


def _logits(
    spec: ComputeSpec,
    params: Params,
    tokens: Array,
    last: Array,
    cache: KeyValueCache | None = None,
    recurrent: RecurrentCache | None = None,
) -> Array:
    """Runs on each device, and returns the logits of the token after `tokens[last]`."""
    row, positions = tokens[None], (cache.position if cache else 0) + jnp.arange(len(tokens))[None]
    context = Context.of(spec.model, jnp.ones_like(row), positions)._replace(cache=cache, recurrent=recurrent)
    hidden, outer = hidden_states(spec, params, row, context)
    return jax.lax.all_gather(logits_of(spec, outer)(hidden[last][None])[0], "tensor", tiled=True)  # type: ignore[no-any-return]


def generate(decoder: Decoder, prompt: Sequence[int], temperature: float, seed: int) -> Iterator[int]:
    """Yields new tokens, greedily at temperature 0. Random draws are made on the host, alike on every rank."""
    random, unread = np.random.default_rng(seed), prompt
    while True:
        logits = decoder.read(unread)
        if np.isnan(logits).any():
            raise CheckFailedError("The model's logits are not numbers. Has it diverged, or is float16 too narrow?")
        # With Gumbel noise, each token comes out on top as often as the softmax says.
        unread = [int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))]
        yield unread[0]
