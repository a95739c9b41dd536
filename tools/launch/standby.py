"""A standby: a process that imports what a rank needs and waits for its agent to make it one. It opens no device."""

import importlib
import json
import os
import sys

from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE, Heartbeat, write_heartbeat

STANDBY_VARIABLE = "LONGSTRIDE_STANDBY"
"""Set only in a standby. It names the job's config file."""
_MODULES = ("longstride.trainer.train", "longstride.trainer.job")


def warm_up(config: str) -> None:
    from longstride.trainer.config.loader import load_config
    from longstride.trainer.distributed.gpus import driver_gpus
    from longstride.trainer.parallel.setup import expects_gpu, prepare_process

    prepare_process(load_config(config))  # JAX reads some of the variables that this sets when it is imported.
    if expects_gpu():
        driver_gpus()
    for module in _MODULES:
        importlib.import_module(module)


def stand_by() -> None:
    """In a standby, returns once the process has a rank's arguments, variables and log. In any other, at once."""
    if (config := os.environ.pop(STANDBY_VARIABLE, None)) is None:
        return
    with open(os.environ[HEARTBEAT_FILE_VARIABLE], "r+b") as file:
        write_heartbeat(file.fileno(), Heartbeat("standby", 0))
    warm_up(config)
    if not (text := sys.stdin.read()):
        sys.exit()
    orders = json.loads(text)
    sys.argv[1:] = orders["arguments"]
    os.environ.update(orders["place"])
    with open(orders["log"], "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
