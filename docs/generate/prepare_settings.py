"""The reference of `data prepare`'s settings, from their types, with the file endings and field names that it knows."""

from config_keys import keys
from markdown import one_line, table

from longstride.data.prepare import fields, inputs
from longstride.data.prepare.config import PrepareConfig

INTRODUCTION = """\
# Settings of `data prepare`

Put settings in a YAML file (`--config FILE`), or after the inputs, like `dedup.near=remove`. A
[flag](commands.md#data-prepare) overrides the file, and `KEY=VALUE` overrides both.
[Preparing a corpus](../guides/prepare-a-corpus.md) shows them in use.
"""


def render():
    parts = [INTRODUCTION]
    for name, field in PrepareConfig.model_fields.items():
        parts.append(f"## `{name}`\n")
        if summary := field.annotation.__doc__:
            parts.append(one_line(summary) + "\n")
        rows = [[cell.replace("\n", r"\n") for cell in row] for row in keys(field.annotation, f"{name}.")]
        parts.append(table(("Key", "Value", "Default", "Meaning"), rows))
    usual = {**fields._USUAL_NAMES, "mask": fields.MASK_FIELDS}
    parts += [
        "## File endings\n",
        table(("Format", "Endings"), [(f"`{kind}`", _listed(ends)) for kind, ends in inputs._EXTENSIONS.items()]),
        f"All but Parquet, Arrow and ArrayRecord may be compressed: {_listed(inputs._COMPRESSED)}.\n",
        "## Usual field names\n",
        table(("Key", "Names that are tried"), [(f"`fields.{key}`", _listed(names)) for key, names in usual.items()]),
    ]
    return "\n".join(parts)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)
