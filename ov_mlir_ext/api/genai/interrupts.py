"""Holds signals back while genai runs, as they are with its own plugins, where no Python runs meanwhile.

An exception from a handler would otherwise end a step half-way. genai would turn it into a RuntimeError, and its prefix
cache would keep blocks that were never written.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


@contextmanager
def signals_deferred() -> Iterator[None]:
    is_main, arrived = threading.current_thread() is threading.main_thread(), dict[int, None]()
    handlers = {number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda own, _: arrived.setdefault(own))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            signal.raise_signal(number)
