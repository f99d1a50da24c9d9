"""Brings a program's weights to the device, in the form that its kernels read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import MLIRError
from ov_mlir_ext.engine.launching.arenas import Place, Placement, starts_of
from ov_mlir_ext.engine.launching.single import SingleLaunch
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.f16_range import ALL_WARPS, overflowed, without_normal_values
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.device import CACHE_LINE, Bytes, Data, Device, DeviceMemory


class WeightOutOfRangeError(MLIRError):
    """A launch of a watched program's setup has found a weight that f16 can't hold."""


def weights_in_turn(
    program: Program, device: Device, constants: Mapping[int, Data], wanted: frozenset[int]
) -> Iterator[tuple[int, Data]]:
    """Runs `setup`, and yields each `wanted` buffer when it is ready. It keeps none longer than `setup` needs it."""
    spelled = {n: np.frombuffer(b.data, np.uint8) for n, b in enumerate(program.buffers) if b.data is not None}
    sources, values = {**constants, **spelled}, SizeValues({})
    last_use = {buffer: n for n, launch in enumerate(program.setup) for buffer in (*launch.inputs, launch.output)}
    buffers: dict[int, DeviceMemory] = {}
    is_wide = any(values(program.buffers[n].elements) > NARROW_INDEX_LIMIT for n in {*last_use, *wanted})
    device.build((launch.kernel for launch in program.setup if values(launch.groups)), is_wide)
    for position, launch in enumerate(program.setup):
        buffers |= {n: on_device(device, sources[n], n in wanted) for n in launch.inputs if n not in buffers}
        buffers[launch.output] = device.allocate(program.byte_size(launch.output, values))
        if values(launch.groups):
            single = SingleLaunch(device, launch, values, is_wide, ALL_WARPS)
            single.enqueue(buffers).wait()
            if overflowed(notes := single.notes()) or without_normal_values(notes):
                raise WeightOutOfRangeError
        for n in (n for n in {*launch.inputs, launch.output} if last_use[n] == position):
            if n in wanted:
                yield n, buffers[n]
            del buffers[n]
    yield from ((n, sources[n]) for n in sorted(wanted - last_use.keys()))


def on_device(device: Device, data: Data, is_kept: bool = True) -> DeviceMemory:
    """The data in device memory.

    Host data that `is_kept` is always copied, since the user may change or unmap the model's memory later.
    """
    if not isinstance(data, np.ndarray):
        return data
    if device.shares_host_memory and not is_kept and data.size and data.ctypes.data % CACHE_LINE == 0:
        return cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=data)
    return device.upload(data)


class Weights:
    """A program's weights on the device. `prepared` yields them one at a time, so few are there twice."""

    def __init__(self, placement: Placement, prepared: Iterable[tuple[int, Data]]) -> None:
        self.sizes, self._device, packed = placement.weight_bytes, placement.device, placement.packed_weights
        self._types = {n: placement.program.buffers[n].dtype for n in self.sizes}
        self._converted: tuple[int, np.ndarray] | None = None
        *starts, end = starts_of(packed.values())
        arena = self._device.allocate(end) if packed else None
        self.places = {n: Place(arena, start) for n, start in zip(packed, starts, strict=True)}
        for n, data in prepared:
            if n not in packed:
                self.places[n] = Place(on_device(self._device, data))
            elif (size := self.sizes[n]) and isinstance(data, np.ndarray):
                cl.enqueue_copy(self._device.queue, arena, data[:size], dst_offset=self.places[n].offset)
            elif size:
                offset = self.places[n].offset
                cl.enqueue_copy(self._device.queue, arena, data, dst_offset=offset, byte_count=size).wait()

    def read(self, number: int) -> Bytes:
        data, (memory, offset) = np.empty(self.sizes[number], np.uint8), self.places[number]
        if data.size:
            self._device.keep_order()
            cl.enqueue_copy(self._device.queue, data, memory, src_offset=offset)
        return data

    def convert_for(self, program: Program) -> None:
        """Turns f16 into bf16 where a widened program wants that. It works in place, since a large model wouldn't fit
        twice, and can be called again after an interruption.
        """
        for n, (memory, offset) in self.places.items():
            if self._types[n] is not (wanted := program.buffers[n].dtype) and self.sizes[n]:
                if self._converted is None or self._converted[0] != n:
                    halves = self.read(n).view(numpy_type(DType.F16))
                    self._converted = n, halves.astype(numpy_type(wanted)).view(np.uint8)
                cl.enqueue_copy(self._device.queue, memory, self._converted[1], dst_offset=offset)
                self._types[n] = wanted
        self._converted = None
