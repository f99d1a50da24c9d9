"""How the ports of an MLIROp in a model relate to those of its MLIR function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import openvino as ov

from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.converters.elements import ELEMENTS, type_name
from ov_mlir_ext.engine.kept_caches import KeptCaches
from ov_mlir_ext.program.dtypes import DType, type_name_of
from ov_mlir_ext.program.program import Interface, Port
from ov_mlir_ext.program.shapes import describe
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ONE, ZERO, Expr, Symbol, expr, size, variable
from ov_mlir_ext.program.tensor_type import TensorType

_KEPT_BY_PLUGINS = (ov.Type.f32, ov.Type.i32, ov.Type.i8, ov.Type.u8)


def declared_type(port: Port | TensorType) -> ov.Type:
    return ELEMENTS[type_name_of(port.dtype, port.unsigned)].ov_type


def partial_shape(type_: TensorType) -> ov.PartialShape:
    return ov.PartialShape([ov.Dimension(*limit) for limit in type_.limits])


def plugin_type(port: Port) -> ov.Type:
    """The type that plugins change the declared one to."""
    if declared_type(port) in _KEPT_BY_PLUGINS:
        return declared_type(port)
    return ov.Type.f32 if port.dtype.is_float else ov.Type.u8 if port.dtype is DType.BOOL else ov.Type.i32


def output_type(port: Port, input_types: Sequence[ov.Type]) -> ov.Type:
    """The type of an op's output.

    Plugins retype an op's inputs, but not its outputs. So an output keeps a type such as f16 only while an input has
    it.

    Stored files may have u32 outputs, which always keep that type. We write such a result as i32.
    """
    return declared_type(port) if declared_type(port) in (*input_types, ov.Type.u32) else plugin_type(port)


def storage_type(port: Port, actual: ov.Type, what: str, is_output: bool = False) -> DType:
    """How a tensor of the type `actual` holds the port's elements."""
    element = ELEMENTS.get(type_name(actual))
    if port.packed:
        if actual != ov.Type.i32:
            raise InputError(f"{what} holds packed weights, so it must be i32, not {type_name(actual)}")
        return port.dtype
    integers = (declared_type(port), plugin_type(port), *[ov.Type.u32] * (port.dtype is DType.I32 and is_output))
    if element is None or not (element.is_float if port.dtype.is_float else actual in integers):
        raise InputError(f"{what} must be {type_name(declared_type(port))}, not {type_name(actual)}")
    return element.dtype


def packed_words(port: Port) -> int:
    return -(-port.dtype.bytes_for(math.prod(static_shape(port))) // 4)


def static_shape(port: Port) -> tuple[int, ...]:
    return tuple(extent.constant or 0 for extent in port.shape)


def ports_around_caches(function: Interface, kept: KeptCaches, shapes: Sequence[ov.PartialShape]) -> Interface:
    """The ports of an op that keeps caches, whose inputs have these shapes. The sizes are checked when it runs."""
    chunks = shapes[len(kept.inputs) + 1 :]
    return _around_caches(
        function, kept, tuple(s[0].get_length() if s.is_static and len(s) == 1 else 0 for s in chunks)
    )


@lru_cache(maxsize=16)  # the CPU plugin asks again for each token
def _around_caches(function: Interface, kept: KeptCaches, chunk_words: tuple[int, ...]) -> Interface:
    kept.check(function, [4 * words for words in chunk_words])
    table, slots = (Port(DType.I32, (size("rows"), ONE, size(length), ONE)) for length in ("past", "added"))
    inputs = (*(function.inputs[n] for n in kept.inputs), table, *(Port(DType.I32, (expr(n),)) for n in chunk_words))
    return replace(
        function, inputs=inputs, outputs=(*function.outputs[: -len(kept.caches)], slots), sizes=(), checks=()
    )


def infer_shapes(interface: Interface, shapes: Sequence[ov.PartialShape]) -> list[ov.PartialShape]:
    """The output shapes for these input shapes. It keeps what is known of dynamic dimensions, bounds included."""
    if len(shapes) != len(interface.inputs):
        raise InputError(
            f"the MLIR function {interface.name} takes {len(interface.inputs)} inputs, but the op has {len(shapes)}"
        )
    for n, (port, shape) in enumerate(zip(interface.inputs, shapes, strict=True)):
        wanted = [expr(packed_words(port))] if port.packed else port.shape
        if not shape.compatible(ov.PartialShape([-1 if d.constant is None else d.constant for d in wanted])):
            raise InputError(f"{interface.name}: input {n} must have shape {describe(wanted)}, not {shape}")
    values: dict[Symbol, Expr] = {}
    for source in interface.sizes:
        if shapes[source.input].rank.is_static:
            dimension = shapes[source.input][source.axis]
            low, high = dimension.get_min_length(), dimension.get_max_length()
            if high >= 0:
                values[source.symbol] = variable(source.symbol.name, high - low + 1) + low
    for check in interface.checks:
        if check.holds.substitute(values) is ZERO:
            raise InputError(f"{interface.name}: {check.message} (input shapes: {', '.join(map(str, shapes))})")
    return [ov.PartialShape([_dimension(e.substitute(values)) for e in port.shape]) for port in interface.outputs]


def _dimension(extent: Expr) -> ov.Dimension:
    low, high = (max(int(limit), 0) for limit in extent.bounds)
    is_bounded = all(symbol.extent for symbol in extent.symbols) and high <= LARGEST_SIZE
    return ov.Dimension(low, high) if is_bounded else ov.Dimension()
