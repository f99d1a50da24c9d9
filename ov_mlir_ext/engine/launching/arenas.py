"""Packs a program's tensors into a few large buffers, the arenas. A kernel then gets offsets in place of most buffers.

On NVIDIA's driver, each buffer argument adds about 5% to the host's time for a launch, and a number adds nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from ov_mlir_ext.engine.spec import BoundFunction
from ov_mlir_ext.program.chains import MOST_BUFFERS, ChainKernel
from ov_mlir_ext.program.kernel import ARENA_UNIT, Kernel
from ov_mlir_ext.program.program import Chain, Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide
from ov_mlir_ext.runtime.device import Device, DeviceMemory

LARGEST_SMALL_INPUT = 16 * 1024  # bytes
_MOST_SMALL_INPUTS = 8


class Place(NamedTuple):
    memory: DeviceMemory
    offset: int = 0  # bytes


def padded(size: int) -> int:
    return max(-(-size // ARENA_UNIT), 1) * ARENA_UNIT


def starts_of(sizes: Iterable[int]) -> list[int]:
    """The offsets of tensors that lie one behind the other, and then their end."""
    return list(accumulate(map(padded, sizes), initial=0))


class PlacedChain(NamedTuple):
    """A chain, cut into segments that each need no more buffers than its kernel takes.

    `segments` has the segment of each phase, and `buffers`, for each segment, the position of each of
    `Placement.homes` among the kernel's arguments.
    """

    chain: Chain
    kernel: ChainKernel
    segments: list[int]
    buffers: list[dict[Hashable, int]]


class Placement:
    """Which buffers of a program lie in an arena. Weights that one buffer can't hold each get their own."""

    def __init__(self, function: BoundFunction, program: Program, device: Device) -> None:
        self.function, self.program, self.device = function, program, device
        self.launches = [launch for launch in program.launches if launch.groups is not ZERO]
        read = {n for launch in self.launches for n in launch.inputs}
        self.inputs = [(argument, n) for argument, n in function.inputs if argument in read]
        self.inner = {n for launch in self.launches for n in launch.outputs}.difference(program.outputs)
        small = [n for n, _ in self.inputs if self.bytes_of(n).factor <= LARGEST_SMALL_INPUT][:_MOST_SMALL_INPUTS]
        self.small_inputs = {n: min(int(self.bytes_of(n).bounds[1]), LARGEST_SMALL_INPUT) for n in small}
        self.weight_bytes = {n: program.byte_size(n, SizeValues({})) for n in sorted(program.weights)}
        own = {n: size for n, size in self.weight_bytes.items() if n not in function.shared}
        fits = starts_of(own.values())[-1] <= device.largest_buffer
        # In memory that the host shares, a repacked weight stays where it was made.
        self.packed_weights = own if fits and not device.shares_host_memory else {}

    def bytes_of(self, buffer: int) -> Expr:
        described = self.program.buffers[buffer]
        return ceil_divide(described.elements * max(described.dtype.bits, 8), 8)

    @cached_property
    def homes(self) -> dict[int, Hashable]:
        """A name for the device buffer that holds each of the program's. A cache and its new value share one."""
        homes: dict[int, Hashable] = {n: n for launch in self.launches for n in launch.inputs + launch.outputs}
        homes |= dict.fromkeys(self.inner, "scratch") | dict.fromkeys(self.packed_weights, "weights")
        caches = (state for state in self.program.states if state.is_in_place)
        return homes | {self.program.outputs[x.result]: x.argument for x in caches if x.result is not None}

    @cached_property
    def chains(self) -> list[PlacedChain]:
        return [_in_segments(chain, self.homes) for chain in self.program.chains]

    def kernel_of(self, launch: Launch, packs_scratch: bool = True) -> Kernel:
        """The launch's kernel, with offsets for the tensors that lie in arenas.

        It gets the scratch arena twice, so that the driver's compiler still knows which of its pointers only read.
        """

        def arena(n: int, access: str) -> Hashable | None:
            if n in self.inner:
                return access if packs_scratch else None
            if n in self.weight_bytes:
                return "weights" if n in self.packed_weights else None
            return n if n in self.small_inputs else None  # staged, unless it is large or on the device

        names = [*(arena(n, "read") for n in launch.inputs), *["sizes"] * bool(launch.sizes)]
        names += [arena(n, "written") for n in launch.outputs]
        names += ["written" if packs_scratch else "notes"] * bool(launch.kernel.notes)
        distinct = [name for name in dict.fromkeys(names) if name is not None]
        return _in_arenas(launch.kernel, tuple(None if name is None else distinct.index(name) for name in names))


def _in_segments(chain: Chain, homes: dict[int, Hashable]) -> PlacedChain:
    always: dict[Hashable, int] = {"table": 0, "scratch": 1}
    segments, buffers = [], [always.copy()]
    for phase in chain.phases:
        own = [homes[n] for n in phase.launch.inputs + phase.launch.outputs]
        if len({*buffers[-1], *own}) > MOST_BUFFERS:
            buffers.append(always.copy())
        for name in own:
            buffers[-1].setdefault(name, len(buffers[-1]))
        segments.append(len(buffers) - 1)
    return PlacedChain(chain, replace(chain.kernel, buffers=max(map(len, buffers))), segments, buffers)


@lru_cache(maxsize=1024)
def _in_arenas(kernel: Kernel, arenas: tuple[int | None, ...]) -> Kernel:
    return replace(kernel, arenas=arenas)


def kernels_of(placements: Sequence[Placement]) -> list[Kernel]:
    setup = (
        launch.kernel for placement in placements for launch in placement.program.setup if launch.groups is not ZERO
    )
    chains = (chain.kernel for own in placements for chain in own.chains)  # first, since they take longest to build
    plain = (own.kernel_of(launch) for own in placements for launch in own.launches)
    return list(dict.fromkeys([*chains, *setup, *plain]))
