"""Builds several programs in parallel. NVIDIA's driver builds one at a time in a process, so there each thread has a
helper process.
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
from ov_mlir_ext.base.child import Child, ChildError
from ov_mlir_ext.base.worker import Workers
from ov_mlir_ext.runtime.build_helper import build_binary

T = TypeVar("T")
R = TypeVar("R")
_FEWEST_BUILDS_A_HELPER = 3  # starting one takes about as long as a build
_MOST_HELPERS = 12
_USUAL_HELPERS, _BUILDS_A_HELPER = 5, 6  # their contexts are made in turns, so more pay only for many builds
_BYTES_A_HELPER = 4 * 2**30  # of the card's memory, which leaves most of it: a context takes up to 0.5 GB
_SECONDS_OF_REST = 5
_thread = threading.local()
_most_threads = ContextVar[int | None]("most_threads", default=None)


class _Helper(Child):
    def __init__(self, device: cl.Device) -> None:
        super().__init__()
        self.device = device

    def build(self, source: str, options: str) -> bytes:
        platform = self.device.platform
        try:
            return self.call(build_binary, platform.name, platform.get_devices().index(self.device), source, options)
        except ChildError:  # the caller can build by itself
            return b""


def built_by_helper(source: str, options: str) -> bytes:
    """The binary, which is empty if this thread has no helper, or on any failure."""
    helper: _Helper | None = getattr(_thread, "helper", None)
    return helper.build(source, options) if helper else b""


class _Resting:
    """Idle helpers. A compilation builds in several rounds, so they live a few seconds longer in case another comes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timers: dict[_Helper, threading.Timer] = {}

    def count(self, device: cl.Device) -> int:
        with self._lock:
            return sum(helper.device == device for helper in self._timers)

    def take(self, device: cl.Device) -> _Helper:
        with self._lock:
            helper = next((helper for helper in self._timers if helper.device == device), None)
            if helper:
                self._timers.pop(helper).cancel()
        return helper or _Helper(device)

    def add(self, helper: _Helper) -> None:
        with self._lock:
            timer = self._timers[helper] = threading.Timer(_SECONDS_OF_REST, self._stop, [helper])
            timer.daemon = True  # a helper ends by itself once its pipe closes
            timer.start()

    def _stop(self, helper: _Helper) -> None:
        with self._lock:
            was_resting = self._timers.pop(helper, None)
        if was_resting:
            helper.stop()


_resting = _Resting()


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


def helpers_for(builds: int, resting: int, memory: int) -> int:
    """How many helpers so many builds are worth, on a card with so many bytes. Fewer than two are none."""
    wanted = max(min(builds // _FEWEST_BUILDS_A_HELPER, _USUAL_HELPERS), builds // _BUILDS_A_HELPER, resting)
    count = min(wanted, builds, thread_count(), _MOST_HELPERS, memory // _BYTES_A_HELPER)
    return count if count > 1 else 0


def in_parallel(device: cl.Device, build: Callable[[T], R], items: Sequence[T]) -> list[R]:
    threads, helpers = min(thread_count(), len(items)), list[_Helper]()
    most = helpers_for(len(items), _resting.count(device), device.global_mem_size)
    has_helpers = most > 0 and "cl_nv_device_attribute_query" in device.extensions

    def build_with_helper(item: T) -> R:
        if has_helpers and not hasattr(_thread, "helper"):
            _thread.helper = _resting.take(device)
            helpers.append(_thread.helper)
        return build(item)

    workers, started = Workers(most if has_helpers else threads, "ov_mlir_ext builds"), list[futures.Future[R]]()
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # some drivers log every success
        try:
            started += (workers.submit(partial(build_with_helper, item)) for item in items)
            for number, done in enumerate(started, 1):
                progress.now(f"building kernels, {number} of {len(started)}")
                done.result()
            return [done.result() for done in started]
        finally:
            futures.wait([done for done in started if not done.cancel()])
            for helper in helpers:
                _resting.add(helper) if helper.is_running else helper.stop()
