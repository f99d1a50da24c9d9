"""Constant folding, and symbolic folding of shape arithmetic. Neither then costs a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
from openvino import Node

from ov_mlir_ext.converters.elements import BOOL, Element, element_of, numbers_in
from ov_mlir_ext.converters.registry import attribute
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr, equal, expr, less, maximum, minimum, select, truncating_divide

MOST_KNOWN_ELEMENTS = 64


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.floordiv,
    "FloorMod": operator.mod,
    "Mod": lambda a, b: a - truncating_divide(a, b) * b,
    "Negative": operator.neg,
    "Abs": lambda a: maximum(a, -a),
    "Maximum": maximum,
    "Minimum": minimum,
    "Equal": equal,
    "NotEqual": lambda a, b: 1 - equal(a, b),
    "Less": less,
    "LessEqual": lambda a, b: less(a, b + 1),
    "Greater": lambda a, b: less(b, a),
    "GreaterEqual": lambda a, b: less(b, a + 1),
    "LogicalAnd": operator.mul,
    "LogicalOr": maximum,
    "LogicalNot": lambda a: 1 - a,
    "Select": select,
}
_REDUCTIONS: dict[str, Callable[..., object]] = {"ReduceProd": np.prod, "ReduceSum": np.sum}
_REDUCTIONS |= {"ReduceMin": np.frompyfunc(minimum, 2, 1).reduce, "ReduceMax": np.frompyfunc(maximum, 2, 1).reduce}
# Concat moves all its inputs, and the others their first.
_MOVEMENTS = {"Concat", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Slice", "StridedSlice", "Broadcast", "Transpose"}
_MOVEMENTS |= {"Split", "VariadicSplit", "Tile"}


def fold(node: Node, inputs: Sequence[Value]) -> list[np.ndarray] | None:
    """The node's outputs, if they are small and the host can know them."""
    known = [value.known for value in inputs if value.known is not None]
    shapes = [output.get_partial_shape() for output in node.outputs()]
    if len(known) != len(inputs) or not all(
        s.is_static and np.prod(list(s.to_shape())) <= MOST_KNOWN_ELEMENTS for s in shapes
    ):
        return None
    elements = [element_of(output.get_element_type()) for output in node.outputs()]
    is_numeric = all(array.dtype != object for array in known)
    if is_numeric and elements[0].is_float and np.prod(list(shapes[0].to_shape())) > 1:
        return None  # small weights stay as narrow as they are stored
    if any(e.is_only_for_weights or e.dtype is DType.BF16 for e in (*elements, *(value.element for value in inputs))):
        return (
            known
            if node.get_type_name() == "Convert" and elements[0].dtype is DType.F32 and inputs[0].element.is_float
            else None
        )
    if is_numeric:
        return _evaluate(node, known, elements)
    return _fold_sizes(node, inputs, known, elements)


def element_of_range(node: Node, inputs: Sequence[Value], limits: Sequence[Value]) -> list[np.ndarray] | None:
    """Folds a Gather of one element from a Range with these `limits`, as in `cache_position[-1]`."""
    if node.get_type_name() != "Gather" or node.input_value(0).get_node().get_type_name() != "Range":
        return None
    (whole, index, _), (start, _, step) = inputs, limits
    if any(x.known is None or x.known.size != 1 or x.element.is_float for x in (index, start, step)):
        return None
    (position,), (first,), (stride,), (length,) = index.sizes(""), start.sizes(""), step.sizes(""), whole.shape
    position = select(less(position, 0), position + length, position)
    found = select(less(-1, position) * less(position, length), first + position * stride, 0)
    return [np.full([1] * index.rank, found, object)] if whole.element.name in ("i32", "i64") else None


def _evaluate(node: Node, inputs: Sequence[np.ndarray], elements: Sequence[Element]) -> list[np.ndarray] | None:
    outputs = [ov.Tensor(output.get_element_type(), output.get_shape()) for output in node.outputs()]
    if node.get_type_name() in ("Divide", "Mod", "FloorMod") and not elements[0].is_float and not inputs[1].all():
        return None
    try:
        is_done = node.evaluate(outputs, [ov.Tensor(np.array(array)) for array in inputs])
    except RuntimeError:
        return None
    return [numbers_in(t.data.copy(), e) for t, e in zip(outputs, elements, strict=True)] if is_done else None


def _sizes(array: np.ndarray) -> np.ndarray:
    return np.array([expr(item) for item in array.ravel().tolist()], dtype=object).reshape(array.shape)


def _fold_sizes(
    node: Node, inputs: Sequence[Value], known: Sequence[np.ndarray], elements: Sequence[Element]
) -> list[np.ndarray] | None:
    name, result = node.get_type_name(), elements[0]
    if name in _MOVEMENTS:
        return _move(node, inputs, known, elements)
    if name in ("Convert", "ConvertLike") and known[0].dtype == object:
        if result is BOOL:
            return [np.asarray(np.frompyfunc(lambda size: 1 - equal(size, 0), 1, 1)(known[0]))]
        return [known[0]] if result.dtype in (DType.I32, DType.I64, DType.F32) and not result.unsigned else None
    if name in ("Floor", "Ceiling"):
        return [known[0]]
    if any(value.element.is_float for value in inputs):
        return None
    if name in _REDUCTIONS and known[1].dtype != object:
        axes, keeps = tuple(inputs[1].axes(known[0].ndim)), bool(attribute(node, "keep_dims"))
        if len(axes) != 1 and name in ("ReduceMin", "ReduceMax"):
            return None
        return [np.asarray(_REDUCTIONS[name](known[0], axis=axes, keepdims=keeps), dtype=object)]
    function = truncating_divide if name == "Divide" and not attribute(node, "m_pythondiv") else _ARITHMETIC.get(name)
    return [np.asarray(np.frompyfunc(function, len(known), 1)(*map(_sizes, known)), dtype=object)] if function else None


def _move(
    node: Node, inputs: Sequence[Value], known: Sequence[np.ndarray], elements: Sequence[Element]
) -> list[np.ndarray] | None:
    """Folds a data movement op on symbolic sizes. OpenVINO evaluates it on their indices in a list, and we look those
    up.

    Index 0 stands for the size 0, which is what a Gather gives out of range.
    """
    moved = len(known) if node.get_type_name() == "Concat" else 1
    if elements[0].dtype not in (DType.I32, DType.I64) or any(array.dtype == object for array in known[moved:]):
        return None
    sizes, tickets = [expr(0)], []
    for array, value in zip(known[:moved], inputs, strict=False):
        tickets.append(
            (np.arange(array.size) + len(sizes)).astype(value.element.ov_type.to_dtype()).reshape(array.shape)
        )
        sizes += _sizes(array).ravel().tolist()
    outputs = _evaluate(node, [*tickets, *known[moved:]], elements)
    return outputs and [np.asarray(np.array(sizes, dtype=object)[output], dtype=object) for output in outputs]
