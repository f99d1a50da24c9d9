"""A model's steps as plain data. Its tensors are numbered: first its inputs, and then each step's results in turn."""

from __future__ import annotations

import msgspec
import numpy as np

from ov_mlir_ext.engine.spec import ModelPort


class Slices(msgspec.Struct, frozen=True):
    """The parts of an axis that a loop goes through. As in OpenVINO, -1 is the place behind the last element."""

    axis: int
    start: int
    end: int
    stride: int

    def of(self, array: np.ndarray) -> list[np.ndarray]:
        low, high = sorted(n + (array.shape[self.axis] + 1) * (n < 0) for n in (self.start, self.end))
        size, before = abs(self.stride), (slice(None),) * (self.axis % array.ndim)
        firsts = range(low, high - size + 1, size) if self.stride > 0 else range(high - size, low - 1, -size)
        return [array[(*before, slice(first, first + size))] for first in firsts]

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts if self.stride > 0 else parts[::-1], self.axis)


class Feed(msgspec.Struct, frozen=True):
    """Where an input of a body comes from: its step's input number `read`, or with None the number of the iteration.

    After the first iteration, it is the body's own output `carried`.
    """

    read: int | None
    carried: int | None = None
    slices: Slices | None = None


class Take(msgspec.Struct, frozen=True):
    """A result of a branch or a loop: the last value of an output of its body, or all of them as `slices`."""

    output: int
    slices: Slices | None = None


class Body(msgspec.Struct, frozen=True):
    outline: Outline
    feeds: tuple[Feed, ...]
    takes: tuple[Take, ...]
    condition: int | None  # the output that says whether a loop goes on


class DeviceStep(msgspec.Struct, frozen=True, tag=True):
    """A call of the loaded model number `part`. Its inputs are all of the outline's, and then `reads`.

    The results that aren't `on_device` go to the host. `late` pairs a state with a later tensor, its new value.
    """

    reads: tuple[int, ...]
    part: int
    on_device: tuple[bool, ...]
    late: tuple[tuple[int, int], ...]


class HostStep(msgspec.Struct, frozen=True, tag=True):
    """A call of the native model number `model`. `name` is for the profile."""

    reads: tuple[int, ...]
    results: tuple[ModelPort, ...]
    model: int
    name: str


class ControlStep(msgspec.Struct, frozen=True, tag=True):
    """An If, a Loop or a TensorIterator. `reads` has that op's inputs, with None for the constants in its bodies."""

    reads: tuple[int | None, ...]
    results: tuple[ModelPort, ...]
    op: str
    bodies: tuple[Body, ...]


AnyStep = DeviceStep | HostStep | ControlStep


class Outline(msgspec.Struct, frozen=True):
    """`places` has the tensor that each output is. `pattern` names the patterns that cover the model."""

    name: str
    pattern: str
    inputs: tuple[ModelPort, ...]
    outputs: tuple[ModelPort, ...]
    steps: tuple[AnyStep, ...]
    places: tuple[int, ...]
