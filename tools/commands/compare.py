"""`longstride compare`, which shows how two checkpoints differ."""

from typing import TYPE_CHECKING, Annotated

import typer

from longstride.tools.console import JsonOption, app, print_json, print_table, printable

if TYPE_CHECKING:
    from longstride.trainer.checkpoint.compare import ComparedPart, Comparison

_VALUES_SHOWN = 8
_Checkpoint = Annotated[str, typer.Argument(help="A run folder, RUN@STEP, or a step's path or URL.")]


@app.command()
def compare(
    a: _Checkpoint,
    b: _Checkpoint,
    rtol: Annotated[float, typer.Option(min=0, help="Relative tolerance, as a share of the larger value.")] = 0.0,
    atol: Annotated[float, typer.Option(min=0, help="Absolute tolerance.")] = 0.0,
    json: JsonOption = False,
) -> None:
    """Compare two checkpoints, array by array and item by item. Exits 1 if they differ beyond the tolerances.

    Paths, the mesh and other keys that may change on resume are listed, but do not count as a difference.
    """
    from longstride.trainer.checkpoint.format.records import DamageError
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    try:
        first, second = locate(a), locate(b)
        stay_on_cpu()
        from longstride.trainer.checkpoint.compare import compare

        comparison = compare(first, second, rtol, atol)
    except DamageError as error:
        if json:
            print_json({"identical": False, "within_tolerance": False, "damage": str(error)})
        raise
    if json:
        print_json({"a": first.location, "b": second.location} | comparison.to_json())
    else:
        print(printable(f"A: {first.location}\nB: {second.location}\n"))
        _print(comparison)
    raise typer.Exit(0 if comparison.within_tolerance else 1)


def _print(comparison: "Comparison") -> None:
    print_table(("Part", "Result"), [(part.name, _verdict(part)) for part in comparison.parts])
    if arrays := [found for part in comparison.parts for found in part.arrays]:
        print()
        print_table(
            ("Array", "Elements that differ", "Beyond tolerance", "Largest absolute error", "Largest relative error"),
            [
                (
                    d.name,
                    f"{d.differing:,} of {d.elements:,}",
                    f"{d.beyond_tolerance:,}",
                    f"{d.max_absolute:.3g}",
                    f"{d.max_relative:.3g}",
                )
                for d in arrays
            ],
        )
    lists = [(f"In {part.name}:", part.values) for part in comparison.parts]
    for title, values in (*lists, ("Differences that do not affect training:", comparison.incidental)):
        if values:
            lines = [f"  {str(change)[:300]}" for change in values[:_VALUES_SHOWN]]
            more = [f"  and {len(values) - len(lines)} more (see --json)"] * (len(values) > len(lines))
            print(printable("\n".join(["", title, *lines, *more])))
    print(f"\nThe checkpoints are {_verdict(comparison)}.")


def _verdict(result: "Comparison | ComparedPart") -> str:
    return "identical" if result.identical else "within tolerance" if result.within_tolerance else "different"
