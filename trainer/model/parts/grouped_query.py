"""Grouped-query attention (GQA) with RoPE, and optionally biases, QK-norm, a sliding window, sinks and a gate."""

from typing import TYPE_CHECKING

from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.part import Part
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


class GroupedQueryAttention(Part):
    mixes_tokens = False  # It mixes them only through `block.attend`.

    def weights(self) -> dict[str, Weight]:
        m = self.model
        queries, keys = m.heads * m.head_dim, m.kv_heads * m.head_dim
        weights = {
            "q": Weight({"dim": m.dim, "heads": queries}, "q_proj.weight", m.init_std),
            "k": Weight({"dim": m.dim, "heads": keys}, "k_proj.weight", m.init_std),
            "v": Weight({"dim": m.dim, "heads": keys}, "v_proj.weight", m.init_std),
            "o": Weight({"heads": queries, "dim": m.dim}, "o_proj.weight", self.output_std),
        }
        for name, width in (("q", queries), ("k", keys)) if m.qk_norm else ():
            axes = {"heads": width} if m.qk_norm == "whole" else {"norm": m.head_dim}
            weights[f"{name}_norm"] = self.norm_weight(axes, f"{name}_norm.weight")
        for name in "qkv" if m.qkv_bias else "":
            weights[f"{name}_bias"] = Weight({"heads": weights[name].shape[1]}, f"{name}_proj.bias")
        optional = [
            (m.output_bias, "o_bias", Weight({"norm": m.dim}, "o_proj.bias")),
            (m.attention_sinks, "sinks", Weight({"heads": m.heads}, "sinks")),
            (m.attention_gate, "gate", Weight({"dim": m.dim, "heads": queries}, std=m.init_std)),
            (m.attention_gate and m.qkv_bias, "gate_bias", Weight({"heads": queries})),
        ]
        return weights | {name: weight for is_used, name, weight in optional if is_used}

    def activations(self, seq_len: int) -> dict[str, Activation]:
        weights = self.weights()
        projected = {kept: Activation(weights[name].shape[1], weights[name].flops) for name, kept in self._inward}
        return projected | {ATTENDED: Activation(projected["q"].width, self.score_flops(seq_len), "attention")}

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) + self.score_flops(seq_len)

    def logit_shares(self) -> dict[str, list[float]]:
        """A key that several heads share is not scaled. With QK-norm nothing is, since the norm would undo it."""
        m = self.model
        shares = {} if m.qk_norm else {"q": 0.5, "k": 0.5} if m.kv_heads == m.heads else {"q": 1.0}
        return {name + end: [shares[name]] * m.head_dim for name in shares for end in ("", "_bias")[: 1 + m.qkv_bias]}

    def apply(self, block: "Block", x: "Array") -> "Array":
        m, (names, kept_as) = self.model, zip(*self._inward, strict=True)

        def heads(name: str, kept_as: str, y: "Array") -> "Array":
            y = block.keep((y + block.weight(f"{name}_bias")).astype(y.dtype) if m.qkv_bias else y, kept_as)
            if m.qk_norm == "whole" and name in ("q", "k"):
                y = block.rms_norm(y, f"{name}_norm")
            return y.reshape(*block.context.segment_ids.shape, -1, m.head_dim)

        q, k, v, *gate = map(heads, names, kept_as, block.project_each(x, names))
        if m.qk_norm is True:
            q, k = block.rms_norm(q, "q_norm"), block.rms_norm(k, "k_norm")
        sinks = block.weight("sinks") if m.attention_sinks else None
        mixed = block.attend(block.rotate(block.scaled(q)), block.rotate(k), v, sinks)
        if gate:
            mixed = block.recompute(_gated)(mixed, *gate)
        y = block.project(mixed.reshape(len(x), -1), "o")
        if m.output_bias:  # The results of the devices along `tensor` are summed.
            y = (y + block.weight("o_bias") / block.spec.sharding.size("tensor")).astype(y.dtype)
        return y

    @property
    def _inward(self) -> list[tuple[str, str]]:
        """The matrices that read the input, and the names under which their results are kept."""
        return [(name, name) for name in "qkv"] + [("gate", "attention_gate")] * self.model.attention_gate


def _gated(x: "Array", gate: "Array") -> "Array":
    import jax

    return (x * jax.nn.sigmoid(gate.astype("float32"))).astype(x.dtype)
