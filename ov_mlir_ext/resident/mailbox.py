"""Brings a call's sizes and its small inputs to the device in one copy. A copy costs about as much as a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.resident.arenas import Place, starts_of
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.pinned import Pinned

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int32)


class Mailbox:
    """An arena that holds each list of sizes, and then each input in `rooms`."""

    def __init__(self, device: Device, lengths: Sequence[int], rooms: Mapping[int, int]) -> None:
        starts = starts_of([*(length * _WORD.itemsize for length in lengths), *rooms.values()])
        self.size, self.end_of_sizes = starts[-1], starts[len(lengths)]
        self.device, self.rooms, self.buffer = device, rooms, device.allocate(self.size)
        self.size_lists = [Place(self.buffer, start) for start in starts[: len(lengths)]]
        self.inputs = {n: (self.buffer, start) for n, start in zip(rooms, starts[len(lengths) :], strict=False)}
        words = (
            start // _WORD.itemsize + n for start, length in zip(starts, lengths, strict=False) for n in range(length)
        )
        self.places = np.fromiter(words, np.intp)


class Letter:
    """One request's copy of a mailbox, in pinned memory. The next request can fill its own while this one travels.

    The call's `notes` of f16's range come back into it.
    """

    def __init__(self, mailbox: Mailbox, note_bytes: int) -> None:
        self.notes = Pinned(mailbox.device).array((note_bytes,), _BYTE)
        self._mailbox, self._bytes = mailbox, Pinned(mailbox.device).array((mailbox.size,), _BYTE)
        self._words, self._end = self._bytes.view(_WORD), mailbox.end_of_sizes

    def put(self, number: int, source: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
        """Returns the copy, or None if the input has no room here."""
        size, mailbox = source.size * dtype.itemsize, self._mailbox
        if size > mailbox.rooms.get(number, -1):
            return None
        _, start = mailbox.inputs[number]
        copy: np.ndarray = np.ndarray(source.shape, dtype, self._bytes, start)
        copy[...] = source
        self._end = max(self._end, start + size)
        return copy

    def send(self, sizes: Sequence[int], events: list[cl.Event]) -> None:
        mailbox = self._mailbox
        if self._end:
            self._words[mailbox.places] = sizes
            events.append(
                cl.enqueue_copy(mailbox.device.queue, mailbox.buffer, self._bytes[: self._end], is_blocking=False)
            )
        self._end = mailbox.end_of_sizes
