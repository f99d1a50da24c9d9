"""A program that is ready to run on one device."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from ctypes import c_size_t
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import InputError, MLIRError
from ov_mlir_ext.program.f16_range import ALL_WARPS, FEW_WARPS, NOTE_BYTES, overflowed, without_normal_values
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.device import CACHE_LINE, Bytes, Device
from ov_mlir_ext.runtime.dispatch import Dispatch
from ov_mlir_ext.runtime.memory_plan import assign_slots
from ov_mlir_ext.runtime.usm import UsmPointer

Data: TypeAlias = Bytes | cl.Buffer | UsmPointer
Shapes = tuple[tuple[int, ...], ...]


class WeightOutOfRangeError(MLIRError):
    """A launch of a watched program's setup has found a weight that f16 can't hold."""


@dataclass(frozen=True)
class Step:
    kernel: cl.Kernel
    inputs: tuple[int, ...]
    sizes: tuple[cl.Buffer, ...]
    outputs: tuple[int, ...]
    notes: tuple[cl.Buffer, np.uint32] | tuple[()]
    global_size: tuple[int]
    local_size: tuple[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """All that follows from one set of input shapes: buffer sizes, launch sizes and the memory plan."""

    output_shapes: Shapes
    byte_sizes: tuple[int, ...]
    steps: tuple[Step, ...]
    slots: dict[frozenset[int], tuple[dict[int, int], list[int]]]


def steps_of(
    device: Device, launches: Sequence[Launch], values: SizeValues, wide_index: bool, sample: int = FEW_WARPS
) -> tuple[Step, ...]:
    """The launches that have work at these sizes. It builds the others too, so that no later shape waits for
    a build.
    """
    kernels = device.build((launch.kernel for launch in launches), wide_index)
    return tuple(
        Step(
            kernels[launch.kernel],
            launch.inputs,
            (device.sizes(tuple(map(values, launch.sizes))),) if launch.sizes else (),
            launch.outputs,
            (device.upload(_blank_notes(launch)), np.uint32(sample)) if launch.kernel.notes else (),
            (groups * launch.kernel.group_size,),
            (launch.kernel.group_size,),
        )
        for launch in launches
        if (groups := values(launch.groups))
    )


def _blank_notes(launch: Launch) -> Bytes:
    return np.zeros(launch.kernel.notes * NOTE_BYTES, np.uint8)


def set_argument(kernel: cl.Kernel, position: int, memory: Data) -> None:
    if isinstance(memory, UsmPointer):
        memory.set_as_argument(kernel, position)
    else:
        kernel.set_arg(position, memory)


def _set_arguments(kernel: cl.Kernel, step: Step, buffers: Mapping[int, Data]) -> None:
    for position, memory in enumerate(
        [*[buffers[n] for n in step.inputs], *step.sizes, *[buffers[n] for n in step.outputs], *step.notes]
    ):
        set_argument(kernel, position, memory)


def enqueue_step(device: Device, step: Step, buffers: Mapping[int, Data]) -> cl.Event:
    device.keep_order()
    _set_arguments(step.kernel, step, buffers)
    return cl.enqueue_nd_range_kernel(device.queue, step.kernel, step.global_size, step.local_size)


def constants_in_turn(
    program: Program, device: Device, constants: Mapping[int, Data], wanted: frozenset[int]
) -> Iterator[tuple[int, Data]]:
    """Runs `setup`, and yields each `wanted` buffer when it is ready. It keeps none longer than `setup` needs it."""
    spelled = {n: np.frombuffer(b.data, np.uint8) for n, b in enumerate(program.buffers) if b.data is not None}
    sources, values = {**constants, **spelled}, SizeValues({})
    last_use = {buffer: n for n, launch in enumerate(program.setup) for buffer in (*launch.inputs, launch.output)}
    buffers: dict[int, cl.Buffer] = {}
    is_wide = any(values(program.buffers[n].elements) > NARROW_INDEX_LIMIT for n in {*last_use, *wanted})
    device.build((launch.kernel for launch in program.setup), is_wide)
    for position, launch in enumerate(program.setup):
        buffers |= {n: _on_device(device, sources[n], n in wanted) for n in launch.inputs if n not in buffers}
        buffers[launch.output] = device.allocate(program.byte_size(launch.output, values))
        with device.lock:
            for step in steps_of(device, [launch], values, is_wide, ALL_WARPS):
                enqueue_step(device, step, buffers).wait()
                for buffer in step.notes[:1]:
                    cl.enqueue_copy(device.queue, notes := _blank_notes(launch), buffer)
                    if overflowed(notes) or without_normal_values(notes):
                        raise WeightOutOfRangeError
        for n in (n for n in {*launch.inputs, launch.output} if last_use[n] == position):
            if n in wanted:
                yield n, buffers[n]
            del buffers[n]
    yield from ((n, sources[n]) for n in sorted(wanted - last_use.keys()))


def prepare_constants(
    program: Program, device: Device, constants: Mapping[int, Data], wanted: frozenset[int]
) -> dict[int, cl.Buffer]:
    return {n: _on_device(device, data) for n, data in constants_in_turn(program, device, constants, wanted)}


def _on_device(device: Device, data: Data, is_kept: bool = True) -> cl.Buffer:
    """What is kept must be a copy, since the user may change or unmap the model's own memory later."""
    if not isinstance(data, np.ndarray):
        return data
    if device.shares_host_memory and not is_kept and data.size and data.ctypes.data % CACHE_LINE == 0:
        return cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=data)
    return device.upload(data)


