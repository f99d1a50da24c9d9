"""Tells the user what a long compilation is doing: on a terminal in one line that changes, and else only if asked."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from ov_mlir_ext.base import settings

_PIPED_VARIABLE = "_OV_MLIR_PIPED_PROGRESS"
QUIET_SECONDS, _REDRAW_SECONDS, _PIPED_SECONDS = 2.0, 0.25, 10.0
_doing = ContextVar[list[str] | None]("doing", default=None)


def now(stage: str) -> None:
    """Names the present stage of this thread's compilation, if there is one."""
    if (doing := _doing.get()) is not None:
        doing[0] = stage


@contextmanager
def also_when_piped() -> Iterator[None]:
    """For our commands, and the processes that they start. A user's program keeps its logs to itself."""
    os.environ[_PIPED_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_PIPED_VARIABLE, None)


@contextmanager
def shown() -> Iterator[None]:
    """Shows the progress of the compilation within, once that has taken `QUIET_SECONDS`."""
    is_terminal = False
    with suppress(AttributeError, ValueError):  # a program may have closed it, or put None or a logger in its place
        is_terminal = sys.stderr.isatty()
    if _doing.get() is not None or not (is_terminal or settings.switch(_PIPED_VARIABLE)):
        yield
        return
    token, ended = _doing.set(doing := ["converting the model"]), threading.Event()
    (printer := threading.Thread(target=_show, args=(doing, ended, is_terminal), daemon=True)).start()
    try:
        yield
    finally:
        _doing.reset(token)
        ended.set()
        printer.join()


def _show(doing: list[str], ended: threading.Event, is_terminal: bool) -> None:
    start, wait, width = time.monotonic(), QUIET_SECONDS, 0
    with suppress(OSError, ValueError):  # the stream may be closed meanwhile
        while not ended.wait(wait):
            line = f"ov-mlir-ext: {doing[0]} ({time.monotonic() - start:.0f} s)"
            if is_terminal:
                line = line[: shutil.get_terminal_size().columns - 1].ljust(width)
                width = len(line)
            print(line, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
            wait = _REDRAW_SECONDS if is_terminal else _PIPED_SECONDS
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
