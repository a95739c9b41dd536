"""The reference of Hugging Face model families, from tools/hf/families."""

import json
from importlib import import_module

from markdown import table

from longstride.tools.hf import architecture, families
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.rope_settings import SCALING_KEYS
from longstride.tools.hf.safetensors_files import MAX_HEADER_BYTES, MAX_TENSORS
from longstride.tools.hf.source import MAX_JSON_BYTES

INTRODUCTION = f"""\
# Model families

`export` and `import` support these {len(FAMILIES)} families of transformers' models. An export uses the first
family that computes the same function as your model. [A guide](../guides/hugging-face.md) explains both commands.
"""
MTP = """\
## Multi-token prediction (MTP)

These families have names for the modules of `model.mtp`, where N counts on from the model's last layer. An export to
any other family leaves the modules out. So does the export of a model whose last layer is a Gated DeltaNet, or is a
dense layer in an MoE family.
"""
REFUSED = """\
## Settings that an import refuses

These keys of `config.json` must be absent, null, or one of the supported values.
"""
LIMITS = f"""\
## Limits of an import

A model may have up to {MAX_TENSORS:,} tensors, counting each expert's matrices separately. Its safetensors headers may
have {MAX_HEADER_BYTES >> 20} MiB in all, and each JSON file of settings {MAX_JSON_BYTES >> 20} MiB.
"""


def render():
    overview = [
        (f"`{name}`", f"`{family.class_name}`", _description(name), _listed(family.other_types))
        for name, family in FAMILIES.items()
    ]
    mtp = [
        (f"`{name}`", f"`{family.mtp.layer.format('N')}`", "several" if "{}" in family.mtp.layer else "one")
        for name, family in FAMILIES.items()
        if family.mtp
    ]
    return "\n".join(
        [
            INTRODUCTION,
            table(("`model_type`", "Class", "Architecture", "Also imported from"), overview),
            MTP,
            table(("Family", "A module's layer is named", "Modules"), mtp),
            REFUSED,
            table(("Key", "Supported values", "Longstride's limit", "Families"), _restrictions()),
            f"RoPE scaling must be one of {_listed(SCALING_KEYS)}.\n",
            LIMITS,
        ]
    )


def _description(name):
    return import_module(f"{families.__name__}.{name}").__doc__.partition("\n")[0]


def _restrictions():
    applies_to = {}
    for name, family in FAMILIES.items():
        for key, limit in {**architecture._ONLY, **dict.fromkeys(family.defaults), **family.only}.items():
            if limit:
                applies_to.setdefault((key, *limit), []).append(name)
    for (key, values, reason), names in applies_to.items():
        others = [name for name in FAMILIES if name not in names]
        where = _listed(names) if len(names) < len(others) else f"all but {_listed(others)}" if others else "all"
        yield f"`{key}`", _listed(json.dumps(value).strip('"') for value in values) or "none", reason, where


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)
