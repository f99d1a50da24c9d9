"""A command queue, with the kernels and scratch memory that all programs on it share."""

from __future__ import annotations

import hashlib
import math
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import ClassVar, TypeAlias

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from ov_mlir_ext.base import disk_cache
from ov_mlir_ext.base.errors import BuildError, DeviceError
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import WIDE_INDEX_OPTION
from ov_mlir_ext.runtime import bundled_pocl
from ov_mlir_ext.runtime.batches import in_batches, name_in_batch, source_of
from ov_mlir_ext.runtime.builders import builds_in_turn, built_by_helper, helpers_for, in_parallel, thread_count
from ov_mlir_ext.runtime.discovery import describe_device, is_pocl, label
from ov_mlir_ext.runtime.helpers import helpers_of
from ov_mlir_ext.runtime.scratch import DeviceBuffer, Scratch
from ov_mlir_ext.runtime.usm import UsmPointer

Bytes = npt.NDArray[np.uint8]
DeviceMemory: TypeAlias = cl.Buffer | UsmPointer
Data: TypeAlias = Bytes | DeviceMemory

CACHE_LINE = 64  # bytes
_SMALLEST_BUFFER = 64  # OpenCL has no empty buffers
_QUEUE_HINTS = {"cl_khr_priority_hints": 0x1096, "cl_khr_throttle_hints": 0x1097}  # and their property's key
_HINT_LEVELS = {"HIGH": 1, "LOW": 4}
_NVIDIAS_LARGEST_FILL = 2**31 - 1  # bytes; with more, clEnqueueFillBuffer faults and the context is lost


