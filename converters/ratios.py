"""Shape arithmetic that goes through floats, as `floor(size * 0.5)` does. It folds only where f32 would be exact."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
from openvino import Node

from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import Expr, ceil_divide, expr, maximum, minimum, truncating_divide

_FINEST = 256  # denominator of a constant


@dataclass(frozen=True)
class Ratio:
    """A fraction of sizes.

    One that `is_exact` has a power of two below. Any other was rounded, so only its whole part may be used.
    """

    above: Expr
    below: Expr

    @property
    def is_exact(self) -> bool:
        return self.below.constant is not None and self.below.constant > 0 and self.below.constant.bit_count() == 1

    def __add__(self, other: Ratio) -> Ratio:
        return Ratio(self.above * other.below + other.above * self.below, self.below * other.below)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + Ratio(-other.above, other.below)

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.above * other.above, self.below * other.below)

    def __truediv__(self, other: Ratio) -> Ratio:
        return self * Ratio(other.below, other.above)

    def pick(self, other: Ratio, choice: Callable[[Expr, Expr], Expr]) -> Ratio:
        return Ratio(choice(self.above * other.below, other.above * self.below), self.below * other.below)


_ARITHMETIC: dict[str, Callable[..., Ratio]] = {
    "Maximum": partial(Ratio.pick, choice=maximum),
    "Minimum": partial(Ratio.pick, choice=minimum),
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.truediv,
}
_ROUNDINGS = {"Floor": operator.floordiv, "Ceiling": ceil_divide, "Convert": truncating_divide}


def _of_known(value: Value) -> np.ndarray | None:
    if value.known is None or (value.known.dtype != object and not np.isfinite(value.known).all()):
        return None
    items = [item if isinstance(item, Expr) else Fraction(item) for item in value.known.ravel().tolist()]
    if any(isinstance(item, Fraction) and item.denominator > _FINEST for item in items):
        return None
    ratios = [
        Ratio(x, expr(1)) if isinstance(x, Expr) else Ratio(expr(x.numerator), expr(x.denominator)) for x in items
    ]
    return np.array(ratios, dtype=object).reshape(value.known.shape)


def ratios_of(node: Node, inputs: Sequence[Value], found: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The node's result, if it is arithmetic on sizes. `found` has this function's results for the inputs."""
    if node.get_type_name() not in _ARITHMETIC or inputs[0].element.name != "f32":
        return None
    operands = [_of_known(value) if ratios is None else ratios for value, ratios in zip(inputs, found, strict=True)]
    if not all(operand is not None and all(ratio.is_exact for ratio in operand.flat) for operand in operands):
        return None
    return np.asarray(np.frompyfunc(_ARITHMETIC[node.get_type_name()], 2, 1)(*operands), dtype=object)


def rounded(node: Node, ratios: np.ndarray | None) -> list[np.ndarray] | None:
    """The sizes, if the node rounds these ratios to whole numbers."""
    rounding, result = _ROUNDINGS.get(node.get_type_name()), node.get_output_element_type(0)
    if (
        ratios is None
        or rounding is None
        or (rounding is truncating_divide and result.get_type_name() not in ("i32", "i64"))
    ):
        return None
    return [np.asarray(np.frompyfunc(lambda ratio: rounding(ratio.above, ratio.below), 1, 1)(ratios), dtype=object)]
