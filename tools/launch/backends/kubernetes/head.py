"""Runs the Job's command in the leading pod. A failure that no restart can cure exits 86, which fails the Job."""

import contextlib
import io
import json
import os
import signal
import sys

from longstride.data.base.errors import Exit
from longstride.data.base.redaction import hide_known
from longstride.tools import cli
from longstride.tools.launch.backends.kubernetes.pod import FINAL, ONCE
from longstride.tools.launch.backends.kubernetes.submit import RESULT_MARK
from longstride.trainer.metrics.events import LISTENERS


def main(arguments: list[str]) -> int:
    cli.redact_streams()
    if ONCE in os.environ:
        with contextlib.redirect_stdout(io.StringIO()) as output:  # A pod's log does not keep stdout apart.
            code = cli.run(arguments)
        if code != 128 + signal.SIGINT:
            print(f"\n{RESULT_MARK}{json.dumps([code, hide_known(output.getvalue())])}")
        return FINAL if code in (Exit.FAILED, Exit.BAD_INPUT, Exit.CRASH) else code
    seen: set[str] = set()
    LISTENERS.append(lambda event: seen.add(event["event"]))
    code = cli.run(arguments)
    return FINAL if code in (Exit.FAILED, Exit.BAD_INPUT) or "gave_up" in seen else code


if __name__ == "__main__":
    exit_code = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(exit_code)  # The drill imports JAX, whose exit handlers may wait.
