"""Leaves a partition native if its kernels fail to build, or if tuning found it faster so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

import openvino as ov

from ov_mlir_ext import _settings as settings
from ov_mlir_ext._devices import default_device
from ov_mlir_ext._errors import BuildError, CompileError, MLIRError
from ov_mlir_ext._evaluate import hosted_options
from ov_mlir_ext._op import MLIROp, mlir_ops
from ov_mlir_ext._program import Program
from ov_mlir_ext._self_check import target_for
from ov_mlir_ext._transform import rewrite
from ov_mlir_ext.patterns.graph import Partition
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning import records

T = TypeVar("T")


class UnbuildableError(Exception):
    """`errors` are by the ops' instance ids."""

    def __init__(self, errors: dict[int, MLIRError]) -> None:
        self.errors = errors


def with_native_fallback(
    attempt: Callable[[ov.Model], T],
    model: ov.Model,
    patterns: list[Pattern],
    precision: str | None,
    device: Device | None,
    is_faster_native: Callable[[MLIROp], bool],
) -> T:
    """Calls `attempt` on the rewritten model, and again without the partitions that it can't build."""
    native, is_strict = set[Partition](), settings.switch("OV_MLIR_STRICT")
    while True:
        rewritten, partitions = rewrite(model, patterns, precision, device, native)
        ops = (op for op in mlir_ops(rewritten) if op.get_instance_id() in partitions)
        if slower := [partitions[op.get_instance_id()] for op in ops if is_faster_native(op)]:
            settings.log.info("%d partitions stay native, since tuning found them faster so", len(slower))
            native.update(slower)
            continue
        try:
            return attempt(rewritten)
        except UnbuildableError as failure:
            errors = failure.errors
        names = defaultdict(list)
        for op, error in errors.items():
            if is_strict or op not in partitions:  # a stored op has no native nodes to go back to
                raise error from None
            native.add(partitions[op])
            names[str(error)].append(partitions[op].name)
        for log, own in names.items():
            settings.log.warning("%d × the partition %r stays native, since %s", len(own), own[0], log)


def _hosted_program(op: MLIROp, device: Device) -> Program:
    return records.tuned_program(device, op._stored, hosted_options(op, op._stored, target_for(device)))


def check_builds(
    ops: Iterable[MLIROp], device: Device | None = None, program_of: Callable[[MLIROp, Device], Program] | None = None
) -> None:
    """Builds each op's kernels. `evaluate` then finds them in memory."""
    errors: dict[int, MLIRError] = {}
    for op in ops:
        own = device or op._device or default_device()
        try:
            program = program_of(op, own) if program_of else _hosted_program(op, own)
            own.build((launch.kernel for launch in (*program.setup, *program.launches)), wide_index=False)
        except (BuildError, CompileError) as error:
            errors[op.get_instance_id()] = error
    if errors:
        raise UnbuildableError(errors)
