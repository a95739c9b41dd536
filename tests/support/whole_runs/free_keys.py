"""Every key that the config declares free on resume, with values to change it to. A new key joins by itself."""

import functools
import typing

from pydantic import TypeAdapter, ValidationError

from longstride.data.base.schema import OnResume, sections_in
from longstride.trainer.config import Config
from longstride.trainer.config.changes import on_resume
from support.interface import parts

_ANY = ("true", "false", "2", "3", "0.5", "2.5", "4 steps", "40min", "2 GB", "2 GB/s")
_MEANINGFUL = {
    "run.dir": ["{home}/moved"],
    "run.time_limit": ["5s", "1h"],
    "model.init_from": ["null", "{other}"],
    "model.attention": ["blockwise", "reference"],
    "model.experts.kernel": ["auto", "loop"],
    "data.cache.dir": ["{home}/cache"],
    "data.cache.size": ["1 GB"],
    "train.max_skipped_steps": ["2", "4", "25"],
    "xla.flags": ["--xla_cpu_enable_fast_math=false"],
    "xla.trace_from": ["1000"],
    "checkpoint.every": ["1 step", "2 steps", "3 steps", "5 steps", "100 tokens", "4s", "auto", "never"],
    "checkpoint.keep": ["1", "2", "3"],
    "checkpoint.keep_every": ["0", "3", "4 steps", "7", "150 tokens"],
    "checkpoint.local.dir": ["{home}/local", "{home}/other-local"],
    "checkpoint.local.every": ["1 step", "2 steps", "3 steps", "auto"],
    "checkpoint.archive.path": ["{home}/archive", "{home}/other-archive"],
    "checkpoint.archive.options": ["{{auto_mkdir: true}}"],
    "checkpoint.archive.every": ["1 step", "4 steps", "never"],
    "checkpoint.archive.keep": ["1", "2", "null"],
    "eval.sets": ["{{held: {{path: '{corpus}/held/train'}}}}"],
    "eval.tasks": ["{{quiz: {{path: '{corpus}/quiz.jsonl'}}}}"],
    "eval.every": ["2 steps", "5 steps", "never"],
    "eval.seq_len": ["8", "16"],
    "eval.batch_size": ["2", "4"],
    "eval.max_tokens": ["32"],
    "log.mlflow.uri": ["{home}/mlflow"],
    "log.alert_command": ["true"],
    "launch.devices_per_process": ["{devices}"],
    "divergence.spike": ["1.5", "3"],
    "divergence.patience": ["1", "2", "4"],
    "divergence.replay_every": ["0", "2", "3", "5"],
    "divergence.max_rewinds": ["1", "5"],
    "cluster.gpu": ["H100"],
    "extensions.modules": ["['{corpus}/idle.py']"],
    "extensions.callbacks": ["{{idle: {{}}}}"],
}
"""For keys that not just any value would put to work. The history fills in the names in braces."""
NEEDS = {
    "checkpoint.local.": {"checkpoint.local.dir": "{home}/local"},
    "checkpoint.archive.": {"checkpoint.archive.path": "{home}/archive"},
    "eval.": {"eval.sets": _MEANINGFUL["eval.sets"][0]},
    "log.wandb.": {"log.wandb.project": "histories"},
    "log.mlflow.": {"log.mlflow.uri": "{home}/mlflow"},
    "cluster.failures.": {"cluster.failures.count": "3", "cluster.failures.time": "1 day"},
    "cluster.gpu_": {"cluster.gpu": "H100"},
}
"""What else must be set, by the start of a key's name."""


@functools.cache
def free_keys():
    found = {key: _MEANINGFUL.get(key) or _values(field) for key, field in _fields(Config, "")}
    assert all(found.values()), f"give {[key for key in found if not found[key]]} values in _MEANINGFUL"
    return found


def _fields(section, prefix):
    for name, field in section.model_fields.items():
        key, inner = prefix + name, next(sections_in(field.annotation), None)
        if inner and typing.get_origin(field.annotation) not in (dict, list):
            yield from _fields(inner, f"{key}.")
        elif on_resume(key) is OnResume.FREE:
            yield key, field


def _values(field):
    adapter = TypeAdapter(field.rebuild_annotation())

    def takes(text):
        try:
            adapter.validate_python(text)
        except ValidationError:
            return False
        return True

    return [
        text for text in (*_ANY, *(part for part in parts(field.annotation) if isinstance(part, str))) if takes(text)
    ]
