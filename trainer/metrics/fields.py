"""Validates the fields of events and metrics. Readers check each record here, and can then rely on its types."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

LATEST_TIME = 1e11
"""The largest time or duration allowed, in seconds. Python's dates end not far beyond it."""
_Count = Annotated[int, Field(ge=0, le=2**63)]
_Seconds = Annotated[float, Field(ge=0, le=LATEST_TIME)]
_Number = Annotated[float, Field(ge=-1e40, le=1e40)]
_NEEDED_BY_EVENT = {
    "archived": ("step",),
    "saved_locally": ("step",),
    "rewound": ("step",),
    "wrong_results": ("trusted", "cause"),
    "stop": ("outcome",),
    "save_cost": ("lost_seconds", "save_seconds"),
}


class _Record(BaseModel):
    """The fields that have the same meaning in every file. A record may lack any of them, and may have others."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    version: _Count | None = None
    event: str = ""
    outcome: str = ""
    cause: str = ""
    phase: str = ""
    step: _Count | None = None
    from_step: _Count | None = None
    total_steps: _Count | None = None
    stage_start: _Count | None = None
    trusted: _Count | None = None
    tokens: _Count | None = None
    total_tokens: _Count | None = None
    bytes: _Count | None = None
    exit: _Count | None = None
    devices: _Count | None = None
    processes: _Count | None = None
    time: _Seconds | None = None
    since: _Seconds | None = None
    until: _Seconds | None = None
    alive: _Seconds | None = None
    noticed: _Seconds | None = None
    lost_seconds: _Seconds | None = None
    save_seconds: _Seconds | None = None
    save_stall_seconds: _Seconds | None = None
    blocked_seconds: _Seconds | None = None
    loss: _Number | None = None
    lr: _Number | None = None
    grad_norm: _Number | None = None
    tokens_per_second: _Number | None = None
    mfu: _Number | None = None
    step_seconds: _Seconds | None = None
    slowest_rank_seconds: _Seconds | None = None
    device_memory_bytes: _Number | None = None
    expert_load_max: _Number | None = None


class _Stretch(_Record):
    """An entry of the goodput ledger: one interval of wall time, with its seconds by phase."""

    seconds: dict[str, _Seconds]
    first_step: dict[str, _Seconds] = {}


def is_sound(record: Mapping[str, Any], *needed: str, kind: type[_Record] = _Record) -> bool:
    """Whether each known field holds what it should, and the `needed` ones are there and not null."""
    try:
        kind.model_validate(record)
    except ValidationError:
        return False
    return None not in map(record.get, needed)


def is_sound_step(record: Mapping[str, Any]) -> bool:
    return is_sound(record, "step")


def is_sound_event(event: Mapping[str, Any]) -> bool:
    if not is_sound(event, "event", "time") or None in map(event.get, _NEEDED_BY_EVENT.get(event["event"], ())):
        return False
    return event["event"] != "ledger" or is_sound_stretch(event)


def is_sound_stretch(stretch: Mapping[str, Any]) -> bool:
    is_whole = is_sound(stretch, "version", "since", "until", "from_step", "step", kind=_Stretch)
    return is_whole or (is_sound(stretch) and is_newer(stretch))


def is_newer(record: Mapping[str, Any]) -> bool:
    """Whether a later release wrote the record. Its reader then asks for an upgrade, and does not call it damaged."""
    return bool((record.get("version") or 1) > 1)
