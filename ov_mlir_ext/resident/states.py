"""The states of one request, in device memory.

A KV cache lies with its positions outermost, as [position, row, …]. So it grows at its end, in a buffer with room to
spare, and the positions in which two beams differ are one block.

A call makes a new snapshot of the values, and `commit` makes that the request's in one assignment. Until then the
old values stay whole: appends lie behind them, other results go to spare buffers, and a reordering can be undone.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.resident.description import Shape, State
from ov_mlir_ext.resident.quantised_cache import STATISTICS_BYTES, dequantised, is_quantised, quantised
from ov_mlir_ext.runtime.device import Bytes, Device
from ov_mlir_ext.runtime.scratch import Buffer

LEAST_ROOM = 64 * 1024  # bytes
_GROWTH = (1.5, 2.0)  # each cache takes another factor in this range, so that they don't all move in one call


@dataclass(frozen=True)
class Storage:
    """How a state lies in memory."""

    state: State
    dtype: DType
    is_in_place: bool
    growth: float

    @cached_property
    def is_quantised(self) -> bool:
        return is_quantised(self.state, self.dtype)

    def in_stored_order(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.state.axis or 0, 0) if self.is_in_place else array

    def encoded(self, numbers: np.ndarray) -> Bytes:
        """`numbers` are in the model's order."""
        ordered = self.in_stored_order(numbers)
        if self.is_quantised:
            return quantised(np.ascontiguousarray(ordered, np.float32)).reshape(-1)
        return np.ascontiguousarray(ordered, self._stored_type).reshape(-1).view(np.uint8)

    def decoded(self, stored: Bytes, shape: Shape) -> np.ndarray:
        """In the model's type and order."""
        numbers = np.empty(shape, self.state.type.number_type)
        target = self.in_stored_order(numbers)
        if self.is_quantised:
            target[...] = dequantised(stored.reshape(*target.shape[:-1], -1))
        else:
            target[...] = stored.view(self._stored_type).reshape(target.shape)
        return numbers

    @property
    def _stored_type(self) -> np.dtype[np.generic]:
        return numpy_type(self.dtype, self.state.type.element.unsigned)


class Value(NamedTuple):
    """`common[i, j]` is how many leading positions the rows i and j of a cache are known to share.

    A state that `is_fresh` has been reset, and gets its initial value in the next call. A call writes the next value of
    a state that doesn't grow in place to its `spare`, and saves the rows that it reorders in `saved`.
    """

    storage: Storage
    shape: Shape = ()
    buffer: Buffer | None = None
    room: int = 0
    spare: Buffer | None = None
    common: np.ndarray | None = None
    is_fresh: bool = True
    saved: Buffer | None = None

    @property
    def size(self) -> int:
        if self.storage.is_quantised and self.shape:
            return math.prod(self.shape[:-1]) * (self.shape[-1] + STATISTICS_BYTES)
        return self.storage.dtype.bytes_for(math.prod(self.shape))

    @property
    def length(self) -> int:
        """A cache that doesn't grow in place has its rows outermost, as if it had one position."""
        return self.shape[self.storage.state.axis or 0] if self.storage.is_in_place else 1

    def in_buffer(self, buffer: Buffer) -> Value:
        return self._replace(buffer=buffer, room=buffer.size)

    def of_length(self, length: int) -> Value:
        axis = self.storage.state.axis or 0
        return self._replace(shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))


class Copy(NamedTuple):
    """Of `size` bytes between two buffers."""

    to: Buffer
    origin: Buffer
    size: int
    to_offset: int = 0
    origin_offset: int = 0

    def enqueue(self, device: Device) -> None:
        device.keep_order()
        offsets = {"dst_offset": self.to_offset, "src_offset": self.origin_offset}
        cl.enqueue_copy(device.queue, self.to, self.origin, byte_count=self.size, **offsets)
        device.keep_order()


class Snapshot:
    """All of a request's values. It never changes.

    A decoding step changes only the shapes, and both sides of it are so quick that a loop over the caches would show.
    So the lists that a call reads are kept, and `values` is brought up to date only when it is asked for.
    """

    def __init__(self, values: Sequence[Value], origin: object = None) -> None:
        self._values, self._is_behind = values, False
        self.origin = origin or object()  # the same for snapshots that no call can tell apart
        self.shapes = [value.shape for value in values]

    @property
    def values(self) -> Sequence[Value]:
        if self._is_behind:
            self._values = [x._replace(shape=shape) for x, shape in zip(self._values, self.shapes, strict=True)]
            self._is_behind = False
        return self._values

    @cached_property
    def has_fresh(self) -> bool:
        return any(value.is_fresh for value in self._values)

    @cached_property
    def rooms(self) -> list[int]:
        return [value.room for value in self._values]

    @cached_property
    def buffers(self) -> list[weakref.ref[Buffer] | None]:
        return [value.buffer and weakref.ref(value.buffer) for value in self._values]

    @cached_property
    def rows(self) -> int | None:
        """Of the states that beams reorder, if those agree."""
        rows = {value.shape[0] for value in self.values if value.storage.state.beams is not None}
        return rows.pop() if len(rows) == 1 else None

    def grown_to(self, shapes: list[Shape]) -> Snapshot:
        """With more positions in the same buffers."""
        grown = Snapshot(())
        grown.__dict__ |= self.__dict__ | {"shapes": shapes, "_is_behind": True, "origin": grown.origin}
        return grown


