"""The states of one instance, in device memory. `program/states.py` has their layout.

A call makes a new snapshot of the values, and `commit` makes that the instance's in one assignment. Until then the
old values stay whole: appends lie behind them, other results go to spare buffers, and a reordering can be undone.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.scratch import DeviceBuffer

LEAST_ROOM = 64 * 1024  # bytes
_GROWTH = (1.5, 2.0)  # each cache takes another factor in this range, so that they don't all move in one call


class StateValue(NamedTuple):
    """What one state holds, and where.

    - A full buffer is replaced by one that is larger by the factor `growth`.
    - A state that `is_fresh` has been reset, and gets its initial value in the next call.
    - A call writes the next value of a state that it replaces to `spare`, and saves the rows that it reorders in
      `saved`.
    - A window's buffer starts with `dropped` positions that are no longer part of its `shape`.
    - `common[i, j]` is how many of the buffer's first positions the rows i and j of a cache are known to share.
    """

    state: State
    growth: float
    shape: Dims = ()
    buffer: DeviceBuffer | None = None
    room: int = 0
    spare: DeviceBuffer | None = None
    common: np.ndarray | None = None
    is_fresh: bool = True
    saved: DeviceBuffer | None = None
    dropped: int = 0

    @property
    def length(self) -> int:
        """The positions in the buffer. A state that doesn't grow in place has its rows outermost, and counts as one."""
        return self.dropped + self.shape[self.state.axis or 0] if self.state.is_in_place else 1

    @property
    def size(self) -> int:
        """The bytes up to the end of the value."""
        return self.state.bytes_for(self.shape) + self.start

    @property
    def start(self) -> int:
        """The bytes of the dropped positions."""
        return self.dropped and self.state.bytes_for(self.state.with_length(self.shape, self.dropped))

    def in_buffer(self, buffer: DeviceBuffer) -> StateValue:
        return self._replace(buffer=buffer, room=buffer.size)

    def cut_to(self, shape: Dims, dropped: int = 0) -> StateValue:
        """The cache with another run of its buffer's positions. Rows share nothing beyond the new end."""
        cut = self._replace(shape=shape, dropped=dropped)
        return cut if self.common is None else cut._replace(common=np.minimum(self.common, cut.length))


class BufferCopy(NamedTuple):
    """A copy of `size` bytes from one buffer to another."""

    to: DeviceBuffer
    origin: DeviceBuffer
    size: int
    to_offset: int = 0
    origin_offset: int = 0

    def enqueue(self, device: Device) -> None:
        device.keep_order()
        offsets = {"dst_offset": self.to_offset, "src_offset": self.origin_offset}
        cl.enqueue_copy(device.queue, self.to, self.origin, byte_count=self.size, **offsets)
        device.keep_order()


class Snapshot:
    """The values of all of an instance's states at one moment. It never changes.

    A decoding step changes only the shapes, and both sides of it are so quick that a loop over the caches would show.
    So the lists that a call reads are kept, and `values` is brought up to date only when it is asked for.
    States that are replaced also swap their buffers in each step, so `turns` may have this arrangement and the next.
    """

    def __init__(self, values: Sequence[StateValue], origin: object = None) -> None:
        self._values, self._is_behind = values, False
        self.origin = origin or object()  # the same for snapshots that no call can tell apart
        self.turns: tuple[Snapshot, Snapshot] | None = None
        self.shapes, self.dropped = [value.shape for value in values], [value.dropped for value in values]

    @property
    def values(self) -> Sequence[StateValue]:
        if self._is_behind:
            self._values = [
                value._replace(shape=shape, dropped=dropped)
                for value, shape, dropped in zip(self._values, self.shapes, self.dropped, strict=True)
            ]
            self._is_behind = False
        return self._values

    @cached_property
    def has_fresh(self) -> bool:
        return any(value.is_fresh for value in self._values)

    @cached_property
    def has_shared_rows(self) -> bool:
        return any(value.common is not None for value in self._values)

    @cached_property
    def rooms(self) -> list[int]:
        return [value.room for value in self._values]

    @cached_property
    def spares(self) -> list[int]:
        return [value.spare.size if value.spare else -1 for value in self._values]

    @cached_property
    def buffers(self) -> list[weakref.ref[DeviceBuffer] | None]:
        return [own and weakref.ref(own) for value in self._values for own in (value.buffer, value.spare)]

    @cached_property
    def rows(self) -> int | None:
        """The number of rows of the states that beams reorder, or None if those differ."""
        rows = {value.shape[0] for value in self.values if value.state.beams is not None}
        return rows.pop() if len(rows) == 1 else None

    def grown_to(self, shapes: list[Dims], dropped: list[int]) -> Snapshot:
        """A snapshot with other positions in the same buffers."""
        grown = Snapshot(())
        changed = {"shapes": shapes, "dropped": dropped, "_is_behind": True, "origin": grown.origin}
        grown.__dict__ |= self.__dict__ | changed
        return grown

    def swapped(self, shapes: list[Dims], dropped: list[int]) -> Snapshot:
        """As `grown_to`, in the next of the `turns`."""
        assert self.turns is not None
        now, following = self.turns
        (swapped := following.grown_to(shapes, dropped)).turns = following, now
        return swapped

    def filled(self) -> Snapshot:
        """Computes the lists that a call reads, so that the snapshots which grow from this one share them."""
        _ = self.has_fresh, self.has_shared_rows, self.rooms, self.spares, self.buffers, self.rows
        return self


