"""Looks through the tensors that only move data: views, and padding with a constant."""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.scalar import Scalar, choose, constant
from ov_mlir_ext.compiler.ir.scalar_ops import BYTE_TYPES
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import flatten
from ov_mlir_ext.program.symbolic import ONE, Expr

_LONGEST_CHAIN = 16


def guarded_load(value: Scalar) -> tuple[Expr, Scalar] | None:
    """A condition and a load, if the value is that load where the condition holds and 0 elsewhere."""
    value = value.unwidened
    if value.op == "choose" and value.operands[1].unwidened.number == 0 and (inner := guarded_load(value.operands[0])):
        return value.indices[0] * inner[0], inner[1]
    return (ONE, value) if value.op == "load" else None


def moved_load(value: Scalar) -> Scalar | None:
    """The load, if the value is one, perhaps widened or padded with a constant."""
    value = value.unwidened
    if value.op == "choose" and value.operands[1].op == "constant":
        return moved_load(value.operands[0])
    return value if value.op == "load" else None


def as_bytes(value: Scalar) -> tuple[Scalar, str] | None:
    """If the float is a converted byte, perhaps padded with zeros: that byte, and the op that converts it."""
    while value.op in ("arith.extf", "retype"):
        value = value.operands[0]
    if value.op == "choose" and value.operands[1].unwidened.number == 0 and (inner := as_bytes(value.operands[0])):
        return choose(value.indices[0], inner[0], constant(0, DType.I8)), inner[1]
    is_converted = value.op in BYTE_TYPES and value.operands[0].dtype is DType.I8
    return (value.operands[0], value.op) if is_converted else None


def root_load(load: Scalar) -> Scalar:
    """The element of an input or a computed tensor that this load reads in the end, unless it reads padding."""
    for _ in range(_LONGEST_CHAIN):
        tensor = load.detail
        if tensor.body is None or tensor.is_kept or moved_load(tensor.body) is None:
            break
        if (earlier := moved_load(tensor.element(load.indices))) is None:
            break
        load = earlier
    return load


def offset_of(load: Scalar) -> Expr:
    return flatten(load.indices, load.detail.shape)
