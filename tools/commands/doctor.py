"""`longstride doctor`: tests a cluster and its storage, in this process or on the hosts that the options name."""

import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated

import typer

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.data.base.redaction import redact_values
from longstride.tools.console import ConfigArgument, JsonOption, OverridesArgument, app, print_json, print_table
from longstride.tools.doctor.findings import DoctorRequest, Finding
from longstride.tools.launch.dispatch import HandBackOption
from longstride.tools.launch.options import LaunchOptions, with_launch_options
from longstride.trainer.metrics.events import append_record

_MAX_SECONDS = 600


@app.command()
@with_launch_options
def doctor(
    source: ConfigArgument,
    overrides: OverridesArgument = None,
    seconds: Annotated[float, typer.Option(metavar="N", help="Seconds for each read test, at most 600.")] = 30,
    quick: Annotated[bool, typer.Option("--quick", help="Check only the hosts, GPUs, network and mounts.")] = False,
    as_json: JsonOption = False,
    dispatched: Annotated[str | None, typer.Option("--visit", hidden=True)] = None,
    report_file: HandBackOption = None,
    *,
    options: LaunchOptions,
) -> None:
    """Test a cluster and its storage against the run's plan, before paying for the run.

    Exits 1 if a check fails. It works in new folders named `.doctor-ID`, which it removes, even after Ctrl-C.
    """
    from longstride.tools.doctor.on_cluster import examine_cluster
    from longstride.tools.launch.backends.handover import take_over
    from longstride.tools.launch.backends.kubernetes.submit import run_once
    from longstride.trainer.distributed.gpus import visible_gpus
    from longstride.trainer.distributed.rank_info import find_rank_info
    from longstride.trainer.parallel.install import check_install
    from longstride.trainer.parallel.setup import expects_gpu, prepare_process
    from longstride.trainer.run.vocabulary import load_run_config

    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {_MAX_SECONDS}, but it is {seconds:g}.")
    if dispatched is not None and not dispatched.isalnum():
        raise InputError("--visit is for the doctor's own use.")
    if options.kubernetes:
        flags = [f"--seconds={seconds}", *["--quick"] * quick, *["--json"] * as_json]
        raise typer.Exit(run_once("doctor", source, overrides or (), flags, options))
    options, overrides = take_over(options, overrides or ())
    config, request = load_run_config(source, overrides), DoctorRequest(seconds, quick)
    request = replace(request, name=dispatched or request.name)
    is_alone = not dispatched and not find_rank_info(os.environ).origin
    launches = options.given or (is_alone and expects_gpu() and visible_gpus(os.environ) > 1)
    with _interrupted_once():
        if launches:
            findings = examine_cluster(config, request, options)
        else:
            prepare_process(config)
            check_install(needs_plugin=expects_gpu())
            from longstride.tools.doctor.examination import examine

            findings = examine(config, request)

    findings = [Finding(**redact_values(asdict(finding))) for finding in findings]
    failed = [finding for finding in findings if finding.status == "failed"]
    if launches or find_rank_info(os.environ).rank == 0:
        report = {"passed": not failed, "checks": [asdict(finding) for finding in findings]}
        if report_file:
            append_record(report_file, report)
        elif as_json:
            print_json(report)
        else:
            _print(findings, passed=not failed)
    if failed:
        raise CheckFailedError("\n".join(f"{finding.name}: {finding.detail}" for finding in failed))


def _print(findings: list[Finding], passed: bool) -> None:
    rows = [[f.name, f.status.upper() if f.status == "failed" else f.status, f.detail] for f in findings]
    print_table(["Check", "Result", ""], rows)
    print("\nPassed." if passed else "\nFailed.", flush=True)


@contextlib.contextmanager
def _interrupted_once() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the command, and a second one does not cut short the removal of its scratch folders."""

    def interrupt(*_: object) -> None:
        for number in before:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
