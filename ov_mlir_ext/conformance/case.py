"""What a conformance case is, and the constants that cases are built with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as ops

Array = np.ndarray
Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Case:
    """One test of an op.

    References get float64 or int64 arrays. In the dynamic variant, all but the `static` last axes are dynamic.

    `values` is "any", "positive", or "nonzero". `extra` are inputs of fixed type and value, which come last.
    """

    op: str
    build: Callable[..., Any]
    reference: Callable[..., Any]
    shapes: Shapes = ((3, 20),)
    values: str = "any"
    static: int = 0
    extra: Sequence[Array] = ()


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def like(x: ov.Node, value: float | list[float]) -> ov.Node:
    return ops.constant(value, x.get_element_type())
