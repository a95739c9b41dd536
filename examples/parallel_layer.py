"""A whole layer as one part: a single norm, and then attention and a GELU MLP side by side, as in GPT-J and PaLM."""

from longstride.trainer.extensions import Activation, Part, Weight, register


class ParallelLayer(Part):
    def weights(self):
        m = self.model
        queries, keys = m.heads * m.head_dim, m.kv_heads * m.head_dim
        return {
            "norm": self.norm_weight({"dim": m.dim}),
            "q": Weight({"dim": m.dim, "heads": queries}, std=m.init_std),
            "k": Weight({"dim": m.dim, "heads": keys}, std=m.init_std),
            "v": Weight({"dim": m.dim, "heads": keys}, std=m.init_std),
            "o": Weight({"heads": queries, "dim": m.dim}, std=self.output_std),
            "up": Weight({"dim": m.dim, "mlp": m.mlp_dim}, std=m.init_std),
            "down": Weight({"mlp": m.mlp_dim, "dim": m.dim}, std=self.output_std),
        }

    def activations(self, seq_len):
        weights = self.weights()
        products = {name: Activation(weights[name].shape[1], weights[name].flops) for name in ("q", "k", "v", "up")}
        width = products["q"].width  # `block.attend` names its result "attended".
        return products | {"attended": Activation(width, 2 * width * seq_len, "attention")}

    def flops(self, seq_len):
        return super().flops(seq_len) + self.activations(seq_len)["attended"].flops

    def apply(self, block, x):
        import jax

        x = block.rms_norm(x, "norm")
        q, k, v, up = (block.keep(block.project(x, name), name) for name in ("q", "k", "v", "up"))
        q, k, v = (y.reshape(*block.context.segment_ids.shape, -1, self.model.head_dim) for y in (q, k, v))
        attended = block.attend(block.rotate(q), block.rotate(k), v)
        return block.project(attended.reshape(len(x), -1), "o") + block.project(jax.nn.gelu(up), "down")


register("layer", "parallel", ParallelLayer)
