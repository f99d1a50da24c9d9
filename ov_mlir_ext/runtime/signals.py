"""Keeps the program's signal handlers, which the LLVM inside an OpenCL driver for CPUs replaces with its own.

Each of those passes the signal on from within its handler, on one small stack. With two such drivers and a CPU that
has AMX registers to save, Ctrl-C overflows that stack and the process crashes.
"""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if os.name == "posix" else ()
_SIGACTION_BYTES = 256  # at least; only the C library looks inside


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Restores the signal handlers after the block.

    It uses the C library, since Python's `signal` works only on the main thread.
    """
    saved = {int(signal.Signals[name]): ctypes.create_string_buffer(_SIGACTION_BYTES) for name in _NAMES}
    for number, action in saved.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            ctypes.CDLL(None).sigaction(number, action, None)
