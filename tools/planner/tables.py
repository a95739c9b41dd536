"""Formats a plan as tables of text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from longstride.data.base.units import format_bytes, format_count, format_seconds
from longstride.tools.planner.figures import format_dollars, format_flop_rate, format_flops, format_rate, format_share
from longstride.tools.planner.inputs import Unit
from longstride.tools.planner.plan import Plan
from longstride.tools.planner.storage import CUSTOMARY_BYTES, Footprint
from longstride.trainer.config import Config
from longstride.trainer.parallel.axes import layout

_FORMATS: dict[Unit, Callable[[Any], str]] = {
    "": str,
    "count": "{:,}".format,
    "tokens": lambda tokens: f"{format_count(tokens)} tokens",
    "bytes": format_bytes,
    "bytes/s": format_rate,
    "seconds": format_seconds,
    "flop/s": format_flop_rate,
    "share": format_share,
    "dollars": format_dollars,
}


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def plan_tables(config: Config, plan: Plan) -> list[Table]:
    return [
        _inputs(plan),
        _compute(config, plan),
        _memory(plan),
        _reading(config, plan),
        _checkpoints(config, plan),
        _strategies(plan),
        _faster_stores(plan),
    ]


def _inputs(plan: Plan) -> Table:
    rows = [
        [item.name, "none" if item.value is None else _FORMATS[item.unit](item.value), item.basis, item.origin]
        for item in plan.inputs
    ]
    return Table("Inputs", ["", "", "", ""], rows)


def _compute(config: Config, plan: Plan) -> Table:
    compute, machine, timing = plan.compute, plan.machine, plan.timing
    mfu = "" if compute.mfu is None else f", MFU {format_share(compute.mfu)}"
    active = f", {format_count(plan.active_parameters)} active" if config.model.experts else ""
    rows = [
        ["Parameters", f"{format_count(plan.parameters)} ({plan.parameters:,}){active}"],
        ["Tokens", f"{format_count(plan.workload.tokens)} in {plan.workload.steps:,} steps"],
        [
            "Tokens a parameter",
            f"{compute.tokens_per_parameter:,.3g}"
            if compute.tokens_per_parameter < 100
            else f"{compute.tokens_per_parameter:,.0f}",
        ],
        ["Compute by 6ND", format_flops(compute.flops_6nd)],
        ["Compute with attention", format_flops(compute.flops)],
        [
            "Devices",
            f"{machine.devices:,} {machine.gpu}, as {layout(machine.axes)}",
        ],
    ]
    if config.cluster.deadline and compute.device_flops_for_deadline:
        name = f"Each, for {format_seconds(config.cluster.deadline)} by 6ND with no downtime"
        rows.append([name, format_flop_rate(compute.device_flops_for_deadline)])
    if compute.mfu_for_deadline:
        rows.append(["MFU that just meets the deadline", format_share(compute.mfu_for_deadline)])
    ends = " to ".join(map(format_seconds, timing.wall_seconds_range or ()))
    spread = ends and f", estimated: from {ends}"
    rows += [
        ["Each, while training", format_flop_rate(compute.device_flops) + mfu],
        ["Speed", f"{format_count(compute.tokens_per_second)} tokens/s, {format_seconds(timing.step_seconds)} a step"],
        ["Time without saves and failures", format_seconds(timing.training_seconds)],
        ["Time with them", format_seconds(timing.wall_seconds) + spread],
        ["Cost", f"{format_dollars(compute.cost)}, at {format_dollars(machine.hourly_cost)} an hour"],
    ]
    return Table("Compute", ["", ""], rows)


def _memory(plan: Plan) -> Table:
    memory, verdict = plan.memory, ""
    if memory.available is not None:
        verdict = f" of {format_bytes(memory.available)} usable: {'fits' if memory.fits else 'DOES NOT FIT'}"
    rows = [
        ["Weights and moments", format_bytes(memory.state)],
        ["Gradients", format_bytes(memory.gradients)],
        ["Cast and gathered weights", format_bytes(memory.gathered_weights)],
        ["Activations", format_bytes(memory.activations)],
        ["Logits", format_bytes(memory.logits)],
        ["cuDNN's workspace", format_bytes(memory.workspace)],
        ["At its peak", format_bytes(memory.total) + verdict],
        ["In a host's memory during a save", format_bytes(plan.ours.checkpoint_bytes / plan.machine.hosts)],
        *(
            [["In a host's local tier, at most", format_bytes(plan.local_bytes_per_host)]]
            * bool(plan.saving.times.local)
        ),
        ["Whole training state, at 16 bytes a parameter", format_bytes(plan.compute.customary_state_bytes)],
    ]
    return Table("Memory of a device, estimated", ["", ""], rows)


def _reading(config: Config, plan: Plan) -> Table:
    reading, cache = plan.reading, "none"
    if reading.cache_per_host:
        cache = (
            f"{format_bytes(reading.cache_per_host)} a host, {format_bytes(reading.cache_total)} in all; "
            f"reads {format_seconds(reading.cache_seconds)} ahead"
        )
    rows = [
        ["Tokens", f"{format_bytes(reading.corpus_bytes)} ({format_count(reading.corpus_tokens)} tokens)"],
        ["With half again for indexes", format_bytes(reading.with_indexes)],
        ["Cache", cache],
        ["Mean read rate", format_rate(reading.mean_rate)],
        [f"To load in {format_seconds(config.cluster.targets.load)}", format_rate(reading.cold_start_rate)],
        ["Acceptance target", format_rate(reading.target_rate)],
    ]
    return Table("Corpus", ["", ""], rows)


def _checkpoints(config: Config, plan: Plan) -> Table:
    def row(name: str, cell: Callable[[Footprint], str]) -> list[str]:
        return [name, cell(plan.ours), cell(plan.customary)]

    storage, ours = config.cluster.storage, plan.ours
    bought = "" if storage.size is None else f", of {format_bytes(storage.size)}"
    side_files = f" with {format_bytes(storage.side_files)} of side files each" if storage.side_files else ""
    rows = [
        row("One checkpoint", lambda f: format_bytes(f.checkpoint_bytes)),
        row(f"{ours.copies:,} at once, with the one being written", lambda f: format_bytes(f.kept)),
        row("With a quarter more", lambda f: format_bytes(f.with_headroom)),
        row(f"Shared store, with the corpus{bought}", lambda f: format_bytes(f.workspace)),
        row(f"Archive of {ours.archive_copies:,}{side_files}", lambda f: format_bytes(f.archive)),
        row(f"To write in {format_seconds(config.cluster.targets.write)}", lambda f: format_rate(f.needed_rate)),
        row("Acceptance target", lambda f: format_rate(f.target_rate)),
        row(f"Written at {format_rate(plan.store.write_rate)} in", lambda f: format_seconds(f.write_seconds)),
        row("Written a day", lambda f: format_bytes(f.written_a_day)),
    ]
    width = ours.checkpoint_bytes / plan.parameters
    return Table("Checkpoints", ["Bytes a parameter", f"{width:.0f}, ours", f"{CUSTOMARY_BYTES}, customary"], rows)


def _strategies(plan: Plan) -> Table:
    strategies = {
        "As configured": plan.saving.configured,
        "Best asynchronous": plan.saving.asynchronous,
        "Best synchronous": plan.saving.synchronous,
    }
    rows = [
        [
            name,
            format_seconds(strategy.stall),
            format_seconds(strategy.interval),
            f"{format_share(strategy.first_order_waste)}, {format_dollars(strategy.first_order_cost)}",
            f"{format_share(strategy.waste)}, {format_dollars(strategy.cost)}",
            format_bytes(strategy.written_a_day),
        ]
        for name, strategy in strategies.items()
    ]
    columns = ["", "Stall", "Interval", "Wasted, first order", "With restart and restore", "Written a day"]
    if (local := plan.saving.times.local) and local.interval:
        waste = 1 - plan.saving.times.asynchronous().local_goodput
        rows.append(
            [
                "Local tier, part of each",
                *map(format_seconds, (local.stall, local.interval)),
                "",
                format_share(waste),
                "",
            ]
        )
    return Table("Saves", columns, rows)


def _faster_stores(plan: Plan) -> Table:
    rows = [
        [
            f"{store.factor} times: writes {format_rate(store.write_rate)}",
            format_dollars(store.asynchronous),
            format_dollars(store.synchronous),
        ]
        for store in plan.saving.faster_stores
    ]
    return Table("What a faster store would be worth", ["", "Asynchronous", "Synchronous"], rows)
