"""Builds several programs in parallel. NVIDIA's driver builds one at a time in a process, so there the threads wait
for helper processes.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import pyopencl as cl

from ov_mlir_ext.base import progress
from ov_mlir_ext.base.worker import Workers
from ov_mlir_ext.runtime.helpers import helpers_of

T = TypeVar("T")
R = TypeVar("R")
_FEWEST_BUILDS_A_HELPER = 3  # starting one takes about as long as a build
_MOST_HELPERS = 12
_USUAL_HELPERS, _BUILDS_A_HELPER = 5, 6  # their contexts are made in turns, so more pay only for many builds
_BYTES_A_HELPER = 4 * 2**30  # of the card's memory, which leaves most of it: a context takes up to 0.5 GB
_thread = threading.local()
_most_threads = ContextVar[int | None]("most_threads", default=None)


@contextmanager
def threads_limited_to(count: int | None) -> Iterator[None]:
    """Limits the threads of the builds that this thread starts within the block."""
    token = _most_threads.set(count)
    try:
        yield
    finally:
        _most_threads.reset(token)


def thread_count() -> int:
    return _most_threads.get() or os.cpu_count() or 1


def helpers_for(device: cl.Device, builds: int) -> int:
    """How many helpers so many builds are worth. Fewer than two are none."""
    wanted = max(min(builds // _FEWEST_BUILDS_A_HELPER, _USUAL_HELPERS), builds // _BUILDS_A_HELPER)
    count = min(wanted, thread_count(), _MOST_HELPERS, device.global_mem_size // _BYTES_A_HELPER)
    return count if count > 1 and builds_in_turn(device) else 0


def builds_in_turn(device: cl.Device) -> bool:
    return "cl_nv_device_attribute_query" in device.extensions


def built_by_helper(device: cl.Device, source: str, options: str) -> bytes:
    """The binary, which is empty if there is no helper, or on any failure."""
    return helpers_of(device).binary(source, options, getattr(_thread, "helpers", 0)) if builds_in_turn(device) else b""


def in_parallel(device: cl.Device, build: Callable[[T], R], items: Sequence[T]) -> list[R]:
    helpers = helpers_for(device, len(items))

    def build_with_helpers(item: T) -> R:
        _thread.helpers = helpers
        return build(item)

    workers, started = Workers(min(thread_count(), len(items)), "ov_mlir_ext builds"), list[futures.Future[R]]()
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # some drivers log every success
        try:
            started += (workers.submit(partial(build_with_helpers, item)) for item in items)
            for number, done in enumerate(started, 1):
                progress.now(f"building kernels, {number} of {len(started)}")
                done.result()
            return [done.result() for done in started]
        finally:
            futures.wait([done for done in started if not done.cancel()])
