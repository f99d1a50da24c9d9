"""Compiles a model that converts whole, with no device, for tests that look at the program."""

from dataclasses import replace

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.program.shapes import SizeValues
from support.routes import mlir_ops


def program_of(model, precision="f16", target="nvidia", is_resident=False):
    (op,) = mlir_ops(ov_mlir_ext.transform(model, "*", precision))
    own = offline_target(target) if isinstance(target, str) else target
    return op._stored.compile_with(
        replace(op._stored.options(own, frozenset(constant_inputs(op))), is_resident=is_resident)
    )


def resident_bytes(program):
    return sum(program.byte_size(n, SizeValues({})) for n in program.resident)
