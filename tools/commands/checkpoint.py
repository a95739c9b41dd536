"""The `longstride checkpoint` commands: list, verify, pin, trust and average."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_bytes, format_seconds
from longstride.tools.console import (
    CheckpointArgument,
    JsonOption,
    RunArgument,
    checkpoint_app,
    print_json,
    print_table,
    printable,
)

if TYPE_CHECKING:
    from longstride.trainer.checkpoint.tiers import Listed


@checkpoint_app.command("list")
def list_steps(run: RunArgument, json: JsonOption = False) -> None:
    """List a run's checkpoints in the run folder, the archive and the local tier."""
    from longstride.trainer.checkpoint.locate import list_checkpoints

    found = [_describe(listed) for listed in list_checkpoints(run)]
    if json:
        print_json({"checkpoints": found})
    elif not found:
        print("The run has no checkpoints yet.")
    else:
        print_table(("Step", "Tier", "State", "Size", "Sealed", "Location"), map(_row, found))


@checkpoint_app.command()
def verify(checkpoint: CheckpointArgument, json: JsonOption = False) -> None:
    """Read a whole checkpoint and check it against its seal. Writes nothing; exits 1 on damage."""
    from longstride.trainer.checkpoint.format.records import DamageError
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    try:
        stored = locate(checkpoint)
    except DamageError as error:
        location, step, problems = checkpoint, None, [str(error)]
    else:
        stay_on_cpu()
        from longstride.trainer.checkpoint.format.verify import verify

        location, step, problems = stored.location, stored.step, verify(stored)
    if json:
        print_json({"location": location, "step": step, "verified": not problems, "problems": problems})
    elif problems:
        print(printable("\n  ".join([f"{location} is damaged:", *problems])))
    else:
        print(printable(f"{location} is good: step {step} matches its seal in every byte."))
    raise typer.Exit(1 if problems else 0)


@checkpoint_app.command()
def pin(
    checkpoint: CheckpointArgument,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the pin.")] = False,
    json: JsonOption = False,
) -> None:
    """Keep a checkpoint for good: it is never pruned, in the run folder or in the archive."""
    from longstride.trainer.checkpoint.locate import copies_of, locate
    from longstride.trainer.checkpoint.tiers import set_pinned

    stored = locate(checkpoint)
    try:
        for folder in copies_of(stored):
            set_pinned(folder, not remove)
    except OSError as error:
        raise InputError(f"{stored.location} could not be changed: {error}. Has it just been pruned?") from error
    if json:
        print_json({"location": stored.location, "step": stored.step, "pinned": not remove})
    else:
        print(printable(f"{stored.location} is {'no longer ' * remove}pinned."))


@checkpoint_app.command()
def trust(run: RunArgument, json: JsonOption = False) -> None:
    """Let your commands contact the archive, the parent run and the remote data that a run folder names.

    Use it for a colleague's run, or for your own on another machine. It lists the places that it has allowed.
    """
    from longstride.trainer.run.folder import named_places

    places = named_places(Path(run).expanduser().absolute())
    for place in places:
        place.trust()
    if json:
        print_json({"trusted": [{"location": place.location, "options": place.options} for place in places]})
    else:
        print(printable("\n".join(f"Trusted: {place}" for place in places) or "The run names no other place."))


@checkpoint_app.command()
def average(
    checkpoints: Annotated[list[str], typer.Argument(metavar="CKPT...", help="Each is RUN@STEP or a step's path.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the result.")],
    weights: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Each CKPT's weight in the mean, like 1,2,4. The default is equal weights."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Average the weights of several checkpoints, for eval, sample, export and model.init_from.

    The models must have the same shapes, settings and tokenizer. The result has no optimizer state, and takes the
    newest input's step number and config. It needs room for the weights twice beside --out.
    """
    from longstride.tools.hf.destination import check_destination
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    shares, steps = _weights(weights, len(checkpoints)), [locate(checkpoint) for checkpoint in checkpoints]
    stay_on_cpu()
    from longstride.trainer.checkpoint.average import average, weight_layout

    out = out.expanduser().absolute()
    check_destination(out, 2 * 4 * sum(math.prod(shape) for shape, _ in weight_layout(steps[0]).values()))
    stored = average(steps, shares, out)
    if json:
        print_json({"location": stored.location, "step": stored.step, "of": stored.item("average")})
    else:
        print(printable(f"{stored.location} holds the mean of steps {', '.join(str(each.step) for each in steps)}."))


def _weights(given: str | None, count: int) -> list[float]:
    try:
        weights = [1.0] * count if given is None else [float(part) for part in given.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise InputError(f"--weights takes {count} numbers, like 1,2,4: none below zero, and not all of them zero.")
    return weights


def _describe(listed: "Listed") -> dict[str, Any]:
    from longstride.trainer.checkpoint.tiers.base import was_milestone

    stored = listed.stored
    return {
        "step": listed.step,
        "tier": listed.tier,
        "verified": listed.verified,
        "pinned": listed.pinned,
        "milestone": stored is not None and was_milestone(stored),
        "generation": stored and stored.generation,
        "bytes": stored and stored.seal and stored.seal.bytes,
        "sealed_at": listed.sealed_at,
        "location": listed.folder.location,
        "problem": listed.problem,
    }


def _row(found: dict[str, Any]) -> tuple[object, ...]:
    state = "verified" if found["verified"] else "damaged" if found["problem"] else "not sealed"
    state += ", pinned" * found["pinned"] + ", milestone" * found["milestone"]
    size = format_bytes(found["bytes"]) if found["verified"] else ""
    age = f"{format_seconds(time.time() - found['sealed_at'])} ago" if found["verified"] else ""
    return found["step"], found["tier"], state, size, age, found["location"]
