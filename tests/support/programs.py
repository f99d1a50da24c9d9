"""Compiles a model that converts whole, with no device, for tests that look at the program."""

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.program.shapes import SizeValues
from support.routes import mlir_ops


def program_of(model, precision="f16", target="nvidia"):
    (op,) = mlir_ops(ov_mlir_ext.transform(model, "*", precision))
    own = offline_target(target) if isinstance(target, str) else target
    return op._stored.compile(own, frozenset(constant_inputs(op)))


def resident_bytes(program):
    return sum(program.byte_size(n, SizeValues({})) for n in program.resident)
