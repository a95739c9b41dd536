"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LOG_SECONDS = 30


@contextmanager
def show_progress(title: str, total: int, count_done: Callable[[], int]) -> Iterator[None]:
    """Polls `count_done`, since tasks may finish on other machines."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            bar = stack.enter_context(_new_bar())
            task = bar.add_task(f"{title:<9}", total=total)
            stack.enter_context(_repeating(lambda: bar.update(task, completed=count_done()), _BAR_SECONDS))
        else:
            stack.enter_context(_repeating(lambda: log.info("%s: %d/%d", title, count_done(), total), _LOG_SECONDS))
        yield


def _new_bar() -> progress.Progress:
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )


@contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Act every so often, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    action()
