"""Dynamic sizes inside the plugin's graph.

The plugin builds a custom layer again for each new shape. So layers see only flat buffers, padded to a capacity
that doubles when it is outgrown, and read the true sizes from a small tensor. Shape inference can't read that
tensor's values, so its *shape* tells the rest: [doublings + 1, failed check + 1, 1, number of sizes].

A failed check mustn't raise: after any exception in a run, the plugin silently uses stale shapes in later ones.
So the cause is logged, the kernels return at once, and the results are empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext._errors import CompileError
from ov_mlir_ext._program import Program
from ov_mlir_ext._symbolic import LARGEST_SIZE, Expr, Symbol, equal, from_atom, maximum
from ov_mlir_ext._translator import Translator

_MOST_PATHS = 2**20  # through the nodes that compute sizes; the plugin takes time and memory for each
_LEAST_CAPACITY = 64
_MOST_IDLE_ELEMENTS = 2**24  # the least capacity shrinks where one position is a large tensor by itself


def integers(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int32))


class Sizes(Translator[ov.Node]):
    """Expressions as native nodes of one i32 element each, which the plugin runs on the host when a shape changes."""

    def __init__(self, program: Program, inputs: Sequence[ov.Output]) -> None:
        super().__init__()
        self._program, self._inputs = program, inputs
        self._sources = {source.symbol: source for source in program.interface.sizes}
        self._doublings: dict[Expr, ov.Node] = {}
        self._tensors: dict[Expr | None, ov.Output] = {}
        self._largest_factor: dict[Expr, int] = {}
        for buffer in program.buffers:
            if buffer.elements.constant is None:
                positions = _positions(buffer.elements)
                self._largest_factor[positions] = max(self._largest_factor.get(positions, 1), buffer.elements.factor)

    def constant(self, value: int) -> ov.Node:
        return integers(max(-LARGEST_SIZE, min(value, LARGEST_SIZE)))

    def symbol(self, symbol: Symbol) -> ov.Node:
        source = self._sources[symbol]
        return ops.gather(ops.shape_of(self._inputs[source.input], "i32"), integers(source.axis), 0)

    def apply(self, function: str, *arguments: Expr) -> ov.Node:
        """Each operand is used as few times as can be: the plugin's work grows with the paths through these nodes."""
        first, *others = map(self, arguments)
        match function:
            case "floordiv":
                divisor = others[0] if arguments[1].bounds[0] > 0 else self(_never_zero(arguments[1]))
                if min(argument.bounds[0] for argument in arguments) < 0:  # the plugin may round towards zero
                    first = ops.subtract(first, ops.floor_mod(first, divisor))
                return ops.divide(first, divisor)
            case "select":
                return ops.gather(ops.concat(others[::-1], 0), first, 0)
            case "zero":
                return ops.gather(integers(0, 1, 0), ops.clamp(self(arguments[0] + 1), 0, 2), 0)
            case "nonnegative":
                return _is_positive(self(arguments[0] + 1))
            case "min" | "max" if any(len(e.terms) == 1 and e.atom is None and e.constant is None for e in arguments):
                # The plugin would rewrite max(x, k * x) to a PRelu, which fails on integers.
                excess = ops.maximum(self(arguments[0] - arguments[1]), self(0))
                return ops.subtract(first, excess) if function == "min" else ops.add(others[0], excess)
        return {"add": ops.add, "mul": ops.multiply, "min": ops.minimum, "max": ops.maximum}[function](first, *others)

    def shape(self, extents: Sequence[Expr]) -> ov.Node:
        return ops.concat([self(extent) for extent in extents], 0) if extents else integers()

    def least_elements(self, elements: Expr) -> int:
        if elements.constant is not None:
            return elements.constant
        return elements.factor * self._least_positions(_positions(elements))

    def _least_positions(self, positions: Expr) -> int:
        room = max(_MOST_IDLE_ELEMENTS // self._largest_factor[positions], 1)
        return min(_LEAST_CAPACITY, 1 << room.bit_length() - 1)

    def _steps(self, positions: Expr) -> list[int]:
        least = self._least_positions(positions)
        return [least << n for n in range(32 - least.bit_length())]

    def doublings(self, elements: Expr) -> ov.Node:
        positions = _positions(elements)
        if positions not in self._doublings:
            outgrown = _is_positive(ops.subtract(self(positions), integers(*self._steps(positions)[:-1])))
            self._doublings[positions] = ops.reduce_sum(outgrown, integers(0), keep_dims=True)
        return self._doublings[positions]

    def capacity(self, elements: Expr) -> ov.Node:
        positions = ops.gather(integers(*self._steps(_positions(elements))), self.doublings(elements), 0)
        return ops.multiply(positions, self(elements.factor))

    @property
    def failures(self) -> list[str]:
        """Last check first, since the largest number wins and the first failure is the one to tell."""
        interface = self._program.interface
        return [f"{interface.name}: {check.message}" for check in reversed(interface.checks)]

    @cached_property
    def _failure_plus_one(self) -> ov.Node:
        holds = [check.holds for check in reversed(self._program.interface.checks)]
        if not holds:
            return self(1)
        numbers = ops.multiply(ops.subtract(self(1), self.shape(holds)), integers(*range(1, len(holds) + 1)))
        return ops.add(ops.reduce_max(numbers, integers(0), keep_dims=True), self(1))

    def unless_failed(self, value: ov.Node) -> ov.Node:
        """Zeros, if a check has failed."""
        return ops.multiply(value, self._all_hold) if self._program.interface.checks else value

    @cached_property
    def _all_hold(self) -> ov.Node:
        return _is_positive(ops.subtract(self(2), self._failure_plus_one))

    @cached_property
    def _for_kernels(self) -> ov.Node:
        """All -1 if a check has failed."""
        return ops.subtract(
            self.unless_failed(self.shape([from_atom(symbol) + 1 for symbol in self._sources])), self(1)
        )

    def tensor(self, elements: Expr) -> ov.Output:
        """The last input of a layer that writes this many elements."""
        key = None if elements.constant is not None else _positions(elements)
        if key not in self._tensors:
            rows = self(1) if key is None else ops.add(self.doublings(elements), self(1))
            shape = ops.concat([rows, self._failure_plus_one, integers(1, len(self._sources))], 0)
            self._tensors[key] = ops.broadcast(self._for_kernels, shape).output(0)
            if _paths_to(shape, {}) > _MOST_PATHS:
                raise CompileError(
                    f"{self._program.interface.name}: its dynamic sizes depend on one another in too many ways for the "
                    "GPU plugin. Make some of them static with Model.reshape."
                )
        return self._tensors[key]


def _paths_to(node: ov.Node, counted: dict[int, int]) -> int:
    if node.get_instance_id() not in counted:
        sources = [] if node.get_type_name() == "ShapeOf" else node.input_values()
        counted[node.get_instance_id()] = sum(_paths_to(source.get_node(), counted) for source in sources) or 1
    return counted[node.get_instance_id()]


def _is_positive(value: ov.Node) -> ov.Node:
    """1 or 0. After a comparison the plugin computes on the device, and shape inference doesn't wait for that."""
    return ops.clamp(value, 0, 1)


def _never_zero(divisor: Expr) -> Expr:
    return maximum(divisor, 1) if divisor.bounds[0] >= 0 else divisor + equal(divisor, 0)


def _positions(elements: Expr) -> Expr:
    return elements // elements.factor
