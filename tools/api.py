"""The public Python API of the tools. These names keep working in every later release."""

from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.schema import is_url
from longstride.tools.hf.exporter import export_model
from longstride.tools.hf.safetensors_files import DTYPES
from longstride.trainer.checkpoint.locate import locate

__all__ = ["export"]


def export(
    checkpoint: str | Path,
    out: str | Path,
    *,
    dtype: str | None = None,
    tokenizer: str | Path | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
) -> dict[str, Any]:
    """Writes a checkpoint as a folder that transformers loads, and returns what `longstride export --json` prints. The
    keyword arguments are that command's flags."""
    if is_url(str(out)):
        raise InputError("export: out must be a folder on a file system, not a URL.")
    if dtype is not None and dtype not in DTYPES.values():
        raise InputError(f"export: the dtype {dtype!r} is not one of {', '.join(DTYPES.values())}.")
    if max_length is not None and max_length < 1:
        raise InputError(f"export: max_length must be at least 1, and is {max_length}.")
    folder, named = Path(out).expanduser().absolute(), None if tokenizer is None else str(tokenizer)
    return export_model(locate(checkpoint), folder, dtype=dtype, tokenizer=named, max_length=max_length, bos=bos)
