"""The shard formats. To add one, write a module here that defines `FORMAT`, and list it in `_BUILT_IN`."""

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import Registry
from longstride.data.formats import datatrove, dolma, litdata, litgpt, llmc, megatron, npy, raw
from longstride.data.formats.shard import Candidate, Format, Layout

_BUILT_IN = (megatron, datatrove, llmc, litgpt, litdata, npy, dolma, raw)
"""In the order in which they are tried. `raw` takes whatever is left."""
FORMATS = Registry("format", {module.FORMAT.name: module.FORMAT for module in _BUILT_IN})


def formats() -> dict[str, Format]:
    """Returns all formats in the order in which they are tried, with those from extensions first."""
    return FORMATS.all()


def token_suffixes() -> tuple[str, ...]:
    return tuple(dict.fromkeys(kind.suffix for kind in formats().values()))


def sidecars() -> dict[str, str]:
    """The suffix of each kind of side file, with that of its token file."""
    return {suffix: kind.suffix for kind in formats().values() for suffix in kind.sidecars}


def probe(file: Candidate) -> tuple[Format, Layout]:
    kind, layout = next((kind, layout) for kind in formats().values() if (layout := kind.probe(file)))
    if layout.tokens and file.config.dtype not in (None, layout.dtype):
        raise InputError(
            f"{file.where} is declared as {file.config.dtype}, but its own files say {layout.dtype}. Drop the dtype."
        )
    return kind, layout
