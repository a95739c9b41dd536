"""Grouped-query attention with RoPE, and optionally biases, QK-norm and a window."""

from typing import TYPE_CHECKING

from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.layer_kinds import layer_kinds, visible_scores
from longstride.trainer.model.part import Part
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


class GroupedQueryAttention(Part):
    mixes_tokens = False  # Other than through `block.attend`.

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
        return weights

    def activations(self, seq_len: int) -> dict[str, Activation]:
        weights = self.weights()
        projected = {name: Activation(weights[name].shape[1], weights[name].flops) for name in "qkv"}
        return projected | {ATTENDED: Activation(projected["q"].width, self._score_flops(seq_len), "attention")}

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) + self._score_flops(seq_len)

    def apply(self, block: "Block", x: "Array") -> "Array":
        m = self.model

        def heads(name: str, y: "Array") -> "Array":
            y = block.keep((y + block.weight(f"{name}_bias")).astype(y.dtype) if m.qkv_bias else y, name)
            if m.qk_norm == "whole" and name != "v":
                y = block.rms_norm(y, f"{name}_norm")
            return y.reshape(*block.context.segment_ids.shape, -1, m.head_dim)

        q, k, v = map(heads, "qkv", block.project_each(x, "qkv"))
        if m.qk_norm is True:
            q, k = block.rms_norm(q, "q_norm"), block.rms_norm(k, "k_norm")
        if m.attention_scale:  # The kernels divide by the root of `head_dim` themselves.
            q = (q.astype("float32") * (m.attention_scale * m.head_dim**0.5)).astype(q.dtype)
        mixed = block.attend(block.rotate(q), block.rotate(k), v)
        return block.project(mixed.reshape(len(x), -1), "o")

    def _score_flops(self, seq_len: int) -> int:
        """The mean over the layers. The causal mask hides half of the scores, and a window more."""
        scores = sum(visible_scores(seq_len, kind.window) for kind in layer_kinds(self.model))
        return 2 * self.model.heads * self.model.head_dim * scores // (seq_len * self.model.layers)
