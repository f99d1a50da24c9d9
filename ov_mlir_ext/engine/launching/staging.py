"""Brings a call's sizes and its small inputs to the device in one copy. A copy costs about as much as a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.launching.arenas import Place, padded, starts_of
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.pinned import Pinned

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int32)


class StagingBuffer:
    """An arena on the device that holds a chain's table, each launch's list of sizes, and then each small input.

    `rooms` has the bytes for each of those inputs, and `sent` the sizes that the buffer will hold after its last copy.
    """

    def __init__(self, device: Device, lengths: Sequence[int], rooms: Mapping[int, int], table_bytes: int) -> None:
        starts = starts_of([*(length * _WORD.itemsize for length in lengths), *rooms.values()])
        starts = [start + padded(table_bytes) * bool(table_bytes) for start in starts]
        self.end_of_table, self.end_of_sizes, self.size = starts[0], starts[len(lengths)], starts[-1]
        self.device, self.rooms, self.buffer = device, rooms, device.allocate(self.size)
        self.size_lists = [Place(self.buffer, start) for start in starts[: len(lengths)]]
        self.inputs = {n: (self.buffer, start) for n, start in zip(rooms, starts[len(lengths) :], strict=False)}
        words = (
            start // _WORD.itemsize + n for start, length in zip(starts, lengths, strict=False) for n in range(length)
        )
        self.places = np.fromiter(words, np.intp)
        self.sent: Sequence[int] | None = ()

    def send_sizes(self, sizes: Sequence[int]) -> None:
        """Sends the sizes through a new buffer, for a call that nobody waits for and so can't borrow host memory."""
        if sizes != self.sent:
            self.sent, words = None, np.zeros(self.end_of_sizes // _WORD.itemsize, _WORD)
            words[self.places] = sizes
            cl.enqueue_copy(self.device.queue, self.buffer, self.device.constant(words), byte_count=words.nbytes)
            self.sent = sizes


class StagedCall:
    """One instance's copy of a staging buffer, in pinned memory. Another can fill its own while this one travels.

    The call's `notes` of f16's range come back into it.
    """

    def __init__(self, staging: StagingBuffer, note_bytes: int) -> None:
        self.notes = Pinned(staging.device).array((note_bytes,), _BYTE)
        self._staging, self._end = staging, 0

    @cached_property
    def _bytes(self) -> np.ndarray:
        """The pinned copy. Pinning waits for the queue, so it is put off until a call needs the memory."""
        return Pinned(self._staging.device).array((self._staging.size,), _BYTE)

    @cached_property
    def _words(self) -> np.ndarray:
        return self._bytes.view(_WORD)

    def put(self, number: int, source: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
        """Stages an input, and returns the copy, or None if the input has no room here."""
        size, staging = source.size * dtype.itemsize, self._staging
        if not 0 < size <= staging.rooms.get(number, 0):
            return None
        _, start = staging.inputs[number]
        copy: np.ndarray = np.ndarray(source.shape, dtype, self._bytes, start)
        copy[...] = source
        self._end = max(self._end, start + size)
        return copy

    def send(self, sizes: Sequence[int], table: np.ndarray | None, events: list[cl.Event]) -> None:
        staging = self._staging
        if self._end or sizes != staging.sent or table is not None:
            staging.sent, self._words[staging.places], start = None, sizes, staging.end_of_table
            if table is not None:
                self._bytes[: table.size], start = table, 0
            used, queue = self._bytes[start : self._end or staging.end_of_sizes], staging.device.queue
            events.append(cl.enqueue_copy(queue, staging.buffer, used, dst_offset=start, is_blocking=False))
            staging.sent, self._end = sizes, 0
