"""Shares a time budget out among a model's kernels, and tries their variants, the likeliest first."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ov_mlir_ext.base import settings
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.pipeline import compile_with_variants
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.program.program import Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning.trial import Trial

_MOST_BUILT_AT_ONCE = 8


@dataclass(frozen=True)
class Workload:
    """A function with the options of its route, and the input shapes to tune it at."""

    function: StoredFunction
    options: Options
    shapes: tuple[Dims, ...]

    def tunable(self, program: Program) -> list[Launch]:
        values = program.bind(self.shapes)
        return [launch for launch in program.launches if len(launch.kernel.variants) > 1 and values(launch.groups)]


@dataclass(frozen=True)
class TunedKernel:
    kind: str
    node: str
    calls: int
    default: str
    default_ms: float
    best: str
    best_ms: float
    candidates: int
    tried: int
    rejected: int
    has_changed: bool


@dataclass
class _Subject:
    program: Program
    launch: Launch
    variant: Callable[[int], Launch]
    values: SizeValues
    node: str
    calls: int = 0
    milliseconds: float = 0.0
    ratios: dict[int, float] = field(default_factory=dict)

    @property
    def untried(self) -> list[int]:
        return [n for n in range(1, len(self.launch.kernel.variants)) if n not in self.ratios]

    @property
    def weight(self) -> float:
        return self.calls * self.milliseconds * bool(self.untried)


def _subjects(calls: Iterable[Workload]) -> list[_Subject]:
    found: dict[str, _Subject] = {}
    compiled = {}
    for call in calls:
        key = (call.function.text, call.options)
        if key not in compiled:
            compiled[key] = compile_with_variants(*key)
        program, variants = compiled[key]
        values = program.bind(call.shapes)
        for launch in call.tunable(program):
            node = "".join(call.function.nodes_of(launch)[-1:])
            found.setdefault(launch.kernel.digest, _Subject(program, launch, variants[launch], values, node)).calls += 1
    return list(found.values())


def all_are_tuned(device: Device, calls: Iterable[Workload]) -> bool:
    """Whether every variant of every kernel has been tried. It is quick, since it reads only the caches."""
    kernels = {launch.kernel for call in calls for launch in call.tunable(call.function.compile_with(call.options))}
    return all(len(tuning_records.ratios_of(device, kernel)) >= len(kernel.variants) - 1 for kernel in kernels)


def tune_kernels(
    device: Device, calls: Sequence[Workload], deadline: float, advance: Callable[[], None], afresh: bool = False
) -> list[TunedKernel]:
    """Times the kernels' variants until the deadline.

    Goes on from what earlier runs stored. The kernels that take the most time get the most of it.
    """
    device, subjects = device.with_profiling(), _subjects(calls)
    device.try_to_build((subject.launch.kernel for subject in subjects), wide_index=False)
    for subject in subjects:
        subject.ratios = {} if afresh else dict(tuning_records.ratios_of(device, subject.launch.kernel))
        subject.milliseconds = Trial(device, subject.program, subject.launch, subject.values).milliseconds(
            subject.launch
        )
        advance()
    subjects.sort(key=lambda subject: -subject.calls * subject.milliseconds)
    before = [tuning_records.winner(tuning_records.ratios_of(device, subject.launch.kernel)) for subject in subjects]
    while time.monotonic() < deadline and (waiting := [subject for subject in subjects if subject.untried]):
        for n, subject in enumerate(waiting):
            share = subject.weight / (sum(later.weight for later in waiting[n:]) or 1)
            if (left := deadline - time.monotonic()) > 0:
                _try_variants(device, subject, time.monotonic() + left * share, advance)
    return [_outcome(*pair) for pair in zip(subjects, before, strict=True)]


def _try_variants(device: Device, subject: _Subject, deadline: float, advance: Callable[[], None]) -> None:
    """Times a kernel's untried variants until the deadline, but one batch at least."""
    trial, kernel = Trial(device, subject.program, subject.launch, subject.values), subject.launch.kernel
    while batch := {n: subject.variant(n) for n in subject.untried[: min(os.cpu_count() or 1, _MOST_BUILT_AT_ONCE)]}:
        trial.prebuild(batch.values())
        for n, launch in batch.items():
            subject.ratios[n], rejection = trial.ratio(launch)
            if rejection:
                settings.log.warning(
                    "%s at %r is rejected as %s: %s", kernel.kind, subject.node, kernel.variants[n], rejection
                )
        tuning_records.keep_ratios(device, kernel, subject.ratios)
        advance()
        if time.monotonic() >= deadline:
            return


def _outcome(subject: _Subject, before: int) -> TunedKernel:
    names, best = subject.launch.kernel.variants, tuning_records.winner(subject.ratios)
    return TunedKernel(
        subject.launch.kernel.kind,
        subject.node,
        subject.calls,
        default=names[0],
        default_ms=subject.milliseconds,
        best=names[best],
        best_ms=subject.milliseconds * subject.ratios.get(best, 1),
        candidates=len(names),
        tried=len(subject.ratios) + 1,
        rejected=sum(ratio == float("inf") for ratio in subject.ratios.values()),
        has_changed=best != before,
    )
