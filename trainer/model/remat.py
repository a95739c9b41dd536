"""What a layer keeps for the backward pass, and what it computes again."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.model import cudnn
from longstride.trainer.model.plan import Plan


def as_product(x: Array) -> Array:
    """Mark a result that `remat: dots` keeps."""
    return checkpoint_name(x, "product")  # type: ignore[no-any-return]


def as_attended(x: Array) -> Array:
    """Mark a result that `remat: attention` keeps too."""
    return checkpoint_name(x, "attended")  # type: ignore[no-any-return]


def with_remat(plan: Plan, layer: Callable[..., Array]) -> Callable[..., Array]:
    if plan.model.remat == "none" and plan.sharding.size("fsdp") == plan.sharding.size("tensor") == 1:
        return layer
    policies = jax.checkpoint_policies
    policy = {
        "none": _all_but_gathers,
        "dots": policies.save_from_both_policies(policies.save_only_these_names("product"), _attention),
        "attention": _attention,
        "full": policies.nothing_saveable,
    }[plan.model.remat]
    return jax.checkpoint(layer, policy=policy, prevent_cse=not plan.model.scans)  # type: ignore[attr-defined]


def _attention(primitive: Any, *_: Any, **parameters: Any) -> bool:
    return bool(primitive.name == cudnn.FORWARD_PRIMITIVE or parameters.get("name") == "attended")


def _all_but_gathers(primitive: Any, *_: Any, **__: Any) -> bool:
    """Keeping what was gathered, or a cast of it, would leave all the layers' weights on every device."""
    return primitive.name not in ("all_gather", "convert_element_type")
