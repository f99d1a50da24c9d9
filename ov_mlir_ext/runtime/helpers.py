"""Processes that build for an NVIDIA card, whose driver builds one program at a time in each."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future
from functools import cache

import pyopencl as cl

from ov_mlir_ext.base.child import Child, ChildError
from ov_mlir_ext.runtime.build_helper import build_binary

WITHOUT_IDLE_THREADS = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy's would spin on the compiler's core
_SECONDS_OF_REST = 5  # a compilation builds in several rounds
_FIRST_SOURCE = "__kernel void first() {}"  # with it, a helper makes its context and loads the driver's compiler


class Helpers:
    """One device's helpers. Each takes the next source that waits, and ends when none has come for a while."""

    def __init__(self, device: cl.Device) -> None:
        self._address = device.platform.name, device.platform.get_devices().index(device)
        self._changed, self.count = threading.Condition(), 0
        self._waiting = deque[tuple[tuple[str, str], Future[bytes]]]()
        self._binaries: dict[tuple[str, str], Future[bytes]] = {}  # until they are fetched

    def grow_to(self, count: int) -> None:
        with self._changed:
            while self.count < count:
                threading.Thread(target=self._serve, name="ov_mlir_ext helper", daemon=True).start()
                self.count += 1

    def start(self, source: str, options: str, most: int = 0) -> Future[bytes] | None:
        """Asks for a binary, unless there is no helper. There may be up to `most`, if so many sources wait."""
        with self._changed:
            self.grow_to(min(most, sum(not binary.done() for binary in self._binaries.values()) + 1))
            if self.count and (key := (source, options)) not in self._binaries:
                self._waiting.append((key, self._binaries.setdefault(key, Future())))
                self._changed.notify()
            return self._binaries.get((source, options))

    def binary(self, source: str, options: str, most: int) -> bytes:
        """The binary, which is empty without helpers, and on any failure. The caller then builds by itself."""
        started = self.start(source, options, most)
        binary = started.result() if started else b""
        with self._changed:
            self._binaries.pop((source, options), None)
        return binary

    def _serve(self) -> None:
        child = Child(WITHOUT_IDLE_THREADS)
        self._build(child, _FIRST_SOURCE, "")
        while job := self._next_job():
            job[1].set_result(self._build(child, *job[0]))
        child.stop()

    def _next_job(self) -> tuple[tuple[str, str], Future[bytes]] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting, _SECONDS_OF_REST):
                return self._waiting.popleft()
            self.count -= 1
            if not self.count:
                self._binaries.clear()
            return None

    def _build(self, child: Child, source: str, options: str) -> bytes:
        try:
            return child.call(build_binary, *self._address, source, options)
        except (ChildError, RuntimeError):  # the second, if no thread can start while Python shuts down
            return b""


@cache
def helpers_of(device: cl.Device) -> Helpers:
    return Helpers(device)
