"""The `longstride` command: finds the commands, runs one, and turns its outcome into an exit code."""

import contextlib
import importlib
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any, NoReturn, TextIO

import typer

from longstride.data.base.errors import Exit, LongstrideError
from longstride.data.base.redaction import hide_known, redact, remember
from longstride.tools import commands
from longstride.tools.console import app, printable
from longstride.tools.launch.standby import stand_by

_INTERRUPTED = 130


def build_app() -> typer.Typer:
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    return app


def redact_streams() -> None:
    sys.stdout, sys.stderr = _Redacted(sys.stdout, hide_known), _Redacted(sys.stderr, redact)


def main() -> NoReturn:
    redact_streams()
    stand_by()
    _silence_orbax_echoes()
    code = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if "jax" in sys.modules:
        os._exit(code)  # After an error or a peer's death, JAX's exit handlers wait for minutes.
    sys.exit(code)


def run(arguments: list[str]) -> int:
    """Run a command and return its exit code."""
    _log_to_stderr()
    for argument in arguments:
        name, _, value = argument.removeprefix("--env=").partition("=")
        remember(name, value)
    try:
        build_app()(arguments, prog_name="longstride")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except LongstrideError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BaseException:
        sys.stderr.write(redact(traceback.format_exc()))
        return Exit.CRASH
    return Exit.DONE


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"longstride {metadata.version('longstride')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


class _Redacted:
    """A stream that hides secrets, whoever writes to it: a library's logger, a warning or a thread that dies."""

    def __init__(self, stream: TextIO, hide: Callable[[str], str]) -> None:
        self._stream, self._hide = stream, hide

    def write(self, text: str) -> int:
        self._stream.write(self._hide(text) if isinstance(text, str) else text)  # Click probes a stream with bytes.
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each message, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):
            print(prefix + printable(redact(record.getMessage())), file=sys.stderr, flush=True)


def _log_to_stderr() -> None:
    logger = logging.getLogger("longstride")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _silence_orbax_echoes() -> None:
    """Hides Orbax's duplicate tracebacks. Orbax logs one for each error that it raises, and its other reads and writes
    then fail too as they are garbage-collected. Longstride reports the original error itself."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        frames = traceback.extract_tb(unraisable.exc_traceback)
        if not any("orbax" in frame.filename or frame.name == "call_soon_threadsafe" for frame in frames):
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