class States:
    """An instance's current snapshot, `now`. The methods that take a number change that one value, in one step."""

    def __init__(self, device: Device, records: Sequence[State]) -> None:
        self.device, self.records = device, records
        self.now = Snapshot([*map(StateValue, records, np.linspace(*_GROWTH, len(records)).tolist())])
        self._undo: tuple[Snapshot, Sequence[BufferCopy]] | None = None

    @property
    def values(self) -> Sequence[StateValue]:
        return self.now.values

    def _set(self, number: int, value: StateValue) -> None:
        self.now = Snapshot([*self.values[:number], value, *self.values[number + 1 :]], self.now.origin)

    # The transaction

    def undo_unless_committed(self, copies: Sequence[BufferCopy]) -> None:
        """Notes the copies that bring the present values back. Call it before overwriting those."""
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

    def renew(self, shapes: Mapping[int, Dims]) -> None:
        """Gives these states, if fresh, room for initial values. An empty cache keeps its buffer until `make_room`."""
        values = list(self.values)
        for n, shape in shapes.items():
            if (old := values[n]).is_fresh:
                values[n] = value = StateValue(old.state, old.growth, shape, old.buffer, old.room, old.spare)
                if old.buffer is None or (0 not in shape and not value.size <= old.room <= _most_room(value.size)):
                    values[n] = value.in_buffer(self.device.allocate(value.size))
        self.now = Snapshot(values, self.now.origin)

    def clear(self, numbers: Collection[int]) -> None:
        """Fills these states with zeros if they are fresh. That is the start of a state with no initial value."""
        self.renew({n: self.values[n].state.type.first_shape for n in numbers})
        for value in map(self.values.__getitem__, numbers):
            if value.is_fresh and value.size:
                self.device.keep_order()
                cl.enqueue_copy(self.device.queue, value.buffer, np.zeros(value.size, np.uint8))

    def roomy(self, value: StateValue, size: int) -> DeviceBuffer:
        room = min(max(int(size * value.growth), LEAST_ROOM), self.device.largest_buffer)
        return self.device.allocate(max(size, room))

    def make_room(self, number: int, size: int) -> None:
        """Lets a cache grow to `size` bytes. One that starts anew also gives back what a longer conversation took."""
        value = self.values[number]
        if size > value.room or (value.is_fresh and value.room > _most_room(size)):
            buffer = self.roomy(value, max(size, value.size))
            if value.size and value.buffer:
                BufferCopy(buffer, value.buffer, value.size).enqueue(self.device)
            self._set(number, value.in_buffer(buffer))

    def compact(self, number: int, size: int) -> None:
        """Moves a window to the start of a new buffer. In the old one, the next call would end at `size` bytes."""
        value = self.values[number]
        buffer = self.roomy(value, max(size, value.size) - value.start)
        if value.size > value.start and value.buffer:
            BufferCopy(buffer, value.buffer, value.size - value.start, 0, value.start).enqueue(self.device)
        common = None if value.common is None else np.maximum(value.common - value.dropped, 0)
        self._set(number, value.in_buffer(buffer)._replace(dropped=0, common=common))

    def make_spare(self, number: int, size: int) -> None:
        value = self.values[number]
        if value.spare is None or not size <= value.spare.size <= _most_room(size):
            is_cache = value.state.axis is not None
            self._set(number, value._replace(spare=self.roomy(value, size) if is_cache else self.device.allocate(size)))

    def store_as(self, records: Sequence[State]) -> None:
        """Converts the values for a model that has been widened."""
        for n, (value, state) in enumerate(zip(self.values, records, strict=True)):
            if value.state.dtype is not state.dtype:
                blank = StateValue(state, value.growth)
                self._set(n, blank if value.is_fresh else self._uploaded(blank, self.read(n)))
        self.records = records

    # What users do

    def reset(self, numbers: Sequence[int]) -> None:
        self.commit(Snapshot([x._replace(is_fresh=True) if n in numbers else x for n, x in enumerate(self.values)]))

    def read(self, number: int) -> np.ndarray:
        """A copy of a state's value. One that was reset is zeros, or empty, as in the plugins."""
        value = self.values[number]
        type_ = value.state.type
        if value.is_fresh or value.size == value.start:
            return np.zeros(type_.first_shape if value.is_fresh else value.shape, type_.numpy_type)
        stored = np.empty(value.size - value.start, np.uint8)
        with self.device.lock:
            self.device.keep_order()
            cl.enqueue_copy(self.device.queue, stored, value.buffer, src_offset=value.start)
        return value.state.decoded(stored, value.shape)

    def write(self, number: int, numbers: np.ndarray) -> None:
        self._set(number, self._uploaded(self.values[number], numbers))

    def replaced(self, snapshot: Snapshot, numbers: Mapping[int, np.ndarray]) -> Snapshot:
        """The snapshot with these values for some states."""
        if not numbers:
            return snapshot
        return Snapshot([self._uploaded(x, numbers[n]) if n in numbers else x for n, x in enumerate(snapshot.values)])

    def _uploaded(self, old: StateValue, numbers: np.ndarray) -> StateValue:
        with self.device.lock:
            buffer = self.device.upload(old.state.encoded(numbers))
        return StateValue(old.state, old.growth, numbers.shape, is_fresh=False).in_buffer(buffer)


def _most_room(size: int) -> int:
    return max(int(size * _GROWTH[1]), LEAST_ROOM)
