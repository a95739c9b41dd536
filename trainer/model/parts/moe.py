"""A mixture of experts: each token goes through the few gated MLPs that a router chooses for it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ExpertsConfig
from longstride.trainer.model.part import Part
from longstride.trainer.model.parts.swiglu import SwiGlu
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block

_MATRICES = ("gate", "up", "down")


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
            return {
                prefix + name: Weight(axes, f"experts.{{}}.{name}_proj.weight" if leading else None, std)
                for name, axes, std in kinds
            }

        weights = mlp("", {"experts": e.count}, e.mlp_dim) | {
            "router": Weight(
                {"dim": m.dim, "routes": e.count}, "gate.weight", m.init_std, takes_muon=False, exact=True
            ),
            "load": Weight({"routes": e.count}, mean=1.0, trained=False),
            "bias": Weight({"routes": e.count}, trained=False),
        }
        return weights | (mlp("shared_", {}, e.shared * e.mlp_dim) if e.shared else {})

    def idle_weights(self) -> int:
        return 3 * (self._experts.count - self._experts.active) * self.model.dim * self._experts.mlp_dim

    def activations(self, seq_len: int) -> dict[str, Activation]:
        e, dim = self._experts, self.model.dim
        hidden = round((min(e.capacity * e.active, e.count) + e.shared) * e.mlp_dim)
        return {
            "gate": Activation(hidden, 2 * dim * hidden),
            "up": Activation(hidden, 2 * dim * hidden),
            "gated": Activation(hidden, 0, "none"),
            "routed": Activation(e.active * dim, 2 * dim * e.active * e.mlp_dim, is_whole=True),
        }

    def flops(self, seq_len: int) -> int:
        return super().flops(seq_len) - 2 * self.idle_weights()

    def apply(self, block: "Block", x: "Array") -> "Array":
        from longstride.trainer.kernels import experts
        from longstride.trainer.model import router

        config, precision = self._experts, block.spec.precision

        def mlp(project: Callable[["Array", str], "Array"], x: "Array") -> "Array":
            gate, up = (block.keep(project(x, name), name) for name in ("gate", "up"))
            return project(block.keep(block.recompute(partial(self._dense.gate, fp8=False))(gate, up), "gated"), "down")

        def expert_mlp(x: "Array", weights: experts.Arrays, operands: experts.Arrays) -> "Array":
            return mlp(lambda x, name: precision.linear(x, weights[name], (precision.cast(x), operands[name])), x)

        routes = router.route(block, config, x)
        weights = {name: block.weight(name) for name in _MATRICES}
        operands: Any = {name: block.operands[name] for name in _MATRICES}
        run = experts.Experts(expert_mlp, block.spec.sharding, precision.on_cpu, config)
        results, late = run(x, routes.chosen, weights, operands)
        y = (block.keep(results, "routed") * routes.gates[..., None]).sum(axis=1).astype(x.dtype)
        if config.shared:
            y += mlp(lambda x, name: block.project(x, f"shared_{name}"), x)
        router.count_choices(block, config, routes, late)
        return block.add_loss(y, routes.losses)

    def next_state(
        self, state: dict[str, "Array"], counts: dict[str, "Array"], frozen: Collection[str]
    ) -> dict[str, "Array"]:
        from longstride.trainer.model import router

        return state if "router" in frozen else router.rebalance(self._experts, state, counts)
