"""How long a plain kernel takes to read some bytes once, which is the least that decoding can take."""

from __future__ import annotations

import statistics
from functools import cache

import numpy as np
import pyopencl as cl
from harness import profiling_device

_SOURCE = """
__kernel void read_all(__global const uint4* restrict data, ulong count, __global uint* out) {
  uint4 sum = 0;
  #pragma unroll 4
  for (ulong n = get_global_id(0); n < count; n += get_global_size(0)) sum ^= data[n];
  if ((sum.x ^ sum.y ^ sum.z ^ sum.w) == 0x12345678) *out = 1;
}"""
_GROUP, _SEVERAL_L2S = 256, 2**28


@cache
def _kernel() -> cl.Kernel:
    return cl.Program(profiling_device().context, _SOURCE).build().read_all


@cache
def _filled(size: int) -> cl.Buffer:
    return profiling_device().upload(np.resize(np.random.default_rng(0).integers(0, 256, 2**20, np.uint8), size))


def _read(size: int, loads_each: int) -> cl.Event:
    threads = -(-size // (16 * loads_each * _GROUP)) * _GROUP
    return _kernel()(profiling_device().queue, [threads], [_GROUP], _filled(size), np.uint64(size // 16), _filled(64))


def empty_the_cache() -> None:
    """Evicts the L2 cache by reading. Written lines would leave the cache during the next kernel, and slow it."""
    _read(_SEVERAL_L2S, 4)


@cache
def reading_time(size: int) -> float:
    """The milliseconds that it takes to read so many bytes from memory, with the best of a few grids."""

    def once(loads_each: int) -> float:
        empty_the_cache()
        (event := _read(size, loads_each)).wait()
        return (event.profile.end - event.profile.start) / 1e6

    return min(statistics.median(once(loads_each) for _ in range(9)) for loads_each in (1, 2, 4, 8, 16))
