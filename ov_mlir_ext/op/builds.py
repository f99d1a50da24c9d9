"""Builds ops' kernels before the first inference, while it is still possible to fall back to native nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from ov_mlir_ext.engine.loaded import CompiledSpec
from ov_mlir_ext.engine.self_check import built_for
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.mlir_op import MLIROp

T = TypeVar("T")


class UnbuildableError(Exception):
    """Some ops failed to build. `errors` are by their instance ids."""

    def __init__(self, errors: dict[int, Exception]) -> None:
        self.errors = errors


def build_each(ops: Iterable[MLIROp], build: Callable[[MLIROp], T]) -> list[T]:
    """Tries every op before it raises, so that one more attempt can leave out all that failed."""
    built, errors = [], {}
    for op in ops:
        try:
            built.append(build(op))
        except Exception as error:
            errors[op.get_instance_id()] = error
    if errors:
        raise UnbuildableError(errors)
    return built


def build_for_evaluate(op: MLIROp) -> CompiledSpec:
    """Builds the kernels that `evaluate` will need under the CPU plugin, and then finds in memory."""
    return built_for(op.hosted_spec(), op.device or default_device())
