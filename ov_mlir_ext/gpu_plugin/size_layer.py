"""Computes dynamic sizes for the plugin's graph in Python, once for each new set of input shapes.

Native shape arithmetic would cost a round trip to the device for each op. So we use shape inference as a callback. A
size layer is a custom layer whose outputs have shapes such as [0, a, b]. They are empty, so the plugin infers their
shapes but never builds or runs the layer. A ShapeOf then turns a and b into data.

A failed shape check mustn't raise here: after any exception in a run, the plugin silently uses stale shapes in later
runs. Instead `SHAPES_AGREE` becomes 0, which makes our kernels return at once, and the request raises the error
afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base.settings import log
from ov_mlir_ext.gpu_plugin.capacity import Capacity
from ov_mlir_ext.gpu_plugin.config_file import LayerEntry
from ov_mlir_ext.gpu_plugin.custom_op import op_class
from ov_mlir_ext.gpu_plugin.dynamic_model import Failures
from ov_mlir_ext.program.formulas import Formulas, formulas
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ZERO, Expr, Symbol, variable

SHAPES_AGREE = variable("holds", 2)
_MOST_ANSWERS = 7  # in one output, since the plugin's tensors have rank 8 at most
_TYPE_NAME = "mlir_sizes"


def integers(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int32))


@dataclass(eq=False)
class SizeQueries:
    """What a size layer computes: the `asked` expressions, after the `checks` and the `capacities`.

    `sources` gives each symbol's input and axis. `parameters` says which input of the model each input is, if any. A
    check with an empty message is one that another size layer reports.
    """

    sources: Mapping[Symbol, tuple[int, int]]
    parameters: Sequence[int | None]
    failures: Failures
    checks: dict[Expr, str] = field(default_factory=dict)
    capacities: dict[Capacity, None] = field(default_factory=dict)
    asked: list[tuple[Expr, ...]] = field(default_factory=list)
    declared: list[ov.PartialShape] = field(default_factory=list)

    identity = ""

    @cached_property
    def _formulas(self) -> tuple[Formulas, Formulas]:
        return formulas(list(self.checks)), formulas([value for values in self.asked for value in values])

    def outputs(self, node: ov.Node) -> list[tuple[ov.Type, tuple[int, ...] | ov.PartialShape]]:
        shapes = [node.get_input_partial_shape(n) for n in range(node.get_input_size())]
        if any(shape.is_dynamic for shape in shapes):
            return [(ov.Type.i32, shape) for shape in self.declared]
        sizes = {symbol: shapes[n][axis].get_length() for symbol, (n, axis) in self.sources.items()}
        checked = self._formulas[0](sizes)
        failure = None if all(checked) else list(self.checks.values())[checked.index(0)]
        for capacity in self.capacities:
            lack = capacity.define(sizes, is_needed=failure is None)
            failure = lack if failure is None else failure
        if failure:
            log.error("%s, so its results are empty, or NaN where their shape is static", failure)
            seen = {n: (*shape.to_shape(),) for n, shape in zip(self.parameters, shapes, strict=True) if n is not None}
            self.failures.add(seen, failure, is_lasting=None not in self.parameters)
        sizes[SHAPES_AGREE.symbol] = int(failure is None)
        answers, type_ = iter([max(answer, 0) for answer in self._formulas[1](sizes)]), ov.Type.i32
        return [(type_, (0, *islice(answers, len(values)))) for values in self.asked]


class SizeLayer:
    """Collects queries on placeholder nodes. `finish` makes the real node, whose type depends on how many there are."""

    def __init__(self, inputs: Sequence[ov.Output], queries: SizeQueries) -> None:
        self.queries, self.inputs = queries, list(inputs)
        self._placeholders: dict[tuple[Expr, ...], tuple[ov.Node, ov.Node]] = {}
        self._flat_shapes: dict[Expr, ov.Node] = {}
        self._crops: dict[Expr, ov.Node] = {}
        self._capacity_tensors: dict[Capacity, ov.Output] = {}

    def ask(self, values: Sequence[Expr], limits: Sequence[int]) -> ov.Node:
        """A node that gives the i32 vector [0, *values]. `limits` are upper bounds of the values, for the plugin's
        allocator.
        """
        if len(values) > _MOST_ANSWERS:
            rest = without_first(self.ask(values[_MOST_ANSWERS:], limits[_MOST_ANSWERS:]))
            return ops.concat([self.ask(values[:_MOST_ANSWERS], limits[:_MOST_ANSWERS]), rest], 0)
        if (key := tuple(values)) not in self._placeholders:
            shape = ov.PartialShape([ov.Dimension(), *map(_dimension, values, limits)])
            placeholder = ops.parameter(shape, ov.Type.i32)
            self._placeholders[key] = placeholder, ops.shape_of(placeholder, "i32")
            self.queries.asked.append(key)
            self.queries.declared.append(shape)
        return self._placeholders[key][1]

    def flat_shape(self, elements: Expr) -> ov.Node:
        """A node that gives [1, 1, 1, elements], where `elements` may be -1."""
        if elements not in self._flat_shapes:
            shifted = self.ask([ZERO, ZERO, elements + 1], [LARGEST_SIZE] * 3)
            self._flat_shapes[elements] = ops.add(shifted, integers(1, 1, 1, -1))
        return self._flat_shapes[elements]

    def crop(self, excess: Expr) -> ov.Node:
        """The negative padding that cuts `excess` elements off the end of a row."""
        if excess not in self._crops:
            self._crops[excess] = ops.multiply(self.ask([excess], [LARGEST_SIZE]), integers(-1))
        return self._crops[excess]

    def capacity_tensor(self, capacity: Capacity) -> ov.Output:
        """A small tensor whose length encodes the capacity. A layer's output shape can follow from shapes, but not from
        data.
        """
        if capacity not in self._capacity_tensors:
            self._capacity_tensors[capacity] = ops.broadcast(
                integers(0), self.flat_shape(capacity.doublings + 1)
            ).output(0)
        return self._capacity_tensors[capacity]

    def finish(self, name: str) -> list[LayerEntry]:
        inputs, outputs = len(self.inputs), len(self._placeholders)
        if not outputs:
            return []
        type_name = f"{_TYPE_NAME}_{inputs}_{outputs}"
        node = op_class(type_name)(self.inputs, self.queries)
        node.set_friendly_name(name)
        for n, (placeholder, _) in enumerate(self._placeholders.values()):
            placeholder.output(0).replace(node.output(n))
        return [LayerEntry(type_name, _TYPE_NAME, f"__kernel void {_TYPE_NAME}() {{}}\n", inputs, ("ANY",) * outputs)]


def without_first(vector: ov.Node) -> ov.Node:
    return ops.gather(vector, integers(*range(1, vector.get_output_shape(0)[0])), 0)


def _dimension(value: Expr, limit: int) -> ov.Dimension:
    if value.constant is not None:
        return ov.Dimension(value.constant)
    return ov.Dimension(0, limit) if limit < LARGEST_SIZE else ov.Dimension()
