"""The pools of a paged KV cache. Their owner says how many blocks they need, and which blocks to copy."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.states.values import BufferCopy, Snapshot, States, StateValue
from ov_mlir_ext.program.states import BLOCK_SIZE, Update
from ov_mlir_ext.runtime.device import Device

_FIRST_BYTES = 2**28  # of all pools together; they double from there
_ZERO = np.zeros(4, np.uint8)
_alive = weakref.WeakSet["Pools"]()


class Pools:
    """The paged states of one caller. They grow with the highest block in use, up to `most_blocks`."""

    def __init__(self, owners: Sequence[States], most_blocks: int) -> None:
        self.device, self.most_blocks, self.blocks = owners[0].device, most_blocks, 0
        self._pools = [(x, n) for x in owners for n, state in enumerate(x.records) if state.update is Update.PAGED]
        self.block_bytes = sum(_block_bytes(states.values[n]) for states, n in self._pools)
        _alive.add(self)

    def make_room(self, blocks: int) -> None:
        """Gives each pool at least so many blocks. Pools move one by one, so that little memory is held twice."""
        if blocks <= self.blocks:
            return
        blocks = max(blocks, min(max(2 * self.blocks, _FIRST_BYTES // self.block_bytes), self.most_blocks))
        device = self.device
        with device.lock:
            for states, n in self._pools:
                old, size = states.values[n], blocks * _block_bytes(states.values[n])
                if not old.is_fresh and old.size >= size:  # an interrupted call got this far
                    continue
                shape = old.state.with_length(old.state.type.first_shape, blocks * BLOCK_SIZE)
                buffer = device.allocate(size)
                cl.enqueue_fill_buffer(device.queue, buffer, _ZERO[: 1 if size % _ZERO.size else None], 0, size)
                if self.blocks and old.buffer:
                    BufferCopy(buffer, old.buffer, old.size).enqueue(device)
                device.queue.finish()
                new = old._replace(shape=shape, is_fresh=False).in_buffer(buffer)
                states.commit(Snapshot([*states.values[:n], new, *states.values[n + 1 :]]))
        self.blocks = blocks

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Gives each of these blocks what its source holds now, even if that is about to be overwritten too."""
        device = self.device
        at_risk = {source: n for n, source in enumerate(sources.keys() & set(sources.values()))}
        with device.lock:
            for value in (states.values[n] for states, n in self._pools):
                pool, size = value.buffer, _block_bytes(value)
                assert pool is not None
                saved = device.allocate(len(at_risk) * size) if at_risk else pool
                for source, place in at_risk.items():
                    BufferCopy(saved, pool, size, place * size, source * size).enqueue(device)
                for block, source in sources.items():
                    origin, place = (saved, at_risk[source]) if source in at_risk else (pool, source)
                    BufferCopy(pool, origin, size, block * size, place * size).enqueue(device)


def _block_bytes(value: StateValue) -> int:
    return value.state.bytes_for(value.state.with_length(value.state.type.first_shape, BLOCK_SIZE))


def promised_bytes(device: Device) -> int:
    """The memory that the device's pools may still take."""
    own = (pools for pools in list(_alive) if pools.device.queue.device == device.queue.device)
    return sum((pools.most_blocks - pools.blocks) * pools.block_bytes for pools in own)
