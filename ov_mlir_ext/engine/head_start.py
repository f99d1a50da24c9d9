"""Gives helper processes a model's first kernels, and the probes of their features, while the others are scheduled."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from ov_mlir_ext.base.child import Child
from ov_mlir_ext.base.collector import collector_paused
from ov_mlir_ext.base.worker import Workers
from ov_mlir_ext.compiler.pipeline import observed_by
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.checks import checks_of
from ov_mlir_ext.engine.launching.arenas import Placement, kernels_of
from ov_mlir_ext.engine.spec import BoundFunction, ModelSpec
from ov_mlir_ext.program import features
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.helpers import WITHOUT_IDLE_THREADS

_LINES_A_KERNEL, _MOST_EXPECTED = 25, 48  # a guess from the text. Eight helpers keep up with the compiler.


@contextmanager
def head_start(specs: Collection[ModelSpec], device: Device, target: Target) -> Iterator[None]:
    """Covers the compiling and building of these models. Whatever is late or fails here is simply done again there."""
    own = _HeadStart({spec.step.stored.text: spec.step for spec in specs}, device, target)
    try:
        with observed_by(own):
            yield
    finally:
        own.stop()


class _HeadStart:
    def __init__(self, functions: dict[str, BoundFunction], device: Device, target: Target) -> None:
        self._functions, self._device, self._target, self._text = functions, device, target, ""
        self._kernels, self._features = set[Kernel](), set[str]()
        self._child, self._checks = Child(WITHOUT_IDLE_THREADS), list[Future[None]]()
        self._worker: Workers | None = None

    def begins(self, text: str) -> bool:
        expected = min(text.count("\n") // _LINES_A_KERNEL, _MOST_EXPECTED)
        if text not in self._functions or not self._device.expect_builds(expected):
            return False
        self._text = text
        self._check_soon({features.BASICS})
        return True

    def has_grown(self, program: Program) -> None:
        kernels = kernels_of([Placement(self._functions[self._text], program, self._device)])
        self._device.start_building(kernel for kernel in kernels if kernel not in self._kernels)
        self._kernels.update(kernels)
        self._check_soon(set[str]().union(*(kernel.features for kernel in kernels)))

    def stop(self) -> None:
        for check in self._checks:
            check.cancel()
        self._child.stop()

    def _check_soon(self, used: set[str]) -> None:
        if names := self_check.unchecked(self._device, self._target, used - self._features):
            self._features.update(names)
            self._worker = self._worker or Workers(1, "ov_mlir_ext self-check")
            self._checks.append(self._worker.submit(partial(self._check, names)))

    def _check(self, names: list[str]) -> None:
        """A child compiles the probes into the disk cache, since here that would hold the GIL against the model."""
        self._child.call(_compile_probes, self._target, names)
        self_check.require(self._device, self._target, names)


def _compile_probes(target: Target, names: list[str]) -> None:
    with collector_paused():
        for make in (make for name in names for make in checks_of(target)[name].probes):
            _ = make().program
