"""`model.experts`, the keys of a mixture of experts (MoE)."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from longstride.data.base.schema import Count, MayChange, Positive, Section, Size

HOW_EXPERTS_ARE_TRAINED = {
    "balance",
    "balance_weight",
    "bias_rate",
    "z_loss",
    "kernel",
    "dispatch",
    "exchange_capacity",
    "straight_through",
}


class ExpertsConfig(Section):
    """Makes each layer's MLP a mixture of experts (MoE)."""

    count: Size = Field(le=65_536)
    """The number of routed experts in a layer."""
    active: Positive
    """How many of them each token goes through (top-k)."""
    mlp_dim: Size
    """The hidden width of one expert."""
    shared: Count = 0
    """The number of shared experts, which every token goes through."""
    shared_mlp_dim: Size | None = None
    """The hidden width of one shared expert. By default that of a routed expert."""
    gate_shared: bool = False
    """Multiply the shared experts' result by a sigmoid gate for each token, as in Qwen2-MoE and Qwen3-Next."""
    biases: bool = False
    """Add biases to the router's logits and to each routed expert's three matmuls, as in gpt-oss."""
    dense_layers: Count = 0
    """This many first layers keep a dense MLP, of width `model.mlp_dim`."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns the router's logits into scores. DeepSeek-V3 and GLM use `sigmoid`."""
    normalize: bool = True
    """Scale the chosen experts' scores so that they add up to 1."""
    scale: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """A factor on the routed experts' result."""
    groups: Positive = 1
    """For group-limited routing, the experts form this many equal groups."""
    active_groups: Positive = 1
    """A token chooses its experts within this many groups: those whose two best experts score highest together."""
    straight_through: bool = True
    """With `active: 1`, a normalized gate is always 1. This gives it the gradient of the score's logarithm."""
    balance: Literal["loss", "bias", "none"] = "loss"
    """Load balancing: an auxiliary loss, or a bias on the choice of experts (auxiliary-loss-free, as in
    DeepSeek-V3)."""
    balance_weight: float = Field(default=0.01, ge=0)
    """The weight of each layer's balancing loss. It adds to the gradient, but not to the reported loss."""
    bias_rate: float = Field(default=1e-3, ge=0)
    """With `balance: bias`, how far an expert's bias moves in one step."""
    z_loss: float = Field(default=0.0, ge=0)
    """The weight of each router's z-loss. It adds to the gradient, but not to the reported loss."""
    kernel: MayChange[Literal["auto", "grouped", "loop"]] = "auto"
    """A GPU's kernel for the experts' matmuls. `auto` takes `grouped` where that can run, and otherwise `loop`."""
    dispatch: MayChange[Literal["auto", "all_gather", "all_to_all"]] = "auto"
    """How tokens reach their experts along `mesh.expert`. `all_gather` sends a token once to every device, and
    `all_to_all` once for each expert that it chose. `auto` takes `all_gather` if `mesh.expert` is at most `active`."""
    exchange_capacity: MayChange[float] = Field(default=1.25, gt=0)
    """The room that a device has along `mesh.expert` for one round of tokens, as a multiple of the mean load. Tokens
    that do not fit are not dropped: they go in a further round, and are counted in `expert_overflow`."""

    @model_validator(mode="before")
    @classmethod
    def _as_stored_by_a_release(cls, values: Any) -> Any:
        """Run folders and checkpoints of 0.1.0 hold `capacity`, which never changed a result."""
        return {key: value for key, value in values.items() if key != "capacity"} if type(values) is dict else values

    def dispatch_among(self, devices: int) -> str:
        if self.dispatch != "auto":
            return self.dispatch
        return "all_gather" if devices <= self.active else "all_to_all"

    @property
    def has_constant_gate(self) -> bool:
        return self.active == 1 and self.normalize

    @property
    def shared_width(self) -> int:
        """The shared experts are computed as one MLP."""
        return self.shared * (self.shared_mlp_dim or self.mlp_dim)

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if self.active > self.count:
            raise ValueError(f"active ({self.active}) is above count ({self.count})")
        if self.groups > 1 and (self.count % self.groups or self.count == self.groups):
            raise ValueError(f"count ({self.count}) does not make {self.groups} equal groups of two experts or more")
        if self.active_groups > self.groups:
            raise ValueError(f"active_groups ({self.active_groups}) is above groups ({self.groups})")
        if self.active > (within := self.active_groups * self.count // self.groups):
            raise ValueError(f"active ({self.active}) is above the {within} experts in active_groups")
        if not self.shared and (self.shared_mlp_dim or self.gate_shared):
            raise ValueError("shared_mlp_dim and gate_shared are for an MoE with shared experts. Set shared too")
        return self
