"""`longstride export` and `longstride import`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from longstride.data.base.errors import InputError
from longstride.tools.console import CheckpointArgument, JsonOption, app, print_json, printable

OutOption = Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")]


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


@app.command()
def export(
    checkpoint: CheckpointArgument,
    out: OutOption,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="By default float32. An import that has not been trained since keeps its dtype."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="T", help="A tokenizer's file, folder or hub name, if CKPT holds none.")
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The value of max_position_embeddings. By default the longest context that the weights have had. "
            "With YaRN it must be factor times original_length.",
        ),
    ] = None,
    bos: Annotated[bool | None, typer.Option(help="Whether the tokenizer adds BOS. By default as in training.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint's weights, config and tokenizer as a Hugging Face model, which transformers loads."""
    from longstride.data.base.units import format_bytes, format_count
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.parallel.allocator import return_freed_memory
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    stored, folder = locate(checkpoint), _folder(out)
    stay_on_cpu()
    return_freed_memory()
    from longstride.tools.hf.exporter import export_model

    done = export_model(
        stored, folder, dtype=dtype and dtype.value, tokenizer=tokenizer, max_length=max_length, bos=bos
    )
    if as_json:
        print_json(done)
    else:
        size = f"{format_count(done['parameters'])} parameters, {format_bytes(done['bytes'])} of {done['dtype']}"
        print(printable(f"Exported step {stored.step:,} to {out}: {size}."))


@app.command("import")
def import_(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")],
    out: OutOption,
    revision: Annotated[str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the hub.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a Hugging Face model into a weights-only checkpoint, to evaluate or to continue training."""
    from longstride.data.base.units import format_count
    from longstride.trainer.parallel.allocator import return_freed_memory
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    folder = _folder(out)
    stay_on_cpu()
    return_freed_memory()
    from longstride.tools.hf.importer import CONTINUE_FILE, import_model

    done = import_model(model, folder, revision=revision)
    if as_json:
        print_json(done)
    else:
        tokenizer = shlex.quote(out) if done["tokenizer"] else "TOKENIZER"
        lines = (
            f"Imported {model} to {out}: {format_count(done['parameters'])} parameters. To go on training it:",
            f"  longstride data prepare TEXT... --out corpus --tokenizer {tokenizer}",
            f"  longstride train {shlex.quote(str(Path(out) / CONTINUE_FILE))} data.sources.text.path=corpus/train",
        )
        print(printable("\n".join(lines)))


def _folder(out: str) -> Path:
    from longstride.data.base.schema import is_url, resolve_location

    if is_url(out) or not out.strip():
        raise InputError(f"--out takes a folder on a file system, and {out!r} is none.")
    return Path(resolve_location(out))
