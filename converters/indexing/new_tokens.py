"""`x[-n:]` in a model with states, where n is the number of new tokens, as hybrids slice their masks and convolutions.

By Python's rules that is all of `x` if n is 0, and its length is then no simple formula: no reshape behind it would
cancel. So a call must bring at least one token, and a mask must cover it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from openvino import Node

from ov_mlir_ext.converters.writing.linalg import sliced
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ONE, Expr, expr, less


def _window(inputs: Sequence[Value]) -> tuple[int, Expr] | None:
    """The axis and the count, if the Slice takes the last so many elements of one axis."""
    x, *limits = inputs
    known = [expr(value.known.item()) for value in limits if value.known is not None and value.known.size == 1]
    if len(known) != len(limits) or len(known) != 4:
        return None
    start, stop, step, axis = known
    if step is not ONE or (stop.constant or 0) < LARGEST_SIZE or axis.constant is None:
        return None
    return axis.constant % x.rank, -start


def takes_new_tokens(node: Node, inputs: Sequence[Value], is_of_an_input: Callable[[Expr], bool]) -> bool:
    if node.get_type_name() != "Slice" or (window := _window(inputs)) is None or not is_of_an_input(window[1]):
        return False
    length = inputs[0].shape[window[0]]
    return is_of_an_input(length) or less(window[1], length + 1) is ONE


def new_tokens(inputs: Sequence[Value]) -> Value:
    window, x = _window(inputs), inputs[0]
    assert window is not None
    axis, count = window
    x.writer.require(less(0, count), "a call of this model needs at least one token")
    x.writer.require(less(count, x.shape[axis] + 1), "a mask is shorter than the new tokens")
    return sliced(x, {axis: (x.shape[axis] - count, count, 1)})
