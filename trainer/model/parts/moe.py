"""A mixture of experts (MoE): each token goes through the few gated MLPs that a router chooses for it."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from longstride.data.base.errors import InputError
from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.model.part import Part
from longstride.trainer.model.parts.swiglu import SwiGlu
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block

_MATRICES = ("gate", "up", "down")
_BIASES = ("gate_bias", "up_bias", "down_bias")


class MixtureOfExperts(Part):
    """`dense` is the part that `model.parts.mlp` names. It gives the experts their activation function."""

    def __init__(self, dense: Part, experts: ExpertsConfig) -> None:
        if not isinstance(dense, SwiGlu):
            raise InputError(f"model.experts needs a gated MLP such as swiglu, not {dense.model.parts.mlp!r}.")
        super().__init__(dense.model)
        self._dense, self._experts = dense, experts

    def weights(self) -> dict[str, Weight]:
        m, e = self.model, self._experts

        def mlp(prefix: str, leading: dict[str, int], width: int) -> dict[str, Weight]:
            inward, outward = leading | {"dim": m.dim, "mlp": width}, leading | {"mlp": width, "dim": m.dim}
            kinds = zip(_MATRICES, (inward, inward, outward), (m.init_std, m.init_std, self.output_std), strict=True)
            theirs = "experts.{}" if leading else "shared_experts"
            return {prefix + name: Weight(axes, f"{theirs}.{name}_proj.weight", std) for name, axes, std in kinds}

        def router(routes: int, hf_name: str) -> Weight:
            return Weight({"dim": m.dim, "routes": routes}, hf_name, m.init_std, takes_muon=False, exact=True)

        weights = mlp("", {"experts": e.count}, e.mlp_dim) | {
            "router": router(e.count, "gate.weight"),
            "load": Weight({"routes": e.count}, mean=1.0, trained=False),
            "bias": Weight({"routes": e.count}, "gate.e_score_correction_bias", trained=False),
        }
        if e.shared:
            weights |= mlp("shared_", {}, e.shared_width)
        if e.gate_shared:
            weights["shared_router"] = router(1, "shared_expert_gate.weight")
        if e.biases:
            weights["router_bias"] = Weight({"routes": e.count}, "gate.bias")
            for name in _MATRICES:
                experts, _, width = weights[name].axes.items()
                weights[f"{name}_bias"] = Weight(dict([experts, width]), f"experts.{{}}.{name}_proj.bias", exact=True)
        return weights

    def idle_weights(self) -> int:
        e, dim = self._experts, self.model.dim
        return (e.count - e.active) * (3 * dim * e.mlp_dim + e.biases * (2 * e.mlp_dim + dim))

    def activations(self, seq_len: int) -> dict[str, Activation]:
        e, dim = self._experts, self.model.dim
        hidden = e.active * e.mlp_dim + e.shared_width
        return {
            "gate": Activation(hidden, 2 * dim * hidden),
            "up": Activation(hidden, 2 * dim * hidden),
            "gated": Activation(hidden, 0, "none"),
        }

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) - 2 * self.idle_weights()

    def apply(self, block: "Block", x: "Array") -> "Array":
        import jax

        from longstride.trainer.kernels import experts
        from longstride.trainer.model import router

        config, activation = self._experts, partial(self._dense.gate, fp8=False)

        def hidden(gate: "Array", up: "Array", gates: "Array | None" = None) -> "Array":
            given = block.keep(gate, "gate"), block.keep(up, "up")
            if gates is None:
                return block.keep(block.recompute(activation)(*given), "gated")
            return block.keep(block.recompute(partial(experts.times_gates, activation))(*given, gates), "gated")

        routes = router.route(block, config, x)
        names = _MATRICES + _BIASES * config.biases
        weights = {name: block.weight(name) for name in names}
        operands: Any = {name: block.operands[name] for name in names}
        run = experts.Experts(config, block.spec.grouped_kernel, block.spec.sharding, hidden)
        y, late = run(x, routes.chosen, routes.gates, weights, operands)
        if config.shared:
            shared = block.project(
                hidden(block.project(x, "shared_gate"), block.project(x, "shared_up")), "shared_down"
            )
            if config.gate_shared:
                logit = (x * block.weight("shared_router").T).sum(axis=-1, keepdims=True)
                shared = (shared * jax.nn.sigmoid(logit)).astype(x.dtype)
            y += shared
        router.count_choices(block, config, routes, late)
        return block.add_loss(y, routes.losses)

    def next_state(
        self, state: dict[str, "Array"], counts: dict[str, "Array"], frozen: Collection[str]
    ) -> dict[str, "Array"]:
        from longstride.trainer.model import router

        return state if "router" in frozen else router.rebalance(self._experts, state, counts)