class States:
    """The methods that take a number change that one value, in one step."""

    def __init__(self, device: Device, states: Sequence[State], types: Sequence[DType], in_place: set[int]) -> None:
        self.device, self.types = device, types
        growths = np.linspace(*_GROWTH, len(states)).tolist()
        self.now = Snapshot([Value(Storage(x, types[n], n in in_place, growths[n])) for n, x in enumerate(states)])
        self._undo: tuple[Snapshot, Sequence[Copy]] | None = None

    @property
    def values(self) -> Sequence[Value]:
        return self.now.values

    def _set(self, number: int, value: Value) -> None:
        self.now = Snapshot([*self.values[:number], value, *self.values[number + 1 :]], self.now.origin)

    # The transaction

    def undo_unless_committed(self, copies: Sequence[Copy]) -> None:
        """Call it before overwriting the present values. The copies bring them back."""
        self._undo = self.now, copies

    def commit(self, snapshot: Snapshot) -> None:
        self.now = snapshot
        self._undo = None

    def roll_back(self) -> None:
        """Undoes what a call that failed has overwritten. It must come before any other use of the values."""
        if self._undo is not None:
            with self.device.lock:
                for copy in self._undo[1] if self._undo[0] is self.now else ():
                    copy.enqueue(self.device)
            self._undo = None

    # Changes that no call can observe

    def renew(self, shapes: Mapping[int, Shape]) -> None:
        """Gives these states, if fresh, room for initial values. An empty cache keeps its buffer until `make_room`."""
        values = list(self.values)
        for n, shape in shapes.items():
            if (old := values[n]).is_fresh:
                values[n] = value = Value(old.storage, shape, old.buffer, old.room, old.spare)
                if old.buffer is None or (0 not in shape and not value.size <= old.room <= _most_room(value.size)):
                    values[n] = value.in_buffer(self.device.allocate(value.size))
        self.now = Snapshot(values, self.now.origin)

    def clear(self, numbers: Collection[int]) -> None:
        """For the states with no initial value, which are zeros while they are fresh."""
        self.renew({n: self.values[n].storage.state.type.first_shape for n in numbers})
        for value in map(self.values.__getitem__, numbers):
            if value.is_fresh and value.size:
                self.device.keep_order()
                cl.enqueue_copy(self.device.queue, value.buffer, np.zeros(value.size, np.uint8))

    def roomy(self, value: Value, size: int) -> Buffer:
        room = min(max(int(size * value.storage.growth), LEAST_ROOM), self.device.largest_buffer)
        return self.device.allocate(max(size, room))

    def make_room(self, number: int, size: int) -> None:
        """Lets a cache grow to `size` bytes. One that starts anew also gives back what a longer conversation took."""
        value = self.values[number]
        if size > value.room or (value.is_fresh and value.room > _most_room(size)):
            buffer = self.roomy(value, max(size, value.size))
            if value.size and value.buffer:
                Copy(buffer, value.buffer, value.size).enqueue(self.device)
            self._set(number, value.in_buffer(buffer))

    def make_spare(self, number: int, size: int) -> None:
        value = self.values[number]
        if value.spare is None or not size <= value.spare.size <= _most_room(size):
            is_cache = value.storage.state.axis is not None
            self._set(number, value._replace(spare=self.roomy(value, size) if is_cache else self.device.allocate(size)))

    def store_as(self, types: Sequence[DType]) -> None:
        """Converts the values for a model that has been widened."""
        for n, (value, dtype) in enumerate(zip(self.values, types, strict=True)):
            if value.storage.dtype is not dtype:
                storage = replace(value.storage, dtype=dtype)
                self._set(n, Value(storage) if value.is_fresh else self._uploaded(storage, self.read(n)))
        self.types = types

    # What users do

    def reset(self, numbers: Sequence[int]) -> None:
        self.commit(Snapshot([x._replace(is_fresh=True) if n in numbers else x for n, x in enumerate(self.values)]))

    def read(self, number: int) -> np.ndarray:
        """A copy. A state that was reset is zeros, or empty, as in the plugins."""
        value = self.values[number]
        type_ = value.storage.state.type
        if value.is_fresh or not value.size:
            return np.zeros(type_.first_shape if value.is_fresh else value.shape, type_.number_type)
        stored = np.empty(value.size, np.uint8)
        with self.device.lock:
            self.device.keep_order()
            cl.enqueue_copy(self.device.queue, stored, value.buffer)
        return value.storage.decoded(stored, value.shape)

    def write(self, number: int, numbers: np.ndarray) -> None:
        self._set(number, self._uploaded(self.values[number].storage, numbers))

    def _uploaded(self, storage: Storage, numbers: np.ndarray) -> Value:
        with self.device.lock:
            return Value(storage, numbers.shape, is_fresh=False).in_buffer(self.device.upload(storage.encoded(numbers)))


def _most_room(size: int) -> int:
    return max(int(size * _GROWTH[1]), LEAST_ROOM)
