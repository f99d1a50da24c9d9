"""Builds ops' kernels before the first inference, while it is still possible to fall back to native nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.evaluate import hosted_options
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device

Built = tuple[MLIROp, Program, Device]


class UnbuildableError(Exception):
    """`errors` are by the ops' instance ids."""

    def __init__(self, errors: dict[int, Exception]) -> None:
        self.errors = errors


def _hosted_program(op: MLIROp, device: Device) -> Program:
    return tuning_records.tuned_program(device, op._stored, hosted_options(op, op._stored, target_for(device)))


def check_builds(
    ops: Iterable[MLIROp],
    device: Device | None = None,
    program_of: Callable[[MLIROp, Device], Program] = _hosted_program,
) -> list[Built]:
    """Builds each op's kernels. `evaluate` then finds them in memory."""
    built: list[Built] = []
    errors: dict[int, Exception] = {}
    for op in ops:
        chosen = device or op._device or default_device()
        try:
            program = program_of(op, chosen)
            chosen.build((launch.kernel for launch in (*program.setup, *program.launches)), wide_index=False)
            built.append((op, program, chosen))
        except Exception as error:
            errors[op.get_instance_id()] = error
    if errors:
        raise UnbuildableError(errors)
    return built
