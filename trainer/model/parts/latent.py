"""Multi-head latent attention (MLA), as in DeepSeek-V3. Every head's keys and values come from one narrow latent.

RoPE rotates only a head's last `rope_dim` features, and there all the heads share one key.
"""

from typing import TYPE_CHECKING

from longstride.trainer.config.parts import LatentConfig
from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.part import Part
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


class LatentAttention(Part):
    mixes_tokens = False  # It mixes them only through `block.attend`.

    def weights(self) -> dict[str, Weight]:
        """A matrix that reads a latent calls that axis `dim`, so that `mesh.fsdp` splits it."""
        m, c, std = self.model, self._config, self.model.init_std
        weights, queries = {}, m.heads * m.head_dim
        if c.q_rank:
            weights["q_down"] = Weight({"dim": m.dim, "rank": c.q_rank}, "q_a_proj.weight", std)
            weights["q_norm"] = self.norm_weight({"norm": c.q_rank}, "q_a_layernorm.weight")
        return weights | {
            "q": Weight({"dim": c.q_rank or m.dim, "heads": queries}, f"q{'_b' * bool(c.q_rank)}_proj.weight", std),
            "kv_down": Weight({"dim": m.dim, "rank": c.kv_rank + m.rotary_dim}, "kv_a_proj_with_mqa.weight", std),
            "kv_norm": self.norm_weight({"norm": c.kv_rank}, "kv_a_layernorm.weight"),
            "kv": Weight({"dim": c.kv_rank, "heads": m.heads * (self._plain + c.value_dim)}, "kv_b_proj.weight", std),
            "o": Weight({"heads": m.heads * c.value_dim, "dim": m.dim}, "o_proj.weight", self.output_std),
        }

    def activations(self, seq_len: int) -> dict[str, Activation]:
        m, matrices = self.model, {name: w for name, w in self.weights().items() if w.is_matrix and name != "o"}
        named = {n: Activation(w.shape[1], w.flops, is_whole=not w.splits_along_tensor) for n, w in matrices.items()}
        # For packed rows, cuDNN's values and result are as wide as the keys.
        return named | {ATTENDED: Activation(m.heads * m.head_dim, self.score_flops(seq_len), "attention")}

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) + self.score_flops(seq_len)

    def logit_shares(self) -> dict[str, list[float]]:
        """The rotary key serves every head, so there the queries take the whole of the factor."""
        halves = [0.5] * self._plain
        return {"q": halves + [1.0] * self.model.rotary_dim, "kv": halves + [0.0] * self._config.value_dim}

    def apply(self, block: "Block", x: "Array") -> "Array":
        import jax.numpy as jnp

        c, rows, plain = self._config, block.context.segment_ids.shape, self._plain

        def project(x: "Array", name: str) -> "Array":
            return block.keep(block.project(x, name), name)

        for_queries = project(x, "q_down") if c.q_rank else x
        latent, shared_key = jnp.split(project(x, "kv_down"), [c.kv_rank], axis=1)
        q = project(block.rms_norm(for_queries, "q_norm", c.norm_eps) if c.q_rank else x, "q")
        q, q_turned = jnp.split(q.reshape(*rows, -1, self.model.head_dim), [plain], axis=3)
        q_turned, shared_key = block.rotate(q_turned), block.rotate(shared_key.reshape(*rows, 1, -1))
        latent = block.rms_norm(latent, "kv_norm", c.norm_eps)
        if block.context.cache is None:
            k, v = jnp.split(project(latent, "kv").reshape(*q.shape[:3], -1), [plain], axis=3)
            k = jnp.concatenate([k, jnp.broadcast_to(shared_key, q_turned.shape)], axis=3)
            mixed = block.attend(block.scaled(jnp.concatenate([q, q_turned], axis=3)), k, v)
        else:  # `kv` is multiplied into the queries and the result instead, so that the cache holds only the latent.
            to_keys, to_values = jnp.split(block.weight("kv").reshape(c.kv_rank, q.shape[2], -1), [plain], axis=2)
            q = jnp.concatenate([jnp.einsum("rthd,lhd->rthl", q, to_keys, precision="highest"), q_turned], axis=3)
            stored = jnp.concatenate([latent.reshape(*rows, 1, -1), shared_key], axis=3)
            mixed = block.attend(block.scaled(q), stored, stored)[..., : c.kv_rank]
            mixed = jnp.einsum("rthl,lhd->rthd", mixed, to_values, precision="highest").astype(x.dtype)
        return block.project(mixed.reshape(len(x), -1), "o")

    @property
    def _config(self) -> LatentConfig:
        assert self.model.latent is not None
        return self.model.latent

    @property
    def _plain(self) -> int:
        """How many features of a query or key RoPE does not rotate."""
        return self.model.head_dim - self.model.rotary_dim
