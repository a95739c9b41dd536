"""`longstride replay`: runs a range of a run's steps again, to look for silent data corruption."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.data.base.errors import InputError
from longstride.tools.console import JsonOption, OverridesArgument, RunArgument, app, print_json, printable
from longstride.tools.launch.dispatch import HandBackOption, ResolvedConfigOption, gather_report
from longstride.tools.launch.options import LaunchOptions, with_launch_options


@app.command()
@with_launch_options
def replay(
    run: RunArgument,
    steps: Annotated[str, typer.Option(metavar="A:B", help="The first and the last step to compare.")],
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
    resolved: ResolvedConfigOption = None,
    report_file: HandBackOption = None,
    *,
    options: LaunchOptions,
) -> None:
    """Run steps again from the checkpoint before them, and compare every bit. Exits 1 if they differ.

    It compares each step's loss, gradient norm and batch hash, and the whole state wherever there is a checkpoint.
    Without launch options it starts the run's own number of processes, if this host can. Give any xla.flags and
    extensions.modules as overrides, since they are not taken from the run.
    """
    from longstride.trainer.config.loader import load_config
    from longstride.trainer.distributed.gpus import visible_gpus
    from longstride.trainer.distributed.peers import Peers
    from longstride.trainer.distributed.rank_info import find_rank_info
    from longstride.trainer.replay.recorded import Recorded

    recorded = Recorded.read(Path(run).expanduser().absolute(), _stretch(steps))
    config = load_config(resolved) if resolved else recorded.config(overrides or ())
    start = next(iter(recorded.starts()), {})
    processes, devices = start.get("processes") or 1, start.get("devices") or 1
    is_alone = not (options.given or resolved) and find_rank_info(os.environ).size == 1
    # Any other layout of processes and devices would round differently from the run's own.
    on_cpu, each = start.get("device_kind") == "cpu", devices // processes
    has_layout = options.processes or options.processes_per_host or options.devices_per_process
    if is_alone and devices > 1 and (on_cpu or 1 < processes <= devices <= visible_gpus(os.environ)):
        options = LaunchOptions(processes=processes, devices_per_process=each)
    elif options.given and start and not on_cpu and not has_layout:
        options = replace(options, devices_per_process=each)

    def work(peers: Peers) -> dict[str, Any]:
        from longstride.trainer.replay.stretch import replay_stretch

        return replay_stretch(recorded, config, peers)

    command = ["replay", str(recorded.run_dir), f"--steps={steps}", "--resolved-config"]
    if (result := gather_report(work, config, options, command, report_file)) is None:
        return
    print_json(result) if as_json else print(printable(_summary(result)))
    raise typer.Exit(0 if result["identical"] else 1)


def _stretch(steps: str) -> range:
    match = re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10})", steps)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--steps {steps[:50]}: write FIRST:LAST, like 101:120. Steps count from 1.")
    return range(int(match[1]), int(match[2]) + 1)


def _summary(result: dict[str, Any]) -> str:
    (first, last), compared = result["steps"], result["checkpoints_compared"]
    if result["identical"]:
        states = f", and so is the whole state at step {', '.join(map(str, compared))}" if compared else ""
        return f"Steps {first} to {last} are identical when run again from step {result['from_step']}{states}."
    headline = f"Step {result['first_difference']} differs when run again from step {result['from_step']}:"
    return "\n".join([headline, *(f"  {difference}" for difference in result["differences"]), *result["caveats"]])
