"""Reads scalar MLIR ops, inside regions and between tensor ops. Arithmetic on sizes becomes `Expr`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import scalar
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.expand import SUPPORTED, WIDENINGS, expand
from ov_mlir_ext.program import symbolic
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, Expr, equal, expr, less, maximum, minimum, proves_less

Meaning = Expr | Scalar | Tensor


_ON_SIZES: dict[str, Callable[..., Expr]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.divsi": symbolic.truncating_divide,
    "arith.remsi": lambda a, b: a - symbolic.truncating_divide(a, b) * b,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.minsi": minimum,
    "arith.maxsi": maximum,
    "arith.select": symbolic.select,
}
_ON_CONDITIONS: dict[str, Callable[..., Expr]] = {
    "arith.andi": operator.mul,
    "arith.ori": maximum,
    "arith.xori": lambda a, b: 1 - equal(a, b),
    "arith.select": symbolic.select,
}
_FP8_DECODERS = {"f8E4M3FN": "from_e4m3", "f8E5M2": "from_e5m2"}
_SIGNED_COMPARISONS: list[Callable[[Expr, Expr], Expr]] = [
    equal,
    lambda a, b: 1 - equal(a, b),
    less,
    lambda a, b: less(a, b + 1),
    lambda a, b: less(b, a),
    lambda a, b: less(b, a + 1),
]


def origin_of(operation: Operation) -> str:
    location = operation.location
    while isinstance(location, ir.FusedLoc | ir.CallSiteLoc):
        location = location.locations[0] if isinstance(location, ir.FusedLoc) else location.callee
    if isinstance(location, ir.NameLoc):
        return str(location.name_str)
    if isinstance(location, ir.FileLineColLoc):
        return f"line {location.start_line}, column {location.start_col}"
    return "an unknown location"


def refuse(operation: Operation, reason: str) -> CompileError:
    shown = operation.get_asm(large_elements_limit=8, use_local_scope=True)
    return CompileError(f"at {origin_of(operation)}: {operation.name}: {reason}\n  {shown[:600]}")


def dtype_of(type_: Any, operation: Operation) -> DType:
    element = type_.element_type if isinstance(type_, ir.RankedTensorType) else type_
    try:
        return DType(str(element))
    except ValueError:
        raise refuse(operation, f"the type {element} isn't supported") from None


def affine_value(expression: Any, dims: Sequence[Expr], symbols: Sequence[Expr] = ()) -> Expr:
    if isinstance(expression, ir.AffineDimExpr):
        return dims[int(expression.position)]
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[int(expression.position)]
    if isinstance(expression, ir.AffineConstantExpr):
        return expr(expression.value)
    a, b = (affine_value(side, dims, symbols) for side in (expression.lhs, expression.rhs))
    functions: dict[type, Callable[[Expr, Expr], Expr]] = {
        ir.AffineAddExpr: operator.add,
        ir.AffineMulExpr: operator.mul,
        ir.AffineModExpr: operator.mod,
        ir.AffineFloorDivExpr: operator.floordiv,
        ir.AffineCeilDivExpr: symbolic.ceil_divide,
    }
    return functions[type(expression)](a, b)


class ScalarReader:
    """Maps each MLIR value to a size, a scalar formula or a tensor, and collects the checks on the run-time sizes."""

    def __init__(self) -> None:
        self.meanings: dict[mlir.Value, Meaning] = {}
        self.checks: dict[Expr, str] = {}
        self.simpler_sizes: dict[Expr, Expr] = {}  # for computed sizes that are asserted equal to plain ones
        self.loops: Indices = ()
        self._serial = itertools.count()

    def fresh_variable(self, extent: Expr) -> Expr:
        return symbolic.variable(f"bound{next(self._serial)}", extent)

    def require(self, condition: Expr, operation: Operation, message: str) -> None:
        if condition.constant == 0:
            raise refuse(operation, message)
        if condition is not ONE:
            self.checks.setdefault(condition, message)

    def meaning(self, value: mlir.Value) -> Meaning:
        found = self.meanings[value]
        return self.simpler_sizes.get(found, found) if isinstance(found, Expr) else found

    def tensor(self, value: mlir.Value) -> Tensor:
        found = self.meanings[value]
        assert isinstance(found, Tensor)
        return found

    def size(self, value: mlir.Value, operation: Operation) -> Expr:
        found = self.meaning(value)
        if not isinstance(found, Expr):
            raise refuse(operation, "a size depends on the data in a tensor")
        return found

    def scalar(self, value: mlir.Value) -> Scalar:
        found = self.meaning(value)
        if isinstance(found, Expr):
            return scalar.resize(scalar.index_value(found), DType(str(value.type)))
        assert isinstance(found, Scalar)
        return found

    def clamped(self, index: Expr, extent: Expr, operation: Operation) -> Expr:
        """Clamps an index that may be out of range, so that no load leaves its buffer whatever the text says."""
        if index.bounds[0] >= 0 and proves_less(index, extent):
            return index
        self.require_elements(extent, operation)
        return minimum(maximum(index, 0), maximum(extent - 1, 0))

    def require_elements(self, extent: Expr, operation: Operation) -> None:
        nothing_to_compute = equal(symbolic.product(loop.extent for loop in self.loops), 0)
        self.require(maximum(less(0, extent), nothing_to_compute), operation, "an empty tensor is indexed")

    def read_region(self, block: Any, arguments: Sequence[Meaning], loops: Indices) -> list[Scalar]:
        """The formulas that a region's block yields."""
        self.meanings.update(zip(block.arguments, arguments, strict=True))
        *operations, terminator = mlir.operations(block)
        self.loops = loops
        for operation in operations:
            self.read_scalar_op(operation)
        self.loops = ()
        return [self.scalar(value) for value in terminator.operands]

    def read_scalar_op(self, operation: Operation) -> None:
        if len(operation.results) != 1 or isinstance(operation.results[0].type, ir.ShapedType):
            raise refuse(operation, "this op isn't supported")
        self.meanings[operation.results[0]] = self._meaning_of(operation)

    def _meaning_of(self, operation: Operation) -> Meaning:
        name, operands = operation.name, list(operation.operands)
        if any(str(value.type) in _FP8_DECODERS for value in (*operands, operation.results[0])):
            return self._fp8(operation)
        dtype = dtype_of(operation.results[0].type, operation)
        match name:
            case "arith.constant":
                number = operation.attributes["value"].value
                return expr(number) if dtype in (DType.INDEX, DType.BOOL) else scalar.constant(number, dtype)
            case "linalg.index":
                return self.loops[int(operation.attributes["dim"].value)]
            case "tensor.dim":
                shape, axis = self.tensor(operands[0]).shape, self.size(operands[1], operation).constant
                if axis is None or not 0 <= axis < len(shape):
                    raise refuse(operation, "the axis must be a constant within the rank")
                return shape[axis]
            case "tensor.extract":
                return self._extract(operation)
            case "affine.apply":
                affine_map, sizes = operation.attributes["map"].value, [self.size(v, operation) for v in operands]
                return affine_value(affine_map.results[0], sizes[: affine_map.n_dims], sizes[affine_map.n_dims :])
        if name not in SUPPORTED:
            raise refuse(operation, "this op isn't supported")
        predicate = int(operation.attributes["predicate"].value) if name.startswith("arith.cmp") else None
        sizes = [found for found in map(self.meaning, operands) if isinstance(found, Expr)]
        if len(sizes) == len(operands):
            if predicate is not None and predicate < len(_SIGNED_COMPARISONS):
                return _SIGNED_COMPARISONS[predicate](*sizes)
            if function := {DType.INDEX: _ON_SIZES, DType.BOOL: _ON_CONDITIONS}.get(dtype, {}).get(name):
                return function(*sizes)
        if name == "arith.truncf" and "contract" in str(operation.attributes.get("fastmath", "")):
            name = "retype"
        if name == "arith.bitcast" and dtype.bits != 32:
            raise refuse(operation, "only 32-bit values can be reinterpreted")
        if dtype is DType.I4 or (name not in WIDENINGS and any(str(value.type) == "i4" for value in operands)):
            raise refuse(operation, "4-bit values can only be moved and widened")
        return expand(name, dtype, [self.scalar(value) for value in operands], predicate)

    def _fp8(self, operation: Operation) -> Scalar:
        """Reads an op on 8-bit floats. Such a float is decoded where it arises, so it stands for an f32."""
        result = operation.results[0].type
        if operation.name == "arith.constant":
            return scalar.constant(operation.attributes["value"].value, DType.F32)
        if operation.name == "arith.bitcast" and str(operation.operands[0].type) == "i8":
            return scalar.node(_FP8_DECODERS[str(result)], DType.F32, [self.scalar(operation.operands[0])])
        if operation.name == "arith.extf":
            value, dtype = self.scalar(operation.operands[0]), dtype_of(result, operation)
            return value if dtype is DType.F32 else scalar.node("retype", dtype, [value])
        raise refuse(operation, "8-bit floats can only be made from bytes, and widened")

    def _extract(self, operation: Operation) -> Scalar:
        source, *positions = operation.operands
        tensor = self.tensor(source)
        indices, looked_up = [], []
        for position, extent in zip(map(self.meaning, positions), tensor.shape, strict=True):
            if isinstance(position, Expr):
                indices.append(self.clamped(position, extent, operation))
                continue
            assert isinstance(position, Scalar)
            self.require_elements(extent, operation)
            indices.append(self.fresh_variable(extent))
            looked_up.append((indices[-1], position))
        element = tensor.load(indices)
        for index, position in looked_up:
            if element.depends_on(index):
                element = scalar.node("let", element.dtype, [position, element], [index])
        return element
