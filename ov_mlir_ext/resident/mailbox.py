"""Brings a call's sizes and its small inputs to the device in one copy. A copy costs about as much as a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.pinned import Pinned

LARGEST_INPUT = 16 * 1024  # bytes
MOST_INPUTS = 8
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int32)


class Mailbox:
    """A device buffer, with a sub-buffer for each list of sizes and then one for each input in `rooms`."""

    def __init__(self, device: Device, lengths: Sequence[int], rooms: Mapping[int, int]) -> None:
        alignment = device.queue.device.mem_base_addr_align // 8
        needs = [*(length * _WORD.itemsize for length in lengths), *rooms.values()]
        sizes = [max(-(-need // alignment), 1) * alignment for need in needs]
        *starts, self.size = accumulate(sizes, initial=0)
        self.device, self.rooms, self.buffer = device, rooms, device.allocate(self.size)
        parts = [self.buffer.get_sub_region(start, size) for start, size in zip(starts, sizes, strict=True)]
        self.size_lists, self.inputs = parts[: len(lengths)], dict(zip(rooms, parts[len(lengths) :], strict=True))
        self.starts = dict(zip(rooms, starts[len(lengths) :], strict=True))
        self.end_of_sizes = sum(sizes[: len(lengths)])
        words = (
            start // _WORD.itemsize + n for start, length in zip(starts, lengths, strict=False) for n in range(length)
        )
        self.places = np.fromiter(words, np.intp)


class Letter:
    """One request's copy of a mailbox, in pinned memory. The next request can fill its own while this one travels."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._bytes = mailbox, Pinned(mailbox.device).array((mailbox.size,), _BYTE)
        self._words, self._end = self._bytes.view(_WORD), mailbox.end_of_sizes

    def put(self, number: int, source: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
        """Returns the copy, or None if the input has no room here."""
        size, mailbox = source.size * dtype.itemsize, self._mailbox
        if size > mailbox.rooms.get(number, -1):
            return None
        copy: np.ndarray = np.ndarray(source.shape, dtype, self._bytes, mailbox.starts[number])
        copy[...] = source
        self._end = max(self._end, mailbox.starts[number] + size)
        return copy

    def send(self, sizes: Sequence[int], events: list[cl.Event]) -> None:
        mailbox = self._mailbox
        if self._end:
            self._words[mailbox.places] = sizes
            events.append(
                cl.enqueue_copy(mailbox.device.queue, mailbox.buffer, self._bytes[: self._end], is_blocking=False)
            )
        self._end = mailbox.end_of_sizes
