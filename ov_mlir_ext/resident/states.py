"""The states of one request, in device memory.

A KV cache lies with its positions outermost, as [position, row, …]. So it grows at its end, in a buffer with room to
spare, and the positions in which two beams differ are one block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.converters.elements import numbers_in
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.resident.description import Shape, State
from ov_mlir_ext.resident.quantised_cache import STATISTICS_BYTES, dequantised, is_quantised, quantised
from ov_mlir_ext.runtime.device import Device

_LEAST_ROOM = 64 * 1024  # bytes
_GROWTH = (1.5, 2.0)  # each cache takes another factor in this range, so that they don't all move in one call


@dataclass(eq=False)
class Value:
    """`common[i, j]` is how many leading positions the rows i and j of a cache are known to share.

    A state that `is_fresh` has been reset, and gets its initial value in the next call.
    """

    state: State
    storage: DType
    is_in_place: bool
    growth: float
    shape: Shape = ()
    buffer: cl.Buffer | None = None
    room: int = 0
    spare: cl.Buffer | None = field(default=None, repr=False)
    common: np.ndarray | None = None
    is_fresh: bool = True

    @property
    def size(self) -> int:
        if self.is_quantised and self.shape:
            return math.prod(self.shape[:-1]) * (self.shape[-1] + STATISTICS_BYTES)
        return self.storage.bytes_for(math.prod(self.shape))

    @cached_property
    def is_quantised(self) -> bool:
        return is_quantised(self.state, self.storage)

    @property
    def length(self) -> int:
        """A cache that doesn't grow in place has its rows outermost, as if it had one position."""
        return self.shape[self.state.axis or 0] if self.is_in_place else 1


