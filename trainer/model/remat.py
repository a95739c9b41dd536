"""What a layer keeps for the backward pass, and what it computes again."""

from collections.abc import Callable
from typing import Any

import jax

from longstride.trainer.model.plan import Plan

ATTENTION_RESULT = "attention_result"


def with_remat(plan: Plan, layer: Callable[..., Any]) -> Callable[..., Any]:
    policies = jax.checkpoint_policies
    if plan.model.remat == "none" and plan.sharding.size("fsdp") == plan.sharding.size("tensor") == 1:
        return layer
    attention = policies.save_only_these_names(ATTENTION_RESULT)
    policy = {
        "none": _all_but_gathers,
        "dots": policies.save_from_both_policies(policies.dots_with_no_batch_dims_saveable, attention),
        "attention": attention,
        "full": policies.nothing_saveable,
    }[plan.model.remat]
    return jax.checkpoint(layer, policy=policy, prevent_cse=not plan.model.scans)


def _all_but_gathers(primitive: Any, *_: Any, **__: Any) -> bool:
    """Keeping what was gathered, or a cast of it, would leave all the layers' weights on every device."""
    return primitive.name not in ("all_gather", "convert_element_type")
