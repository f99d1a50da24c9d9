"""Reads a simplified MLIR function into a graph. Each tensor op is one short rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import scalar
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor, in_order
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.equal_sizes import merge_equal_sizes, message_of
from ov_mlir_ext.compiler.read.scalars import ScalarReader, dtype_of, origin_of, refuse
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Check, Interface, Port, SizeSource
from ov_mlir_ext.program.shapes import Indices, Shape, axes
from ov_mlir_ext.program.symbolic import ZERO, Expr, expr, size

PACKED = "ov_mlir_ext.packed"
UNSIGNED = "ov_mlir_ext.unsigned"

Rule = Callable[["Reader", Operation], Tensor | list[Tensor]]
RULES: dict[str, Rule] = {}


def reads(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class Reader(ScalarReader):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self.sizes: list[SizeSource] = []
        self.size_lists: dict[Tensor, Shape] = {}
        self.uninitialised: set[Tensor] = set()

    def define(
        self,
        operation: Operation,
        shape: Sequence[Expr],
        element: Callable[[Indices], Scalar],
        dtype: DType | None = None,
    ) -> Tensor:
        dtype = dtype or dtype_of(operation.results[0].type, operation)
        body = scalar.constant(0, dtype) if ZERO in shape else element(axes(shape))
        return Tensor(tuple(shape), dtype, body, origin_of(operation))

    def mixed(self, operation: Operation, static: Sequence[int], dynamic: list[mlir.Value]) -> Shape:
        """Reads one of MLIR's lists of constants with holes.

        The values that fill the holes are taken out of `dynamic`.
        """
        is_hole = ir.ShapedType.is_dynamic_size
        return tuple(self.size(dynamic.pop(0), operation) if is_hole(n) else expr(n) for n in static)

    def read_function(self, function: Operation) -> Function:
        block = mlir.body(function)
        for position, argument in enumerate(block.arguments):
            self._declare_input(function, position, argument)
        inputs = tuple(_port(function, "arg_attrs", n, tensor) for n, tensor in enumerate(self.inputs))
        *operations, terminator = mlir.operations(block)
        merge_equal_sizes(self, list(block.arguments), operations)
        for operation in operations:
            self.read_op(operation)
        if terminator.name != "func.return" or not all(_is_tensor(value) for value in terminator.operands):
            raise refuse(terminator, "the function must be one block that returns ranked tensors")
        outputs = [self.tensor(value) for value in terminator.operands]
        results = tuple(_port(function, "res_attrs", n, tensor) for n, tensor in enumerate(outputs))
        checks = tuple(Check(*item) for item in self.checks.items())
        name = str(function.attributes["sym_name"].value)
        interface = Interface(name, inputs, results, tuple(self.sizes), checks, _only_attends(outputs))
        return Function(interface, self.inputs, outputs)

    def _declare_input(self, function: Operation, position: int, argument: mlir.Value) -> None:
        if not _is_tensor(argument):
            raise refuse(function, f"argument {position} must be a ranked tensor, not {argument.type}")
        shape = []
        for axis, extent in enumerate(argument.type.shape):
            shape.append(expr(extent) if extent >= 0 else size(f"size{len(self.sizes)}"))
            if extent < 0:
                self.sizes.append(SizeSource(shape[-1].symbol, position, axis))
        self.inputs.append(Tensor(tuple(shape), dtype_of(argument.type, function)))
        self.meanings[argument] = self.inputs[-1]

    def read_op(self, operation: Operation) -> None:
        if operation.name == "cf.assert":
            self.require(self.size(operation.operands[0], operation), operation, message_of(operation))
        elif operation.name in RULES and operation.results and all(map(_is_tensor, operation.results)):
            results = RULES[operation.name](self, operation)
            self.meanings.update(
                zip(operation.results, results if isinstance(results, list) else [results], strict=True)
            )
        else:
            self.read_scalar_op(operation)


def _only_attends(outputs: list[Tensor]) -> bool:
    operands = in_order(source for output in outputs for source in output.sources)
    is_attention = (output.body is not None and output.body.op == "attention" for output in outputs)
    return all(is_attention) and all(tensor.is_view or not tensor.sources for tensor in operands)


def _is_tensor(value: mlir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _port(function: Operation, attribute: str, position: int, tensor: Tensor) -> Port:
    marks = function.attributes[attribute][position] if attribute in function.attributes else ()
    packed = PACKED in marks
    if tensor.dtype is DType.INDEX or (tensor.dtype is DType.I4 and not packed):
        raise refuse(function, f"an argument or result can't have the type {tensor.dtype.value}")
    if packed and (attribute != "arg_attrs" or tensor.elements.constant is None):
        raise refuse(function, "only an argument of static shape can be packed")
    return Port(tensor.dtype, tensor.shape, UNSIGNED in marks, packed)


def read(module: Any) -> Function:
    functions = [
        operation
        for operation in mlir.operations(module.body)
        if operation.name == "func.func"
        and len(operation.regions[0].blocks)
        and ("sym_visibility" not in operation.attributes or operation.attributes["sym_visibility"].value == "public")
    ]
    if len(functions) != 1:
        raise CompileError(f"the MLIR text must define exactly one public function, but it has {len(functions)}")
    return Reader().read_function(functions[0])
