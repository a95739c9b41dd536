"""The reference of events, from trainer/metrics/event_kinds.py."""

from markdown import table

from longstride.trainer.metrics import event_kinds
from longstride.trainer.run.alerts import ALERTS, NEVER_HELD_BACK

GROUPS = {
    "Training": event_kinds.TRAINING_EVENTS,
    "Checkpoints": event_kinds.CHECKPOINT_EVENTS,
    "The supervisor": event_kinds.SUPERVISOR_EVENTS,
}
INTRODUCTION = """# Events

`RUN/events.jsonl` records what happened to a run, across all its jobs. Each line is a JSON object with the name of the
`event`, its `time` in Unix seconds, and the fields below. A line has only those fields that apply to it.
"""
ABOUT_ALERTS = """
## Alerts

[`log.alert_command`](../guides/tracking.md#alerts) gets these events, with the added fields `run` and `urgent`. It also
gets `ended` when the job or its supervisor ends, with the `exit` code. That alert is urgent unless the code is 0 or 75.

"""


def render() -> str:
    page = INTRODUCTION
    for title, events in GROUPS.items():
        rows = [
            (f"`{name}`", kind.meaning, ", ".join(f"`{field}`" for field in kind.fields.split()))
            for name, kind in events.items()
        ]
        page += f"\n## {title}\n\n" + table(("Event", "Meaning", "Fields"), rows)
    alerts = [
        (f"`{name}`", "yes" if is_urgent else "no", "no" if name in NEVER_HELD_BACK else "yes")
        for name, is_urgent in sorted(ALERTS.items(), key=lambda alert: not alert[1])
    ]
    return page + ABOUT_ALERTS + table(("Event", "Urgent", "Limited by `log.alert_every`"), alerts)
