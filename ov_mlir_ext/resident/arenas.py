"""Packs a program's tensors into a few large buffers, the arenas. A kernel then gets offsets in place of most buffers.

On NVIDIA's driver, each buffer argument adds about 5% to the host's time for a launch, and a number adds nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.program import ARENA_UNIT, Kernel, Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide
from ov_mlir_ext.resident.description import Function
from ov_mlir_ext.runtime.device import Bytes, Device
from ov_mlir_ext.runtime.executable import Data

LARGEST_SMALL_INPUT = 16 * 1024  # bytes
_MOST_SMALL_INPUTS = 8


class Place(NamedTuple):
    memory: Data
    offset: int = 0  # bytes


def padded(size: int) -> int:
    return max(-(-size // ARENA_UNIT), 1) * ARENA_UNIT


def starts_of(sizes: Iterable[int]) -> list[int]:
    """The offsets of tensors that lie one behind the other, and then their end."""
    return list(accumulate(map(padded, sizes), initial=0))


class Layout:
    """Which buffers of a program lie in an arena. Weights that one buffer can't hold each get their own."""

    def __init__(self, function: Function, program: Program, device: Device) -> None:
        self.function, self.program, self.device = function, program, device
        self.launches = [launch for launch in program.launches if launch.groups is not ZERO]
        read = {n for launch in self.launches for n in launch.inputs}
        self.inputs = [(argument, n) for argument, n in function.inputs if argument in read]
        self.inner = {n for launch in self.launches for n in launch.outputs}.difference(program.outputs)
        small = [n for n, _ in self.inputs if self.bytes_of(n).factor <= LARGEST_SMALL_INPUT][:_MOST_SMALL_INPUTS]
        self.small_inputs = {n: min(int(self.bytes_of(n).bounds[1]), LARGEST_SMALL_INPUT) for n in small}
        self.weight_bytes = {n: program.byte_size(n, SizeValues({})) for n in sorted(program.resident)}
        fits = starts_of(self.weight_bytes.values())[-1] <= device.largest_buffer
        self.packs_weights = fits and not device.shares_host_memory  # there a repacked weight stays where it was made

    def bytes_of(self, buffer: int) -> Expr:
        described = self.program.buffers[buffer]
        return ceil_divide(described.elements * max(described.dtype.bits, 8), 8)

    def kernel_of(self, launch: Launch, packs_scratch: bool = True) -> Kernel:
        """It gets the scratch arena twice, so that the compiler still knows which of its pointers only read."""

        def arena(n: int, access: str) -> Hashable | None:
            if n in self.inner:
                return access if packs_scratch else None
            if n in self.weight_bytes:
                return "weights" if self.packs_weights else None
            return n if n in self.small_inputs else None  # in the mailbox, or elsewhere when it is large or remote

        names = [*(arena(n, "read") for n in launch.inputs), *["sizes"] * bool(launch.sizes)]
        names += [arena(n, "written") for n in launch.outputs]
        names += ["written" if packs_scratch else "notes"] * bool(launch.kernel.notes)
        distinct = [name for name in dict.fromkeys(names) if name is not None]
        return _in_arenas(launch.kernel, tuple(None if name is None else distinct.index(name) for name in names))


@lru_cache(maxsize=1024)
def _in_arenas(kernel: Kernel, arenas: tuple[int | None, ...]) -> Kernel:
    return replace(kernel, arenas=arenas)


def kernels_of(layouts: Sequence[Layout]) -> list[Kernel]:
    setup = (launch.kernel for layout in layouts for launch in layout.program.setup if launch.groups is not ZERO)
    return list(dict.fromkeys([*setup, *(own.kernel_of(launch) for own in layouts for launch in own.launches)]))


class Weights:
    """A program's weights on the device. `prepared` yields them one at a time, so few are there twice."""

    def __init__(self, layout: Layout, prepared: Iterable[tuple[int, Data]]) -> None:
        self.sizes, self._device = layout.weight_bytes, layout.device
        self._types = {n: layout.program.buffers[n].dtype for n in self.sizes}
        self._converted: tuple[int, np.ndarray] | None = None
        *starts, end = starts_of(self.sizes.values())
        arena = self._device.allocate(end) if layout.packs_weights else None
        self.places = {n: Place(arena, start) for n, start in zip(self.sizes, starts, strict=True) if arena}
        for n, data in prepared:
            if not arena:
                self.places[n] = Place(self._device.upload(data) if isinstance(data, np.ndarray) else data)
            elif (size := self.sizes[n]) and isinstance(data, np.ndarray):
                cl.enqueue_copy(self._device.queue, arena, data[:size], dst_offset=self.places[n].offset)
            elif size:
                cl.enqueue_copy(
                    self._device.queue, arena, data, dst_offset=self.places[n].offset, byte_count=size
                ).wait()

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
