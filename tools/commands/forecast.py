"""`longstride forecast`, which extrapolates from small runs to a large one."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_count, parse_count
from longstride.tools.console import JsonOption, OverridesArgument, app, print_json, print_table


@app.command()
def forecast(
    source: Annotated[
        Path, typer.Argument(metavar="DIR_OR_CSV", help="A sweep's folder, or a CSV file with one run in each row.")
    ],
    overrides: OverridesArgument = None,
    parameters: Annotated[str | None, typer.Option(metavar="N", help="The target's parameter count, like 8B.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="D", help="The target's training tokens, like 2T.")] = None,
    flops: Annotated[
        float | None, typer.Option(metavar="C", help="A compute budget, like 1e23. Alone, it sets an optimal target.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="CONFIG", help="The target's config. Its run folder gets a copy of the forecast."
        ),
    ] = None,
    mixture: Annotated[bool, typer.Option("--mixture", help="Propose a data mixture, not a loss.")] = False,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME[=WEIGHT]", help="A set that --mixture is for; by default all. Repeatable."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a scaling law to small runs, and forecast a large run's loss, best size, learning rate and batch size.

    A CSV file is UTF-8, of up to 4 MB. Its columns are `parameters`, `tokens`, `loss` (`nan` if the run diverged), and
    optionally `lr` and `batch_size`. For --mixture they are `weight.SOURCE` and `loss.SET`, and max_epochs applies
    only with --for.

    --mixture fits each set's loss as `E + (c + sum of t x share^g)^-a`, with one `t` for each source. It refuses a fit
    whose rank correlation on held-out trials is below 0.5.
    """
    from longstride.tools.sweep.forecast import forecast_loss, forecast_mixture
    from longstride.tools.sweep.planning import Planner
    from longstride.tools.sweep.promised import record_forecast
    from longstride.trainer.parallel.cpu_only import stay_on_cpu
    from longstride.trainer.run.vocabulary import load_run_config

    size, length, sources, run_dir = _count("--parameters", parameters), _count("--tokens", tokens), None, None
    for is_wrong, problem in (
        (overrides and not target, "KEY=VALUE overrides the config of --for, and applies only with that flag."),
        (target and (size or length), "--for takes the parameters and tokens from its config. Override those there."),
        (sets and not mixture, "--set applies only with --mixture."),
        (mixture and (size or flops), "A mixture is proposed for a length alone. Give --tokens or --for."),
        (flops is not None and not 1e6 <= flops <= 1e40, "--flops must be from 1e6 to 1e40."),
        (
            not (mixture or target or (size and length) or (flops and not size and not length)),
            "Give the target: --parameters and --tokens, --flops, or --for CONFIG.",
        ),
    ):
        if is_wrong:
            raise InputError(problem)
    if target:
        stay_on_cpu()
        config = load_run_config(target, overrides or ())
        trial = Planner(target, (), run_dir := Path(config.run.dir)).describe(config, check=not mixture)
        size, length, sources = trial.parameters, trial.tokens, trial.sources
    if mixture:
        report = forecast_mixture(source.expanduser(), length, sets or (), sources)
    else:
        report = forecast_loss(source.expanduser(), size, length, flops, sources)
        report["recorded_in"] = run_dir and str(record_forecast(run_dir, report, source.expanduser()))
    if as_json:
        print_json(report)
    else:
        print_table(("", ""), [*(_mixture(report["mixture"]) if mixture else _loss(report)), *_epochs(report)])


def _count(flag: str, text: str | None) -> int | None:
    try:
        count = None if text is None else parse_count(text.lower().removesuffix("tokens"))
        if count is None or count >= 1e3:
            return count
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None
    raise InputError(f"{flag} is {count}. Give the whole count, like 8B.")


def _loss(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from longstride.tools.sweep.law import Law

    def run(of: dict[str, Any]) -> str:
        return f"{format_count(of['parameters'])} parameters on {format_count(of['tokens'])} tokens"

    (low, high), fit, best = report["interval"], report["fit"], report["best_size"]
    yield "target", f"{run(report)}: {report['reach']:,.1f} times the largest run"
    yield "loss", f"{report['loss']:.4f}, and from {low:.4f} to {high:.4f} with {report['confidence']:.0%} confidence"
    yield "law", str(Law(**report["law"]))
    diverged = f"; {fit['diverged']} diverged" if fit["diverged"] else ""
    yield "fit", f"{fit['runs']} runs, with an RMS error of {fit['rms_error']:.2%}{diverged}"
    for test in report["back_tests"]:
        said = "a fit to {runs} runs is off by {error:+.2%} on the largest, which has {reach:.1f} times their FLOPs"
        yield "back-test", said.format(**test)
    yield "best size", f"for {best['flops']:.3g} FLOP, {run(best)}, with a loss of {best['loss']:.4f}"
    for label, found in (("best learning rate", report["best_lr"]), ("best batch size", report["best_batch_size"])):
        if found and found["value"] is None:
            yield label, "unknown: the best value is always the lowest or the highest that was tried. Widen the range"
        elif found:
            trend = ", ".join(
                f"{name} not varied" if power is None else f"as {name}^{power:.2f}"
                for name, power in found["exponents"].items()
            )
            edges = f", and {found['at_an_edge']} more at an edge" if found["at_an_edge"] else ""
            yield label, f"{found['value']:.3g} ({trend}; from {found['minima']} minima{edges})"
    if report["recorded_in"]:
        yield "recorded in", report["recorded_in"]


def _mixture(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "mixture", shlex.join(found["overrides"])
    yield "loss", "{loss:.4f} at the runs' own size, where the best of {runs} had {best_tried:.4f}".format(**found)
    for name, each in found["sets"].items():
        yield f"set {name}", "{loss:.4f}; rank correlation {rank_correlation:.3f} on unseen runs".format(**each)


def _epochs(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, each in report["sources"].items():
        limit = each["max_epochs"]
        side = (
            "" if limit is None else f", {'OVER' if each['epochs'] > limit else 'within'} its max_epochs of {limit:g}"
        )
        yield f"source {name}", f"{each['share']:.1%} of the tokens, {each['epochs']:.3g} epochs{side}"
