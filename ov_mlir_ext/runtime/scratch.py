"""Scratch memory, which all programs on one queue share, since their calls run one after the other."""

from __future__ import annotations

import weakref
from typing import Protocol

import pyopencl as cl

_HEADROOM = 1.5


class DeviceBuffer(cl.Buffer):  # type: ignore[misc]
    """A buffer that, unlike pyopencl's, can be referred to weakly.

    `prepared_for` marks who left it ready for a next call.
    """

    prepared_for: object = None


class Allocator(Protocol):
    largest_buffer: int

    def allocate(self, size: int) -> DeviceBuffer: ...


class Scratch:
    """Numbered buffers. Each lives only as long as the owner that made it so large, so others mustn't keep it alive."""

    def __init__(self, device: Allocator) -> None:
        self._device: Allocator = weakref.proxy(device)
        self._buffers = weakref.WeakValueDictionary[int, DeviceBuffer]()
        self._owned = weakref.WeakKeyDictionary[object, dict[int, DeviceBuffer]]()

    def take(self, slot: int, size: int, owner: object) -> DeviceBuffer:
        """The slot's buffer, with at least `size` bytes.

        A slot that has had to grow once gets headroom, since sizes that grow tend to keep growing.
        """
        current = self._buffers.get(slot)
        if current is None or current.size < size:
            roomy = max(size, min(int(current.size * _HEADROOM), self._device.largest_buffer)) if current else size
            current = self._device.allocate(roomy)
            for buffers in list(self._owned.values()):
                buffers.pop(slot, None)
            self._buffers[slot] = self._owned.setdefault(owner, {})[slot] = current
        current.prepared_for = None
        return current
