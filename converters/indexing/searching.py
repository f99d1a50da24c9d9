"""Bucketize and SearchSorted, by a binary search that is spelled out."""

from __future__ import annotations

from collections.abc import Callable

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I32, I64, element_of
from ov_mlir_ext.converters.registry import NUMERIC, attribute, converts
from ov_mlir_ext.converters.writing.linalg import generate, require_shape
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, Expr


def count_before(wanted: Number, length: Expr, element_at: Callable[[Number], Number], counts_equal: bool) -> Number:
    """How many elements of an ascending sequence lie before the wanted value, as an i32."""
    count, last = Number.constant(wanted.writer, 0, I32), Number.of_size(wanted.writer, length - 1, I32)
    for bit in reversed(range(int(min(length.bounds[1], LARGEST_SIZE)).bit_length())):
        place = count + (2**bit - 1)
        own, value = element_at(place), wanted
        if own.element is not value.element:
            own, value = (x.to(F32 if own.element.is_float or value.element.is_float else I64) for x in (own, value))
        is_before = ~value.compare("lt", own) if counts_equal else own.compare("lt", value)
        count = (place + 1).where(is_before & place.compare("le", last), count)
    return count


def _searched(node: Node, sequences: Value, values: Value, counts_equal: bool) -> Value:
    batch, element = sequences.rank - 1, element_of(node.get_output_element_type(0))

    def place(at: Indices) -> Number:
        found = count_before(values.at(*at), sequences.shape[-1], lambda n: sequences.at(*at[:batch], n), counts_equal)
        return found.to(element)

    return generate([sequences, values], values.shape, element, place)


@converts("Bucketize", types=NUMERIC)
def bucketize(node: Node, x: Value, buckets: Value) -> Value:
    return _searched(node, buckets, x, counts_equal=not attribute(node, "with_right_bound"))


@converts("SearchSorted", types=NUMERIC)
def search_sorted(node: Node, sequences: Value, values: Value) -> Value:
    if sequences.rank > 1:
        message = "a SearchSorted's inputs differ in a batch dimension"
        values = require_shape(values, [*sequences.shape[:-1], values.shape[-1]], message)
    return _searched(node, sequences, values, counts_equal=attribute(node, "right_mode"))
