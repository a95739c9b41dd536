"""Builds the configs that `eval` and `sample` run with, and finds the result to compare with. Imports no JAX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.extensions import import_extensions
from longstride.trainer.checkpoint.format.context import check_rope_length
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.tiers import CHECKPOINTS_FOLDER
from longstride.trainer.config import Config
from longstride.trainer.config.foreign import as_recorded, check_sources, described
from longstride.trainer.config.loader import Overrides, apply_overrides, validate
from longstride.trainer.evaluation.results import read_results
from longstride.trainer.metrics.events import Record

_SECTIONS = ("model", "data", "eval", "mesh", "xla", "launch", "extensions")


def evaluation_config(
    stored: StoredStep, sets: Sequence[str], overrides: Overrides, tasks: Sequence[str] = ()
) -> Config:
    """The checkpoint's model, packing, sets and tasks, but nothing that was chosen for its cluster.

    `sets` and `tasks` are NAME=PATH.
    """
    where = f"the config of {stored.location}"
    saved = described(recorded := as_recorded(stored.item("config"), where))
    values: dict[str, Any] = {
        "model": saved["model"] | {"attention": "auto"},
        "data": saved["data"],
        "eval": saved["eval"] | {"batch_size": None},
    }
    if sets or tasks:
        given = {"sets": _named_paths("--set", sets), "tasks": _named_paths("--task", tasks)}
        values["eval"] |= given | {"max_tokens": None}
    config = validate(Config, values := apply_overrides(values, overrides), where)
    if unused := [section for section in values if section not in _SECTIONS]:
        raise InputError(f"{unused[0]} has no bearing on an evaluation. It reads: {', '.join(_SECTIONS)}.")
    check_rope_length(stored, config.model)
    typed = [repr(overrides)] if isinstance(overrides, Mapping) else overrides
    check_sources(recorded, config, "eval", [*sets, *typed], where)
    import_extensions(config.extensions.modules)  # Only an override can list any.
    if not config.eval.enabled:
        raise InputError(f"{stored.location} names no validation set. Give one, like: --set web=corpus/web/validation")
    return config


def sampling_config(stored: StoredStep, overrides: Overrides) -> Config:
    """In float32: a token's time goes to reading the weights, and casting them first would only add to it."""
    model = stored.item("config")["model"] | {"attention": "auto", "compute_dtype": "float32"}
    values = apply_overrides({"model": model}, overrides)
    if unused := values.keys() - {"model", "mesh", "xla", "launch", "extensions"}:
        raise InputError(f"{min(unused)} has no bearing on sampling. It reads: model, mesh, xla, launch, extensions.")
    config = validate(Config, values, f"the config of {stored.location}")
    check_rope_length(stored, config.model)
    import_extensions(config.extensions.modules)
    return config


def reference_result(stored: StoredStep, against: Path | None) -> Record | None:
    """The last result in `against`; or else the one nearest to this step in the run that holds it, if there is any."""
    if against is not None:
        if not against.exists():
            raise MissingPathError(f"--against {against}: there is no such file or run folder.")
        if not (results := read_results(against)):
            raise InputError(f"--against {against} holds no result. Name a run folder, or the output of eval --json.")
        return results[-1]
    if not stored.folder.is_local or stored.folder.path.parent.name != CHECKPOINTS_FOLDER:
        return None
    results = read_results(stored.folder.path.parents[1])
    return min(results, key=lambda result: abs(result.get("step", 0) - stored.step), default=None)


def _named_paths(flag: str, paths: Sequence[str]) -> dict[str, dict[str, str]]:
    named = {}
    for given in paths:
        name, _, path = given.partition("=")
        if not name or not path:
            raise InputError(f"{flag} {given[:200]}: write NAME=PATH, like --set web=corpus/web/validation")
        if name in named:
            raise InputError(f"{flag} names {name} twice.")
        named[name] = {"path": path}
    return named
