"""Compiles a model that converts whole, with no device, for tests that look at the program."""

from dataclasses import replace

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.checks import checks_of
from ov_mlir_ext.op.spec import constant_inputs
from ov_mlir_ext.program.shapes import SizeValues
from support.routes import mlir_ops


def program_of_op(op, target, **changes):
    own = offline_target(target) if isinstance(target, str) else target
    return op.function.compile_with(replace(op.function.options(own, frozenset(constant_inputs(op))), **changes))


def program_of(model, precision="f16", target="nvidia", inside_plugin=False):
    (op,) = mlir_ops(ov_mlir_ext.transform(model, "*", precision))
    return program_of_op(op, target, inside_plugin=inside_plugin)


def probes_for(target):
    return [make() for check in checks_of(target).values() for make in check.probes]


def weight_bytes(program):
    return sum(program.byte_size(n, SizeValues({})) for n in program.weights)
