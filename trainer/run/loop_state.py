"""The state of the training loop, and its conversion to and from a checkpoint's JSON items."""

from dataclasses import asdict, dataclass, field
from typing import Any

from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format.context import CONTEXT_ITEM
from longstride.trainer.checkpoint.format.stored import BEGINNING_ITEM, CODE_ITEM, MILESTONE_ITEM, SAFEGUARDS_ITEM
from longstride.trainer.run.beginning import Beginning
from longstride.trainer.run.divergence import Health, LossWatch
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.setup import JobSetup
from longstride.trainer.state import TrainState


@dataclass
class LoopState:
    """Everything that a checkpoint saves: the arrays, the step, the data position and the schedule."""

    schedule: TrainingSchedule
    state: TrainState
    step: int
    iterator: dict[str, Any]
    targets: int = 0
    health: Health = field(default_factory=Health)
    watch: LossWatch = field(default_factory=lambda: LossWatch.beginning_after(0))
    trusted: int = 0
    """The last step that stays valid if the next replay finds a mismatch."""
    beginning: Beginning | None = None
    """None in a branch, whose lineage names its parent."""
    context: dict[str, Any] | None = None
    """The context length and special tokens of the initial weights. `export` needs them."""
    callbacks: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_items(cls, schedule: TrainingSchedule, state: TrainState, step: int, items: dict[str, Any]) -> "LoopState":
        safeguards, beginning = items.get(SAFEGUARDS_ITEM), items.get(BEGINNING_ITEM)
        return cls(
            schedule,
            state,
            step,
            items["iterator"],
            items["progress"]["targets"],
            Health(**items["health"]),
            LossWatch(**safeguards["watch"]) if safeguards else LossWatch.beginning_after(step),
            safeguards["trusted"] if safeguards else step,
            Beginning(**beginning) if beginning else None,
            items.get(CONTEXT_ITEM),
            items.get("callbacks", {}),
        )

    def items(self, setup: JobSetup) -> dict[str, Any]:
        """What a checkpoint holds beside the arrays."""
        schedule, every = self.schedule, self.schedule.config.checkpoint.keep_every
        where_they_apply = {
            MILESTONE_ITEM: isinstance(every, Span) and schedule.is_milestone(self.step) and str(every),
            BEGINNING_ITEM: self.beginning and asdict(self.beginning),
            CODE_ITEM: setup.code,
            CONTEXT_ITEM: self.context,
            "callbacks": self.callbacks,
        }
        return {
            "config": schedule.config.model_dump(mode="json"),
            "progress": {"step": self.step, "tokens": schedule.recipe.tokens_after(self.step), "targets": self.targets},
            "schedule": {"lr": schedule.lr(self.step), "steps": schedule.total_steps, "tokens": schedule.total_tokens},
            "health": asdict(self.health),
            SAFEGUARDS_ITEM: {"watch": asdict(self.watch), "trusted": self.trusted},
            "recipe": schedule.recipe.to_json(),
            "iterator": self.iterator,
            "tokenizer": setup.tokenizer,
            **{name: item for name, item in where_they_apply.items() if item},
        }
