"""Builds several programs in parallel. NVIDIA's driver builds one at a time in a process, so there each thread has a
helper process.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyopencl as cl

from ov_mlir_ext.base.child import Child, ChildError
from ov_mlir_ext.runtime.build_helper import build_binary

T = TypeVar("T")
R = TypeVar("R")
_FEWEST_WORTH_HELPERS = 3  # starting one takes about as long as a build
_MOST_HELPERS = 12
_USUAL_HELPERS, _BUILDS_A_HELPER = 5, 6  # their contexts are made in turns, so more pay only for many builds
_BYTES_A_HELPER = 4 * 2**30  # of the card's memory, which leaves most of it: a context takes up to 0.5 GB
_SECONDS_OF_REST = 5
_thread = threading.local()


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


def in_parallel(device: cl.Device, build: Callable[[T], R], items: Sequence[T]) -> list[R]:
    threads, helpers = os.cpu_count() or 1, list[_Helper]()
    wanted = max(_USUAL_HELPERS, len(items) // _BUILDS_A_HELPER)
    most = min(threads, len(items), wanted, _MOST_HELPERS, device.global_mem_size // _BYTES_A_HELPER)
    is_worth_it = most >= _FEWEST_WORTH_HELPERS or 1 < most <= _resting.count(device)
    has_helpers = is_worth_it and "cl_nv_device_attribute_query" in device.extensions

    def give_helper() -> None:
        if has_helpers:
            _thread.helper = _resting.take(device)
            helpers.append(_thread.helper)

    try:
        with (
            warnings.catch_warnings(),
            ThreadPoolExecutor(most if has_helpers else threads, initializer=give_helper) as pool,
        ):
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
            return list(pool.map(build, items))
    finally:
        for helper in helpers:
            _resting.add(helper) if helper.is_running else helper.stop()
