"""Every event of `events.jsonl`, with its meaning and fields. The alerts and the manual's reference follow this."""

from typing import Literal, NamedTuple


class EventKind(NamedTuple):
    meaning: str
    fields: str
    """The names of its fields besides `event` and `time`, with spaces between. An event may lack some of them."""
    alert: Literal["urgent", "routine"] | None = None
    """Whether `log.alert_command` gets the event, and how it is marked."""


TRAINING_EVENTS = {
    "start": EventKind(
        "A job has restored or created its state, and trains on from `step`. `layout` is the mesh.",
        "step generation processes devices device_kind layout stage_start total_steps total_tokens parameters "
        "save_every archive_every without_rewind",
    ),
    "stop": EventKind(
        "A job has ended, with `step` as its newest verified checkpoint. `outcome` is `done`, `stopped`, `preempted`, "
        "`diverged` or `error`. `stopped_by` names a callback. A job that is killed writes no `stop`.",
        "step outcome cause stopped_by",
    ),
    "branched": EventKind("The run has begun from the checkpoint `parent`, by `--from`.", "step parent"),
    "config_changed": EventKind("The run goes on after `step` with these changes to its config.", "step changes"),
    "skipped_update": EventKind("The gradient had a NaN or an infinity, so the weights were not updated.", "step"),
    "loss_spike": EventKind(
        "The loss is over `divergence.spike` times its best running mean, `usual`, and at least 0.5 above it.",
        "step loss usual",
        "routine",
    ),
    "blown_up": EventKind(
        "The loss has stayed high for `divergence.patience` steps, since step `first`. Training goes on.",
        "step first",
        "urgent",
    ),
    "diverged": EventKind(
        "The run diverged in steps `first` to `step`. The job rewinds or exits 1.", "first step cause", "urgent"
    ),
    "router_collapsed": EventKind(
        "In these MoE layers, at least (count - active) / 2 experts have had under a tenth of the mean load for 100 "
        "steps.",
        "step layers",
        "urgent",
    ),
    "wrong_results": EventKind(
        "A replay found silent data corruption (SDC) on one of `ranks`. The steps after `trusted` are abandoned.",
        "step trusted ranks cause history",
        "urgent",
    ),
    "rewound": EventKind(
        "The run went back to `step`, and skips `skip` steps of data. `reason` is `--rewind`, `divergence`, "
        "`replay of a spike`, `wrong results`, or `fall-back` if a newer step could not be restored.",
        "step generation reason skip",
    ),
    "ledger": EventKind(
        "An entry of the goodput ledger: the wall time from `since` to `until`, in `seconds` by phase.",
        "version since until from_step step seconds first_step outcome alive phase",
    ),
    "alerted": EventKind("A rate-limited alert was sent for the event `of`.", "of since"),
}

CHECKPOINT_EVENTS = {
    "save": EventKind(
        "A save has begun. Training waited `blocked_seconds`, of which `stalled_seconds` for the previous save.",
        "step blocked_seconds stalled_seconds",
    ),
    "sealed": EventKind(
        "A checkpoint was read back and verified. `recovered` marks one that a later job sealed after a crash.",
        "step seconds written_seconds bytes recovered",
    ),
    "save_cost": EventKind(
        "The last save cost `lost_seconds` of training. `interval` is the time between saves, if they go by time.",
        "lost_seconds save_seconds interval",
    ),
    "save_failed": EventKind("A save failed. `tier` is there if it was a local save.", "step cause tier", "urgent"),
    "save_overdue": EventKind("A save is still not sealed after `checkpoint.deadline`.", "step seconds", "urgent"),
    "saved_locally": EventKind("A step was saved to the local tier.", "step bytes copies blocked_seconds seconds"),
    "archived": EventKind("A checkpoint was copied to the archive, and the copy was checked.", "step seconds"),
    "archive_failed": EventKind(
        "A copy to the archive failed. It is tried again, unless the checkpoint is damaged.", "step cause", "urgent"
    ),
    "archive_skipped": EventKind("The archive fell behind, so this step will not be copied.", "step", "urgent"),
    "restored": EventKind(
        "A checkpoint was restored and verified. `tier` is `working` (the run folder), `archive` or `local`.",
        "step tier seconds",
    ),
    "damaged": EventKind("A checkpoint, or one local copy, is damaged and is not used.", "step tier cause", "routine"),
    "copied_from_peers": EventKind("These ranks got their pieces of a local step from other hosts.", "step ranks"),
    "local_step_lost": EventKind("A local step cannot be restored, so an older step is used.", "step cause"),
}

SUPERVISOR_EVENTS = {
    "launch": EventKind("A supervisor has started.", "job requeued processes"),
    "launch_ended": EventKind("The supervisor has ended, with this exit code.", "exit cause"),
    "attempt_failed": EventKind(
        "The job crashed or hung. `hosts` are the hosts that are blamed, and `noticed` is when that was detected.",
        "attempt step cause error hosts noticed",
        "routine",
    ),
    "gave_up": EventKind(
        "The supervisor stops restarting the job: too many attempts made no progress, or a faulty host has no spare.",
        "attempts cause",
        "urgent",
    ),
    "straggler": EventKind("A slow host holds the others up.", "host cause", "urgent"),
    "straggler_recovered": EventKind("A straggler keeps up again.", "host"),
    "waiting_for_hosts": EventKind("Too few hosts are there to train, and the job waits for more.", "cause", "urgent"),
    "host_replaced": EventKind("A hot spare has taken a host's place.", "host spare", "routine"),
    "host_benched": EventKind(
        "A failing host was taken out of the job. Unless `for_good`, it may return after `launch.host_probation`.",
        "host for_good",
    ),
    "host_returned": EventKind("A host that was taken out answers again, and is now a spare.", "host"),
    "replicas_dropped": EventKind(
        "The elastic job goes on without these hosts, with `mesh.data` set to `replicas`.", "hosts replicas", "routine"
    ),
    "replicas_restored": EventKind("The elastic job has grown again by these hosts.", "hosts replicas", "routine"),
}

EVENTS = TRAINING_EVENTS | CHECKPOINT_EVENTS | SUPERVISOR_EVENTS
