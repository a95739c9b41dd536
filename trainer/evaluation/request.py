"""Builds the configs that `eval` and `sample` run with, and finds the result to compare with. Imports no JAX."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import import_extensions
from longstride.trainer.checkpoint.format.context import check_rope_length
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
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
    """Takes the model, packing, sets and tasks from the checkpoint, but nothing that was chosen for its cluster.

    Each of `sets` and `tasks` is NAME=PATH.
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
        raise InputError(f"{unused[0]} does not affect an evaluation, which reads: {', '.join(_SECTIONS)}.")
    check_rope_length(stored, config.model)
    typed = [repr(overrides)] if isinstance(overrides, Mapping) else overrides
    check_sources(recorded, config, "eval", [*sets, *typed], where)
    import_extensions(config.extensions.modules)  # Only an override can list any.
    if not config.eval.enabled:
        raise InputError(f"{stored.location} names no validation set. Give one, like: --set web=corpus/web/validation")
    return config


def sampling_config(stored: StoredStep, overrides: Overrides) -> Config:
    """Sampling defaults to float32. Decoding is bound by reading the weights, so casting them would only slow it."""
    model = stored.item("config")["model"] | {"attention": "auto", "compute_dtype": "float32"}
    values = apply_overrides({"model": model}, overrides)
    if unused := values.keys() - {"model", "mesh", "xla", "launch", "extensions"}:
        raise InputError(f"{min(unused)} does not affect sampling, which reads: model, mesh, xla, launch, extensions.")
    config = validate(Config, values, f"the config of {stored.location}")
    check_rope_length(stored, config.model)
    import_extensions(config.extensions.modules)
    return config


def paired_config(other: StoredStep, config: Config) -> Config:
    """Returns `config` with another checkpoint's model in the same precision, so that only the weights differ."""
    model = as_recorded(other.item("config"), f"the config of {other.location}").model
    how = {key: getattr(config.model, key) for key in ("attention", "compute_dtype", "loss_chunk")}
    no_tasks = config.eval.model_copy(update={"tasks": {}})
    return config.model_copy(update={"model": model.model_copy(update=how), "eval": no_tasks})


def find_rival(against: str) -> tuple[Record | None, StoredStep | str]:
    """Returns the last result that `--against` holds, and either its checkpoint or the reason why it has none."""
    results = read_results(path) if os.path.exists(path := Path(against).expanduser()) else []
    if os.path.isfile(path):
        if not results:
            raise InputError(f"--against {against} holds no result. Name a checkpoint, or the output of eval --json.")
        return results[-1], "A saved result has no documents' losses. Name a run or a checkpoint."
    try:
        return results[-1] if results else None, locate(against)
    except InputError as error:
        if not results:
            raise InputError(f"--against {against}: there is no such file, run or checkpoint. {error}") from error
        return results[-1], str(error)


def own_result(stored: StoredStep) -> Record | None:
    """Returns the result nearest to this step in the checkpoint's own run folder, if there is one."""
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