def _plan(program: Program, device: Device, shapes: Shapes) -> Plan:
    interface = program.interface
    values = interface.bind(shapes)
    return Plan(
        output_shapes=tuple(tuple(map(values, port.shape)) for port in interface.outputs),
        byte_sizes=tuple(program.byte_size(n, values) for n in range(len(program.buffers))),
        steps=steps_of(device, program.launches, values, program.needs_wide_index(values)),
        slots={},
    )


class _Binding:
    """A kernel object for each launch, with its arguments set. A repeated shape then sets only the caller's buffers."""

    def __init__(self) -> None:
        self.state: object = None  # all that the other arguments depend on
        self.launches: list[Dispatch] = []
        self._given: list[tuple[cl.Kernel, int, int]] = []
        self._kernels: dict[tuple[int, int], cl.Kernel] = {}

    def set_all(self, device: Device, plan: Plan, buffers: Mapping[int, Data], given: Collection[int]) -> None:
        self.state, self.launches, self._given = None, [], []
        for step in plan.steps:
            if (key := (step.outputs[0], step.kernel.int_ptr)) not in self._kernels:
                self._kernels[key] = device.copy_of(step.kernel)
            kernel, numbers = self._kernels[key], [*step.inputs, *[-1] * len(step.sizes), *step.outputs]
            _set_arguments(kernel, step, buffers)
            self.launches.append(Dispatch(device.queue, kernel, c_size_t(*step.global_size), *step.local_size))
            self._given += [(kernel, position, n) for position, n in enumerate(numbers) if n in given]

    def set_given(self, buffers: Mapping[int, Data]) -> None:
        for kernel, position, n in self._given:
            set_argument(kernel, position, buffers[n])


class Executable:
    """Safe to call from several threads. Host data goes through scratch memory; buffers are used in place."""

    def __init__(self, program: Program, device: Device, constants: Mapping[int, Data]) -> None:
        self.program, self.device = program, device
        self._resident = prepare_constants(program, device, constants, program.resident)
        self._read = {n for launch in program.launches for n in launch.inputs} - program.resident
        self._read_inputs = sorted(self._read.intersection(range(len(program.interface.inputs))))
        self.plan = lru_cache(maxsize=64)(partial(_plan, program, device))
        self._binding = _Binding()

    def run(
        self, plan: Plan, inputs: Sequence[Data | None], outputs: Sequence[Data], wait_for: Sequence[cl.Event] = ()
    ) -> list[cl.Event]:
        """Enqueues all. The results are there once the last event completes; the events keep host data alive."""
        device, program = self.device, self.program
        ports = {n: data for n in self._read_inputs if (data := inputs[n]) is not None}
        ports.update(zip(program.outputs, outputs, strict=True))
        buffers = {n: data for n, data in ports.items() if not isinstance(data, np.ndarray)}
        for n, buffer in buffers.items():
            if buffer.size < plan.byte_sizes[n]:
                raise InputError(f"a device buffer has {buffer.size} bytes, but its tensor needs {plan.byte_sizes[n]}")
        handles = [buffer.int_ptr for buffer in buffers.values()]
        if any(handles.count(buffers[n].int_ptr) > 1 for n in program.outputs if n in buffers):
            raise InputError("an output's device buffer is also another output, or an input")
        copies = [
            (n, data[: plan.byte_sizes[n]]) for n, data in ports.items() if isinstance(data, np.ndarray) and data.size
        ]
        with device.lock:
            slots, scratch = self._bind(plan, buffers)
            if wait_for:
                cl.enqueue_barrier(device.queue, wait_for=list(wait_for))
            events = [self._copy(scratch[slots[n]], data) for n, data in copies if n < len(inputs)]
            for launch in self._binding.launches:
                device.keep_order()
                if device.has_profiling or launch is self._binding.launches[-1]:
                    events.append(launch.with_event())
                else:
                    launch.without_event()
            events += [self._copy(data, scratch[slots[n]]) for n, data in copies if n >= len(inputs)]
        return events

    def _bind(self, plan: Plan, buffers: Mapping[int, Data]) -> tuple[Mapping[int, int], Sequence[cl.Buffer]]:
        """Sets the kernels' arguments. Returns the buffers' slots, and those must be kept until it has launched."""
        device, binding, given = self.device, self._binding, frozenset(buffers)
        slots, capacities = self._slots(plan, given)
        scratch = [device.scratch.take(slot, size, self) for slot, size in enumerate(capacities)]
        if binding.state == (state := (plan, given, [*map(weakref.ref, scratch)])):
            binding.set_given(buffers)
        else:
            placed = {n: scratch[slot] for n, slot in slots.items()}
            binding.set_all(device, plan, {**buffers, **self._resident, **placed}, given)
            binding.state = state
        return slots, scratch

    def _copy(self, destination: Data, source: Data) -> cl.Event:
        self.device.keep_order()
        return cl.enqueue_copy(self.device.queue, destination, source, is_blocking=False)

    def _slots(self, plan: Plan, given: frozenset[int]) -> tuple[dict[int, int], list[int]]:
        if given not in plan.slots:
            needed = {*self._read, *(launch.output for launch in self.program.launches)} - given
            sizes = {n: plan.byte_sizes[n] for n in needed}
            plan.slots[given] = assign_slots(self.program.launches, sizes, self.program.outputs)
        return plan.slots[given]
