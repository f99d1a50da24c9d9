"""Pauses Python's cycle collector while a model compiles.

The compiler makes millions of objects that stay alive, and scanning them again and again takes an eighth of its time.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_held() -> Iterator[None]:
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collects once at the end, or what has survived would be scanned again during one of the first calls."""
    was_running = gc.isenabled()
    with collector_held():
        try:
            yield
        finally:
            if was_running:
                gc.collect(1)
