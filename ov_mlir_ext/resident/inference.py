"""One request's calls: from its tensors and states, through the launches, to its results."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import DeviceError, RunError
from ov_mlir_ext.program.program import Launch
from ov_mlir_ext.resident.arenas import Place
from ov_mlir_ext.resident.description import Shape
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.loaded import Loaded
from ov_mlir_ext.resident.mailbox import Letter
from ov_mlir_ext.resident.runner import Plan, Runner
from ov_mlir_ext.resident.states import States, Value
from ov_mlir_ext.resident.tensors import Input, Output, Slot
from ov_mlir_ext.runtime.pinned import PIECE, Download

Reorder = tuple[list[Value], list[int]]


class Inference:
    """For one thread at a time. Host tensors pass through the device's scratch slots below 0, one for each port,
    unless the device shares the host's memory.
    """

    def __init__(self, loaded: Loaded, gpu: Gpu | None) -> None:
        description, self._device = loaded.description, loaded.device
        self.inputs = [Input(port, loaded.device, gpu) for port in description.inputs]
        self.outputs = self._of_kernels = [Output(port, loaded.device, gpu) for port in description.results]
        self.timed: list[tuple[Runner, Sequence[tuple[Launch, cl.Event]]]] = []
        self.seconds = self._started = 0.0
        self._step, *self._starts = loaded.runners
        self._letters = {runner: Letter(runner.mailbox) for runner in loaded.runners}
        self._events: list[cl.Event] = []
        self._arriving: dict[Output, Download] = {}
        self._description, self.states = description, loaded.new_states()
        self._sort_states()

    def use(self, states: States) -> None:
        """Later calls continue from these."""
        if states is not self.states:
            self.states = states
            self._sort_states()

    def _sort_states(self) -> None:
        description, values, step = self._description, self.states.values, self._description.step
        self._read = [values[n] for _, n in step.states]
        self._written = [(values[n], result) for n, result in step.written.items()]
        self._caches = [(value, result) for value, result in self._written if value.is_in_place]
        self._replaced = [(value, result) for value, result in self._written if not value.is_in_place]
        initialised = {n for start in description.starts for n in start.writes}
        self._zeros = [value for n, value in enumerate(values) if n not in initialised]
        self._beams: dict[int, list[Value]] = defaultdict(list)
        for value in values:
            if value.state.beams is not None:
                self._beams[value.state.beams].append(value)

    def start(self) -> None:
        """Enqueues a call. If it refuses the shapes, the states are as they were."""
        self._started, self.timed = time.perf_counter(), []
        try:
            shapes = [slot.current_shape() for slot in self.inputs]
            with self._device.lock:
                if self.states.has_fresh:
                    self._initialise(shapes)
                self._enqueue(shapes)
        except cl.Error as error:
            raise DeviceError(f"{self._device.label} failed: {error}") from None
        finally:
            for slot in self.inputs:
                slot.keep()

    @property
    def is_done(self) -> bool:
        return not self._events or self._events[-1].command_execution_status <= cl.command_execution_status.COMPLETE

    def finish(self) -> None:
        """Waits for the call in flight, if any, and brings its results into the user's tensors."""
        if not self._events:
            return
        events, self._events, arriving, self._arriving = self._events, [], self._arriving, {}
        try:
            for slot, download in arriving.items():
                slot.deliver(download)
            cl.wait_for_events(events[-1:] if self._device.is_in_order else events)
        except cl.Error as error:
            raise DeviceError(f"{self._device.label} failed: {error}") from None
        self.seconds = time.perf_counter() - self._started

    def results(self, is_shared: bool) -> list[np.ndarray]:
        """Finishes the call. A large result that isn't shared is copied while the rest of it arrives."""
        copies = {}
        try:
            for slot, download in self._arriving.items():
                if not is_shared and slot.tensor is None and slot.array.nbytes > PIECE:
                    copies[slot] = download.copy()
        except cl.Error as error:
            raise DeviceError(f"{self._device.label} failed: {error}") from None
        finally:
            self.finish()
        if is_shared:
            return [slot.on_host() for slot in self.outputs]
        return [copies[slot] if slot in copies else slot.on_host().copy() for slot in self.outputs]

    def _plan(self, runner: Runner, shapes: list[Shape], states: list[Shape]) -> Plan:
        try:
            return runner.plan([shapes[n] for _, n in runner.function.inputs] + states)
        except RunError as error:
            kept = f"; shapes of states: {_listed(dict.fromkeys(states))}" if states else ""
            raise RunError(f"{error} (input shapes: {_listed(shapes)}{kept})") from None

    def _initialise(self, shapes: list[Shape]) -> None:
        """They stay fresh until the call is accepted, so a refused one leaves nothing of its inputs in them."""
        states, values = self.states, self.states.values
        for value in self._zeros:
            if value.is_fresh:
                states.clear(value)
        for runner in self._starts:
            function = runner.function
            if not any(values[n].is_fresh for n in function.writes):
                continue
            plan = self._plan(runner, shapes, [values[n].shape for _, n in function.states])
            runner.prepare(plan)
            buffers = [
                states.renew(values[n], shape) if values[n].is_fresh else self._device.allocate(size)
                for n, shape, size in zip(function.writes, plan.shapes, plan.result_bytes, strict=True)
            ]
            if runner.launches:
                for number, buffer in zip(runner.program.outputs, buffers, strict=True):
                    runner.point(number, buffer)
                self._point_at_states(runner)
                self._feed(runner, plan, [])
                self.timed.append((runner, runner.launch()))

    def _enqueue(self, shapes: list[Shape]) -> None:
        runner, states = self._step, self.states
        reorders = self._reorders()
        rows = {value: len(order) for values, order in reorders for value in values}
        kept = [(rows[v], *v.shape[1:]) if v in rows else v.shape for v in self._read]
        plan = self._plan(runner, shapes, kept)
        for slot, shape in zip(self._of_kernels, plan.shapes, strict=False):
            slot.fit(shape)
        runner.prepare(plan)
        received = self._place_outputs(plan)
        for reorder in reorders:
            states.reorder(*reorder)
        sizes = plan.result_bytes
        for value, result in self._caches:
            if sizes[result] > value.room or value.is_fresh:
                states.make_room(value, sizes[result])
        for value, result in self._replaced:
            runner.point(runner.program.outputs[result], states.spare(value, sizes[result]))
        if runner.owner is not states.version:
            self._point_at_states(runner)
            for value, result in self._caches:
                runner.point(runner.program.outputs[result], value.buffer)
            runner.owner = states.version
        self._feed(runner, plan, [array for _, _, array in received])
        self.timed.append((runner, runner.launch()))
        self._receive(received)
        for value, _ in self._replaced:
            states.swap(value)
        for value, result in self._written:
            value.shape = plan.shapes[result]
        if states.has_fresh:
            states.has_fresh = False
            for value in states.values:
                value.is_fresh = False

    def _reorders(self) -> list[Reorder]:
        """The caches whose rows change in this call, with the new order."""
        found: list[Reorder] = []
        for number, values in self._beams.items():
            order = self.inputs[number].on_host().tolist()
            count, is_in_order = len(order), order == list(range(len(order)))
            moved: dict[int, list[Value]] = defaultdict(list)
            for value in values:
                if not is_in_order or value.shape[0] != count:
                    moved[value.shape[0] if value.size else -1].append(value)
            for rows, alike in moved.items():
                if rows >= 0 and not all(-rows <= row < rows for row in order):
                    port = self.inputs[number].port
                    raise RunError(f"the input {port} is {order}, but the cache has only {rows} rows")
                found.append((alike, [row % abs(rows) for row in order]))
        return found

    def _point_at_states(self, runner: Runner) -> None:
        for argument, n in runner.function.states:
            runner.point(argument, self.states.values[n].buffer)

    def _feed(self, runner: Runner, plan: Plan, results: Sequence[np.ndarray]) -> None:
        letter, device = self._letters[runner], self._device
        device.keep_order()
        for argument, n in runner.inputs:
            slot = self.inputs[n]
            if slot.memory is not None:
                runner.point_at_tensor(argument, slot.memory, slot.version)
                continue
            source = slot.on_host()
            if (copy := letter.put(argument, source, slot.dtype)) is not None:
                place = runner.mailbox.inputs[argument]
            elif device.shares_host_memory and not slot.is_borrowed and (buffer := slot.viewed(source, results)):
                place = Place(buffer)
                self._events.append(cl.enqueue_copy(device.queue, buffer, source, is_blocking=False))
            else:
                place = Place(buffer := self._staging(slot, -1 - n, source.size * slot.dtype.itemsize))
                copy = slot.pinned.send(source, slot.dtype, buffer, self._events)
            runner.keep_pointing(argument, place)
            slot.keep(copy)
        letter.send(plan.sizes, self._events)

    def _place_outputs(self, plan: Plan) -> list[tuple[Output, cl.Buffer, np.ndarray]]:
        """Returns the results that come to the host. So does one whose remote tensor is also another port's."""
        runner, received = self._step, []
        taken = {slot.memory.int_ptr for slot in self.inputs if slot.memory is not None}
        for n, slot in enumerate(self._of_kernels):
            if slot.memory is not None and slot.memory.int_ptr not in taken:
                taken.add(slot.memory.int_ptr)
                runner.point_at_tensor(runner.program.outputs[n], slot.memory, slot.version)
                continue
            own = slot.host_data if self._device.shares_host_memory and slot.tensor is not None else None
            others = (x for other in (*self.inputs, *self._of_kernels[:n]) if (x := other.host_data) is not None)
            if own is None or not (buffer := slot.viewed(own, others)):
                buffer = self._staging(slot, -1 - len(self.inputs) - n, plan.result_bytes[n])
                own = slot.pinned.array(plan.shapes[n], slot.dtype)
            runner.keep_pointing(runner.program.outputs[n], Place(buffer))
            received.append((slot, buffer, own))
        return received

    def _staging(self, slot: Slot, number: int, size: int) -> cl.Buffer:
        """The buffer that is copied to or from the slot's pinned memory."""
        is_shared = size and self._device.shares_host_memory
        return slot.pinned.buffer(size) if is_shared else self._device.scratch(number, size)

    def _receive(self, received: list[tuple[Output, cl.Buffer, np.ndarray]]) -> None:
        queue, before, arriving = self._device.queue, len(self._events), {}
        for slot, buffer, array in received:
            slot.array = array
            if array.size:
                arriving[slot] = Download(queue, buffer, array)
                self._events += arriving[slot].events
        if len(self._events) == before or not self._device.is_in_order:
            self._events.append(cl.enqueue_marker(queue))
        self._device.keep_order()
        queue.flush()
        self._arriving = arriving


def _listed(shapes: Iterable[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