class States:
    """`version` changes whenever a buffer is replaced, so kernels that point to the old one can be told."""

    def __init__(self, device: Device, states: Sequence[State], storage: Sequence[DType], in_place: set[int]) -> None:
        self.device, self.version, self.has_fresh = device, object(), bool(states)
        growths = np.linspace(*_GROWTH, len(states)).tolist()
        self.values = [Value(state, storage[n], n in in_place, growths[n]) for n, state in enumerate(states)]

    def reset(self, value: Value) -> None:
        value.is_fresh = self.has_fresh = True

    def trim(self, length: int) -> None:
        """Forgets the caches' positions from `length` on."""
        for value in self.values:
            axis = value.state.axis or 0
            value.shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
            value.common = None if value.common is None else np.minimum(value.common, length)

    def renew(self, value: Value, shape: Shape) -> cl.Buffer:
        """The buffer for a whole new value. An empty cache keeps its old one until `make_room` knows what it needs."""
        value.shape, value.common = shape, None
        if value.buffer is None or (value.size and not value.size <= value.room <= _most_room(value.size)):
            self._replace(value, self.device.allocate(value.size))
        return value.buffer

    def clear(self, value: Value) -> None:
        """For a state with no initial value, which is zeros."""
        buffer = self.renew(value, value.state.type.first_shape)
        if value.size:
            cl.enqueue_copy(self.device.queue, buffer, np.zeros(value.size, np.uint8))

    def _replace(self, value: Value, buffer: cl.Buffer) -> None:
        value.buffer, value.room, self.version = buffer, buffer.size, object()

    def _roomy(self, value: Value, size: int) -> cl.Buffer:
        room = min(max(int(size * value.growth), _LEAST_ROOM), self.device.largest_buffer)
        return self.device.allocate(max(size, room))

    def make_room(self, value: Value, size: int) -> None:
        """Lets a cache grow to `size` bytes. One that starts anew also gives back what a longer conversation took."""
        if size > value.room or (value.is_fresh and value.room > _most_room(size)):
            buffer = self._roomy(value, size)
            if value.size:
                cl.enqueue_copy(self.device.queue, buffer, value.buffer, byte_count=value.size)
            self._replace(value, buffer)

    def spare(self, value: Value, size: int) -> cl.Buffer:
        """Where a call writes the next value of a state that doesn't grow in place."""
        if value.spare is None or not size <= value.spare.size <= _most_room(size):
            value.spare = self._roomy(value, size) if value.state.axis is not None else self.device.allocate(size)
        return value.spare

    def swap(self, value: Value) -> None:
        assert value.spare is not None
        value.spare, buffer, value.common = value.buffer, value.spare, None
        self._replace(value, buffer)

    def reorder(self, values: Sequence[Value], order: list[int]) -> None:
        """Row n becomes what row `order[n]` was. Only the positions since those two parted are copied."""
        histories: dict[tuple[int, int], tuple[np.ndarray, np.ndarray, np.ndarray | None]] = {}
        for value in values:
            rows, length = value.shape[0], value.length
            if not value.size:
                value.shape, value.common = (len(order), *value.shape[1:]), None
                continue
            # Caches mostly have one history. The entry holds on to it, so that its id isn't reused.
            if (key := (id(value.common), length)) not in histories:
                common = np.zeros((rows, rows), np.int64) if value.common is None else value.common.copy()
                np.fill_diagonal(common, length)
                histories[key] = common, common[np.ix_(order, order)], value.common
            common, reordered, _ = histories[key]
            if len(order) == rows:
                self._permute(value, order, int(common[range(rows), order].min()))
            else:
                buffer = self._roomy(value, value.size // rows * len(order))
                self._copy_rows(value, (buffer, 0, len(order)), (value.buffer, 0, rows), enumerate(order), length)
                self._replace(value, buffer)
            value.shape, value.common = (len(order), *value.shape[1:]), reordered

    def _permute(self, value: Value, order: list[int], first: int) -> None:
        rows, count, a_position = len(order), value.length - first, value.size // value.length
        if not count:
            return
        moves = [(to, source) for to, source in enumerate(order) if to != source]
        place = origin = (value.buffer, first, rows)
        if any(order[source] != source for _, source in moves):  # a row is both read and overwritten
            origin = (self.device.scratch(0, count * a_position), 0, rows)
            self.device.keep_order()
            cl.enqueue_copy(
                self.device.queue, origin[0], value.buffer, src_offset=first * a_position, byte_count=count * a_position
            )
        self._copy_rows(value, place, origin, iter(moves), count)

    def _copy_rows(
        self, value: Value, to: _Place, origin: _Place, moves: Iterator[tuple[int, int]], positions: int
    ) -> None:
        width = value.size // value.length // value.shape[0]
        self.device.keep_order()
        for row, source in moves:
            cl.enqueue_copy(
                self.device.queue,
                to[0],
                origin[0],
                dst_origin=(row * width, to[1]),
                src_origin=(source * width, origin[1]),
                region=(width, positions),
                dst_pitches=(to[2] * width,),
                src_pitches=(origin[2] * width,),
            )
        self.device.keep_order()

    def read(self, value: Value) -> ov.Tensor:
        """A copy in the model's type and order. A state that was reset is zeros, or empty, as in the plugins."""
        type_ = value.state.type
        tensor = ov.Tensor(type_.element.ov_type, ov.Shape(type_.first_shape if value.is_fresh else value.shape))
        if value.is_fresh or not value.size:
            tensor.data[...] = 0
            return tensor
        target = _in_stored_order(value, tensor.data)
        stored = np.empty(value.size, np.uint8)
        with self.device.lock:
            self.device.keep_order()
            cl.enqueue_copy(self.device.queue, stored, value.buffer)
        if value.is_quantised:
            target.view(numpy_type(type_.element.dtype))[...] = dequantised(stored.reshape(*target.shape[:-1], -1))
        else:
            target[...] = stored.view(_stored_type(value)).reshape(target.shape)
        return tensor

    def write(self, value: Value, tensor: ov.Tensor) -> None:
        type_, shape = value.state.type, tuple(tensor.get_shape())
        if tensor.get_element_type() != type_.element.ov_type or not type_.allows(shape):
            described = f"{tensor.get_element_type().get_type_name()}{list(shape)}"
            raise RunError(f"the state {value.state.name!r} is {type_.type_name}{type_.partial_shape}, not {described}")
        given = _in_stored_order(value, tensor.data)
        if value.is_quantised:
            stored = quantised(np.ascontiguousarray(numbers_in(given, type_.element), np.float32))
        else:
            stored = np.ascontiguousarray(given, _stored_type(value))
        with self.device.lock:
            self._replace(value, self.device.upload(stored.reshape(-1).view(np.uint8)))
        value.shape, value.common, value.is_fresh = shape, None, False


_Place = tuple[cl.Buffer, int, int]  # a buffer, the first position to copy, and the rows that each position has


def _most_room(size: int) -> int:
    return max(int(size * _GROWTH[1]), _LEAST_ROOM)


def _in_stored_order(value: Value, array: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, value.state.axis or 0, 0) if value.is_in_place else array


def _stored_type(value: Value) -> np.dtype[np.generic]:
    type_ = value.state.type
    return type_.dtype if value.storage is type_.element.dtype else numpy_type(value.storage)
