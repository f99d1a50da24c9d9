"""A whole model as plain data: its ports, its states and its MLIR functions. The weights travel beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import openvino as ov

from ov_mlir_ext.converters.elements import ELEMENTS, Element
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.program.dtypes import numpy_type
from ov_mlir_ext.program.f16_range import F16Range

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorType:
    """`limits` are each dimension's least and largest size, where -1 is no limit."""

    type_name: str
    limits: tuple[tuple[int, int], ...]

    @property
    def element(self) -> Element:
        return ELEMENTS[self.type_name]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """As OpenVINO has it, so bf16's bits are labelled float16."""
        dtype: np.dtype[Any] = self.element.ov_type.to_dtype()
        return dtype

    @property
    def number_type(self) -> np.dtype[Any]:
        """The one that NumPy can compute with, also for bf16."""
        return numpy_type(self.element.dtype, self.element.unsigned)

    @property
    def partial_shape(self) -> ov.PartialShape:
        return ov.PartialShape([ov.Dimension(*limit) for limit in self.limits])

    @property
    def first_shape(self) -> Shape:
        """That of a tensor that nobody has set."""
        return tuple(least if least == most else 0 for least, most in self.limits)

    def allows(self, shape: Shape) -> bool:
        pairs = zip(shape, self.limits, strict=False)
        return len(shape) == len(self.limits) and all(low <= n and (high < 0 or n <= high) for n, (low, high) in pairs)


@dataclass(frozen=True)
class ModelPort:
    """`name` is its node's. `names` and `rt_info` are its tensor's."""

    name: str
    names: tuple[str, ...]
    type: TensorType
    layout: str
    rt_info: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return repr((*self.names, self.name)[0])


@dataclass(frozen=True)
class State:
    """A KV cache grows along `axis`. Before each call, the model's input number `beams` reorders its rows."""

    name: str
    type: TensorType
    axis: int | None = None
    beams: int | None = None


@dataclass(frozen=True)
class Signature:
    """A function's name and its counts of ports. Reading them back from a large model's text would take seconds."""

    name: str
    arguments: int
    results: int

    @staticmethod
    def of(stored: StoredFunction) -> Signature:
        return Signature(stored.interface.name, len(stored.interface.inputs), len(stored.interface.outputs))


@dataclass(frozen=True)
class Function:
    """`inputs` and `states` pair the numbers of arguments with those of the model's inputs and states.

    The other arguments are weights. The last results are the new values of the states in `writes`.
    """

    stored: StoredFunction
    signature: Signature
    inputs: tuple[tuple[int, int], ...]
    states: tuple[tuple[int, int], ...] = ()
    writes: tuple[int, ...] = ()

    @property
    def weights(self) -> frozenset[int]:
        return frozenset(range(self.signature.arguments)).difference(dict(self.inputs + self.states))

    @property
    def written(self) -> dict[int, int]:
        """For each state that it writes, the number of that result."""
        first = self.signature.results - len(self.writes)
        return {state: first + n for n, state in enumerate(self.writes)}


@dataclass(frozen=True)
class Tail:
    """The outputs of a model that ends natively. `places` numbers each among the step's results and then the tail's."""

    outputs: tuple[ModelPort, ...]
    places: tuple[int, ...]


@dataclass(frozen=True)
class Description:
    """`step` runs in every call. Its first `results` are the model's outputs, unless there is a `tail`.

    `starts` compute the states' initial values. They run before it, in this order, and only after a reset.
    """

    name: str
    inputs: tuple[ModelPort, ...]
    results: tuple[ModelPort, ...]
    states: tuple[State, ...]
    step: Function
    starts: tuple[Function, ...] = ()
    cache_precision: str = ""  # KV_CACHE_PRECISION
    tail: Tail | None = None
    f16_range: F16Range = F16Range.TRUSTED

    @property
    def outputs(self) -> tuple[ModelPort, ...]:
        return self.tail.outputs if self.tail else self.results

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.step, *self.starts

    def in_bf16(self) -> Description:
        """For a watched model whose weights f16 can't hold."""
        step, *starts = (replace(x, stored=replace(x.stored, precision="bf16")) for x in self.functions)
        return replace(self, step=step, starts=tuple(starts), f16_range=F16Range.TRUSTED)
