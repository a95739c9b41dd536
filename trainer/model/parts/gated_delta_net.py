"""Gated DeltaNet: the linear attention of Qwen3-Next, Qwen3.5 and OLMo Hybrid. `kernels/delta_rule.py` has the rule."""

from functools import partial
from typing import TYPE_CHECKING

from longstride.trainer.config.parts import DeltaNetConfig
from longstride.trainer.kernels.kept import DELTA_CHUNK, DELTA_RESULT, DELTA_SPAN, DELTA_STATES
from longstride.trainer.model.part import Part
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


class GatedDeltaNet(Part):
    mixes_tokens = False  # It does its own all-to-all along `context`, and has a cache in `context.recurrent`.

    @property
    def config(self) -> DeltaNetConfig:
        assert self.model.delta_net is not None
        return self.model.delta_net

    def weights(self) -> dict[str, Weight]:
        m, d = self.model, self.config
        keys, values, heads = d.key_heads * d.key_head_dim, d.value_heads * d.value_head_dim, {"heads": d.value_heads}
        widths = {"q": keys, "k": keys, "v": values, "z": values}
        return {
            **{name: Weight({"dim": m.dim, "heads": width}, std=m.init_std) for name, width in widths.items()},
            "o": Weight({"heads": values, "dim": m.dim}, std=self.output_std),
            **dict.fromkeys("ab", Weight({"dim": m.dim} | heads, std=m.init_std, takes_muon=False, exact=True)),
            **{
                f"{name}_conv": Weight(
                    {"taps": d.conv_size, "heads": widths[name]}, std=d.conv_size**-0.5, takes_muon=False, exact=True
                )
                for name in "qkv"
            },
            # As in Mamba-2, most heads begin with a rate of 1 to 16 and a time step of 0.001 to 0.1.
            "a_log": Weight(heads, mean=1.8, std=0.6),
            "dt_bias": Weight(heads, mean=-4.6, std=1.3),
            "norm": Weight({"norm": d.value_head_dim}, mean=1.0),
        }

    def activations(self, seq_len: int) -> dict[str, Activation]:
        weights, rule = self.weights(), self._rule_flops()
        projected = {name: Activation(weights[name].shape[1], weights[name].flops) for name in "qkvz"}
        values = projected["v"].width
        states = 2 * values * self.config.key_head_dim // min(seq_len, DELTA_SPAN)  # They are float32.
        # The rule must run again unless both are kept.
        return projected | {
            DELTA_RESULT: Activation(values, rule // 2, "attention", slowness=64),
            DELTA_STATES: Activation(max(states, 1), rule // 2, "attention", slowness=64),
            "delta_inputs": Activation(4 * values, 0, "unnamed"),  # Around the convolution, partly in float32.
        }

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) + self._rule_flops()

    def apply(self, block: "Block", x: "Array") -> "Array":
        import jax
        import jax.numpy as jnp

        d, precision, sharding = self.config, block.spec.precision, block.spec.sharding
        rows = block.context.segment_ids.shape
        heads = d.key_heads // sharding.size("tensor")

        def per_head(name: str) -> "Array":
            weight = block.weight(name)
            return precision.linear(x, weight, (precision.cast(x), precision.cast(weight))).astype("float32")

        def gate(y: "Array", z: "Array", scale: "Array") -> "Array":
            wide, eps = y.astype("float32"), d.norm_eps or self.model.norm_eps
            normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
            return ((normed * scale).reshape(z.shape) * jax.nn.silu(z.astype("float32"))).astype(z.dtype)

        q, k, v, z = map(block.keep, block.project_each(x, "qkvz"), "qkvz")
        log_decay = -jnp.exp(block.weight("a_log")) * jax.nn.softplus(per_head("a") + block.weight("dt_bias"))
        beta = jax.nn.sigmoid(per_head("b")) * (2 if d.negative_eigenvalues else 1)
        inputs = [each.reshape(*rows, heads, -1) for each in (q, k, v, log_decay, beta)]
        taps = [block.weight(f"{name}_conv").reshape(d.conv_size, heads, -1) for name in "qkv"]
        if block.context.has_whole_rows:
            y = self._mix(block, inputs, taps)
        else:  # An all-to-all swaps each device's piece of the rows for whole rows of some heads.
            devices, own = sharding.size("context"), jax.lax.axis_index("context")
            inputs = [sharding.exchange(each, "context", split=2, join=1) for each in inputs]
            taps = [each.reshape(d.conv_size, devices, heads // devices, -1)[:, own] for each in taps]
            y = sharding.exchange(self._mix(block, inputs, taps), "context", split=1, join=2)
        return block.project(
            block.recompute(gate, fuse=True)(block.keep(y, DELTA_RESULT), z, block.weight("norm")), "o"
        )

    def _mix(self, block: "Block", inputs: list["Array"], taps: list["Array"]) -> "Array":
        """On whole rows: [rows, seq, key heads, ...] to [rows, seq, key heads, group, value_head_dim]."""
        import jax
        import jax.numpy as jnp

        from longstride.trainer.kernels import delta_rule

        cache, starts = block.context.recurrent, delta_rule.document_starts(block.context.row_segment_ids)

        def prepare(x: "Array", taps: "Array", length: float | None) -> "Array":
            """The convolution and a SiLU. Queries and keys are then scaled to a length."""

            def step(earlier: "Array", new: "Array") -> tuple["Array", "Array"]:
                window = jnp.concatenate([earlier[:, 1:], new[:, None]], axis=1)
                return window, (window * taps).sum(axis=1)

            wide = x.astype("float32")
            y = cache.scan(step, (len(x), *taps.shape), wide) if cache else delta_rule.convolve(wide, taps, starts)
            y = jax.nn.silu(y)
            if length:
                y *= length * jax.lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + 1e-6)
            return y.astype(x.dtype)

        lengths = self.config.key_head_dim**-0.5, 1.0, None
        q, k, v = (
            block.recompute(partial(prepare, length=length))(*given)
            for *given, length in zip(inputs, taps, lengths, strict=False)
        )
        tokens = delta_rule.Tokens(q, k, v.reshape(*inputs[3].shape, -1), *inputs[3:])
        if cache:
            return cache.scan(delta_rule.step, tokens.zero_state().shape, tokens).astype(v.dtype)
        if block.spec.attention == "reference":
            return delta_rule.recurrent(tokens, starts)
        return delta_rule.chunked(block.spec.precision, tokens, starts)

    def _rule_flops(self) -> int:
        """A token's FLOPs: three matmuls with the state, and those within a chunk, half of which are masked."""
        d = self.config
        within = 2 * d.key_heads * d.key_head_dim + d.value_heads * (d.key_head_dim + 2 * d.value_head_dim)
        return 6 * d.value_heads * d.key_head_dim * d.value_head_dim + DELTA_CHUNK * within
