"""The `optimizer:` section: the optimizer, the learning-rate schedule and the handling of gradients."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from longstride.data.base.extensions import Registry
from longstride.data.base.schema import Length, MayChange, PartLength, Positive, Section
from longstride.data.base.units import Span
from longstride.trainer.config.extensions import Options

MAX_LOSS_SCALE = 2.0**24
OPTIMIZERS = Registry("optimizer", {name: f"longstride.trainer.optimizer.{name}:{name}" for name in ("adamw", "muon")})
_Schedule = Literal["cosine", "linear", "wsd", "constant"]
SCHEDULES = Registry(
    "schedule",
    {name: f"longstride.trainer.optimizer.schedule:{name}" for name in get_args(_Schedule)},
    redefinable=True,
)


class MuonConfig(Section):
    momentum: float = Field(default=0.95, ge=0, lt=1)
    """The decay of Muon's Nesterov momentum."""
    steps: Positive = Field(default=5, le=100)
    """The number of Newton-Schulz iterations."""
    exclude: tuple[str, ...] = ()
    """Name patterns of matrices to leave to AdamW, which always trains the embedding, output layer and routers."""


class OptimizerConfig(Section):
    kind: str = "adamw"
    """The optimizer: `adamw`, `muon`, or a name that an extension has registered."""
    options: Options = {}
    """Options for a registered optimizer. It does not read `beta1`, `beta2`, `eps` or `first_moment_dtype`."""
    muon: MuonConfig = MuonConfig()
    lr: float = Field(default=3e-4, ge=0)
    """The peak learning rate."""
    schedule: _Schedule | str = "cosine"
    """The schedule after the warm-up, built in or registered. `wsd` (warmup-stable-decay) ends in a linear decay."""
    schedule_options: Options = {}
    """Options for a registered schedule."""
    warmup: PartLength = Span(10, "steps")
    """The length of the linear warm-up. Its unit, steps or tokens, is the unit in which the whole schedule advances. A
    percentage, here and in `decay`, is a share of `horizon`."""
    decay: PartLength | None = None
    """The length of the final decay in a `wsd` schedule. By default a fifth of `horizon`."""
    horizon: Length | None = None
    """Where the schedule reaches its final learning rate, and stays there. By default the end of the run. To lengthen
    a run without changing its schedule, set this to the old length. That needs no `--accept-changes`."""
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The learning rate at `horizon`, as a share of `lr`."""

    beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay of AdamW's first moment."""
    beta2: float = Field(default=0.95, ge=0, lt=1)
    """The decay of AdamW's second moment."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon, which is added to the square root of the second moment."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Decoupled weight decay. It is multiplied by the learning rate, as in PyTorch."""
    clip_norm: float | None = Field(default=1.0, gt=0)
    """The limit on the gradient's global norm. `null` turns clipping off. `grad_norm` is logged before clipping."""
    qk_clip: float | None = Field(default=None, gt=0)
    """QK-clip's limit on attention logits, such as 100. After each update, a head that passed it has its q and k
    weights scaled down, unless they are frozen. It cannot be combined with `model.qk_norm`."""

    lr_multipliers: dict[str, Annotated[float, Field(ge=0)]] = {}
    """Factors on the learning rate, by pattern of a weight's name, like `{embedding: 4, "layers/mlp/*": 0.5}`. Several
    matches multiply. A pattern that matches nothing is an error."""
    decay_multipliers: dict[str, Annotated[float, Field(ge=0)]] = {}
    """Factors on `weight_decay`, written like `lr_multipliers`. Norms and biases are never decayed."""
    frozen: tuple[str, ...] = ()
    """Name patterns of weights that are not trained. They have no moments and do not count in the gradient norm."""

    first_moment_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which the first moment is stored. `bfloat16` saves a sixth of AdamW's training state."""
    reduce_dtype: Literal["float32", "mixed", "bfloat16"] = "float32"
    """The dtype in which gradients are sent between devices and summed. `bfloat16` rounds the sum at every hop. `mixed`
    sends bfloat16 by an all-to-all and sums in float32, but still sends float32 along `mesh.data`."""
    initial_loss_scale: MayChange[float] = Field(default=2.0**15, ge=1, le=MAX_LOSS_SCALE)
    """With float16, the first loss scale. An overflow halves the scale, down to 1."""
    loss_scale_window: Positive = Field(default=2000, lt=2**31)
    """With float16, this many steps in a row without an overflow double the loss scale, up to 2^24."""

    def find_schedule(self) -> Callable[[Any], Any]:
        """A function from a `SchedulePoint` to a share of `lr`."""
        return SCHEDULES.find(self.schedule, self.schedule_options, "optimizer.schedule")  # type: ignore[no-any-return]

    @model_validator(mode="after")
    def _options_are_read(self) -> Self:
        if self.options and self.kind in OPTIMIZERS.built_in:
            raise ValueError(f"options are for a registered optimizer, but the kind is {self.kind}")
        return self

    @model_validator(mode="after")
    def _one_clock(self) -> Self:
        spans = {"warmup": self.warmup, "decay": self.decay, "horizon": self.horizon}
        units = [(name, span.unit) for name, span in spans.items() if span and span.unit != "%"]
        for name, unit in units:
            if unit != units[0][1]:
                raise ValueError(
                    f"{name} is in {unit} but {units[0][0]} is in {units[0][1]}. "
                    "The schedule advances by one of them: give both in the same unit"
                )
        if self.decay is not None and self.schedule != "wsd" and self.schedule in SCHEDULES.built_in:
            raise ValueError(f"decay is a part of the wsd schedule, but the schedule is {self.schedule}")
        return self
