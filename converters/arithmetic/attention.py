"""ScaledDotProductAttention becomes one op. docs/architecture.md defines it."""

from __future__ import annotations

from openvino import Node

from ov_mlir_ext.converters.elements import BOOL, F32
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts
from ov_mlir_ext.converters.writing.linalg import broadcast_shape, empty, require_shape
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import LARGEST_HEAD
from ov_mlir_ext.program.symbolic import ONE, broadcast, expr


def _head_size(*candidates: Value) -> int:
    sizes = [value.shape[-1].constant for value in candidates if value.shape[-1].constant is not None]
    if not sizes:
        raise Refusal("its head size is dynamic")
    if sizes[0] > LARGEST_HEAD:
        raise Refusal(f"its head size, {sizes[0]}, is above {LARGEST_HEAD}")
    return sizes[0]


def _changes_nothing(mask: Value) -> bool:
    is_known_scalar = mask.known is not None and mask.known.dtype != object and all(d is ONE for d in mask.shape)
    return mask.known is not None and is_known_scalar and bool(mask.known.item()) == (mask.element is BOOL)


@converts("ScaledDotProductAttention", types=FLOAT, limits=f"Head sizes are static, and at most {LARGEST_HEAD}.")
def attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    scale: Value | None = None,
    sink: Value | None = None,
) -> Value:
    writer, causal = query.writer, bool(attribute(node, "causal"))
    depth, _ = _head_size(query, key), _head_size(value)
    query, key = (
        require_shape(x, (*x.shape[:-1], expr(depth)), "query and key differ in head size") for x in (query, key)
    )
    extras = {"mask": None if causal else mask, "sink": sink}  # the specification has causal ignore the mask
    given = {name: extra for name, extra in extras.items() if extra is not None}
    batch = broadcast_shape(*(x.shape[:-2] for x in (query, key, value, *given.values())))
    rows = query.shape[-2]
    if mask is not None and "mask" in given and mask.rank >= 2:
        rows = broadcast(rows, mask.shape[-2]) if rows is ONE else rows
        if key.shape[-2] is ONE and mask.shape[-1].constant not in (None, 1):
            raise Refusal("its mask is longer than its keys")
    if "mask" in given and _changes_nothing(given["mask"]):
        del given["mask"]

    factor = scale.scalar().to(F32) if scale else Number.constant(writer, max(depth, 1) ** -0.5, F32)
    result = empty(writer, (*batch, rows, value.shape[-1]), query.element)
    operands = [query, key, value, result, *given.values()]
    names, types = [x.name for x in operands], [x.type for x in operands]
    names.insert(3, factor.name)
    types.insert(3, "f32")
    listed = ", ".join(f'"{name}"' for name in given)
    attributes = f"{{causal = {str(causal).lower()}, extras = [{listed}]}}"
    text = f'"ov_mlir_ext.attention"({", ".join(names)}) {attributes} : ({", ".join(types)}) -> {result.type}'
    return Value.named(writer, writer.op(text), result.element, result.shape)