class Device:
    """An OpenCL queue, and what all programs on it share.

    Hold `lock` from taking scratch memory until the last command that uses it is enqueued.
    """

    _open: ClassVar[weakref.WeakValueDictionary[int, Device]] = weakref.WeakValueDictionary()
    _opening = threading.Lock()

    def __init__(self, queue: cl.CommandQueue) -> None:
        if bundled_pocl.would_crash(queue.device.platform.version):
            raise DeviceError("PoCL 3.0 would crash on this CPU: import ov_mlir_ext before the first call to pyopencl")
        self.queue, self.context, self.label = queue, queue.context, label(queue.device)
        self.identity = f"{self.label} {queue.device.version} {queue.device.driver_version}"
        self.info = describe_device(queue.device)
        self.is_in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.has_profiling = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self.lock = threading.RLock()
        self.largest_buffer: int = queue.device.max_mem_alloc_size
        self.largest_fill = _NVIDIAS_LARGEST_FILL if self.info.nvidia_capability else math.inf
        self._builds_in_batches = "cl_intel_device_attribute_query" in self.info.extensions and not self.info.is_cpu
        self._kernels: dict[tuple[Kernel, bool], cl.Kernel] = {}
        self._programs: dict[int, cl.Program] = {}  # on Intel's runtime, a kernel can't give its own back
        self._buffers = weakref.WeakValueDictionary[int, DeviceBuffer]()
        self.scratch = Scratch(self)

    @classmethod
    def of(cls, queue: cl.CommandQueue) -> Device:
        with cls._opening:
            device = cls._open.get(queue.int_ptr) or cls(queue)
            cls._open[queue.int_ptr] = device
            return device

    @cached_property
    def shares_host_memory(self) -> bool:
        """Whether kernels can use the host's memory at full speed, as on an integrated GPU."""
        return bool(self.queue.device.host_unified_memory)

    def is_misaligned(self, memory: object) -> bool:
        """Whether 2D block loads would misread it. Only a user's USM pointer can lie within a cache line."""
        has_block_loads = "cl_intel_subgroup_2d_block_io" in self.info.extensions
        return has_block_loads and isinstance(memory, UsmPointer) and memory.int_ptr % CACHE_LINE != 0

    def with_profiling(self) -> Device:
        """The same device, on a new queue that times its commands."""
        return self.on_new_queue(has_profiling=True)

    def on_new_queue(self, has_profiling: bool, priority: str = "MEDIUM", throttle: str = "MEDIUM") -> Device:
        """The same device, on a new queue.

        The levels are LOW, MEDIUM or HIGH. As in the GPU plugin, a driver that has no such hint isn't given it.
        """
        flags = cl.command_queue_properties.PROFILING_ENABLE if has_profiling else 0
        hints = [
            number
            for (extension, key), level in zip(_QUEUE_HINTS.items(), (priority, throttle), strict=True)
            if extension in self.info.extensions and level != "MEDIUM"
            for number in (key, _HINT_LEVELS[level])
        ]
        properties = [cl.queue_properties.PROPERTIES, flags, *hints] if hints else flags
        return Device.of(cl.CommandQueue(self.context, self.queue.device, properties))

    def binaries(self, kernels: Iterable[Kernel]) -> dict[str, bytes]:
        """The kernels' binaries, by their digests. Kernels that were built together share one."""
        programs = {kernel: self._programs[each.int_ptr] for kernel, each in self.build(kernels, False).items()}
        found = {program: self.binary_of(program) for program in set(programs.values())}
        return {kernel.digest: found[program] for kernel, program in programs.items()}

    def load_binaries(self, kernels: Iterable[Kernel], binaries: Mapping[str, bytes]) -> None:
        """Spares `build` the kernels whose binary is here. One that the driver refuses is built as usual."""
        built = cache(self._built)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            for kernel in kernels:
                if kernel.digest in binaries and (kernel, False) not in self._kernels:
                    with suppress(cl.Error):
                        self._keep(kernel, False, built(binaries[kernel.digest], kernel.options))

    def build(self, kernels: Iterable[Kernel], wide_index: bool) -> dict[Kernel, cl.Kernel]:
        """Builds without the lock, so that other models' calls go on meanwhile."""
        wanted = list(dict.fromkeys(kernels))
        if missing := [kernel for kernel in wanted if (kernel, wide_index) not in self._kernels]:
            batches = self._batches(missing, wide_index) if self._builds_in_batches else [[x] for x in missing]
            in_parallel(self.queue.device, partial(self._build, wide_index=wide_index), batches)
        return {kernel: self._kernels[kernel, wide_index] for kernel in wanted}

    def expect_builds(self, count: int) -> bool:
        """Starts the helpers that so many builds are worth, and tells whether there are any."""
        if helpers := helpers_for(self.queue.device, count):
            helpers_of(self.queue.device).grow_to(helpers)
        return bool(helpers)

    def start_building(self, kernels: Iterable[Kernel]) -> None:
        """Gives the kernels to any helpers that are running, so that `build` finds them done."""
        if not builds_in_turn(self.queue.device):
            return
        for kernel in kernels:
            source, options = kernel.source, _options(kernel, wide_index=False)
            key = self.identity, _digest(source), options
            if (kernel, False) not in self._kernels and not disk_cache.load("binaries", key):
                helpers_of(self.queue.device).start(source, options)

    def try_to_build(self, kernels: Iterable[Kernel], wide_index: bool) -> None:
        """Builds kernels up to one that fails, which raises when `build` is asked for it."""
        with suppress(BuildError):
            self.build(kernels, wide_index)

    def _batches(self, kernels: Sequence[Kernel], wide_index: bool) -> list[list[Kernel]]:
        """Loads the kernels that the disk cache has in some batch, and gives new batches for the others."""

        @cache
        def program_of(batch: str, options: str) -> cl.Program | None:
            binary = disk_cache.load("binaries", (self.identity, batch, options))
            return binary and self._built(binary, options)

        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            for kernel in kernels:
                if batch := disk_cache.load("batches", (self.identity, kernel.digest, wide_index)):
                    with suppress(cl.Error):
                        if program := program_of(batch, _options(kernel, wide_index)):
                            self._keep(kernel, wide_index, program)
        return in_batches([x for x in kernels if (x, wide_index) not in self._kernels], thread_count())

    def _build(self, batch: Sequence[Kernel], wide_index: bool) -> None:
        source = source_of(batch) if len(batch) > 1 else batch[0].source
        try:
            program = self.program(source, _options(batch[0], wide_index), batch[0].kind)
        except BuildError:
            if len(batch) == 1:
                raise
            for kernel in batch:  # which gives the log of the one that fails
                self._build([kernel], wide_index)
            return
        for kernel in batch:
            self._keep(kernel, wide_index, program)
        for kernel in batch if self._builds_in_batches else ():
            disk_cache.store("batches", (self.identity, kernel.digest, wide_index), _digest(source))

    def _keep(self, kernel: Kernel, wide_index: bool, program: cl.Program) -> None:
        is_in_a_batch = self._builds_in_batches and program.get_info(cl.program_info.NUM_KERNELS) > 1
        built = cl.Kernel(program, name_in_batch(kernel) if is_in_a_batch else kernel.kind)
        self._programs[built.int_ptr] = program
        if self._kernels.setdefault((kernel, wide_index), built) is not built:  # another thread was quicker
            del self._programs[built.int_ptr]

    def copy_of(self, built: cl.Kernel) -> cl.Kernel:
        """A new kernel object for the same code, whose arguments can be set independently."""
        return cl.Kernel(self._programs[built.int_ptr], built.function_name)

    def program(self, source: str, options: str, kind: str = "custom") -> cl.Program:
        """Builds a source through our disk cache of binaries.

        PoCL is left to its own cache, since it would compile again to give a binary.
        """
        key, has_binaries = (self.identity, _digest(source), options), not is_pocl(self.queue.device)
        if has_binaries and (binary := disk_cache.load("binaries", key)):
            with suppress(cl.Error):
                return self._built(binary, options)
        try:
            if not has_binaries:
                return self._built(source, options)
            binary = built_by_helper(self.queue.device, source, options)
            program = self._built(binary or source, options)
        except cl.Error as error:
            raise BuildError(f"a {kind} kernel failed to build on {self.label}:\n{error}") from None
        disk_cache.store("binaries", key, binary or self.binary_of(program))
        return program

    def _built(self, given: str | bytes, options: str) -> cl.Program:
        """Builds a source or a binary, by way of the inner class, which pyopencl's own cache leaves alone."""
        devices = [self.queue.device]
        inner = cl._cl._Program(self.context, *([given] if isinstance(given, str) else [devices, [given]]))
        return cl.Program(inner).build(options.split(), devices=devices)

    def binary_of(self, program: cl.Program) -> bytes:
        return bytes(program.get_info(cl.program_info.BINARIES)[program.devices.index(self.queue.device)])

    def allocate(self, size: int, flags: int = 0) -> DeviceBuffer:
        if size > self.largest_buffer:
            raise DeviceError(
                f"a buffer of {size} bytes is needed, but {self.label} allows at most {self.largest_buffer}"
            )
        buffer = DeviceBuffer(self.context, cl.mem_flags.READ_WRITE | flags, max(size, _SMALLEST_BUFFER))
        self._buffers[id(buffer)] = buffer
        return buffer

    @property
    def allocated_bytes(self) -> int:
        """The size of all buffers that we hold on this hardware, through any queue."""
        devices = [other for other in list(self._open.values()) if other.queue.device == self.queue.device]
        return sum(buffer.size for other in devices for buffer in list(other._buffers.values()))

    def upload(self, data: Bytes) -> DeviceBuffer:
        buffer = self.allocate(data.nbytes)
        if data.nbytes:
            cl.enqueue_copy(self.queue, buffer, data, is_blocking=True)
        return buffer

    def constant(self, data: np.ndarray) -> cl.Buffer:
        """A small buffer with this content. Unlike `upload`, it doesn't wait for the queue."""
        return cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def keep_order(self) -> None:
        """Makes the next command wait for all before it."""
        if not self.is_in_order:
            cl.enqueue_barrier(self.queue)


def _options(kernel: Kernel, wide_index: bool) -> str:
    return f"{kernel.options} {WIDE_INDEX_OPTION * wide_index}"


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
