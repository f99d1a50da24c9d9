"""One request's calls: from its tensors and states, through the launches, to its results.

A call is a transaction. `start` plans, allocates and enqueues, and `finish` commits the states once the results are
there. A call that fails, is interrupted, or finds f16 too narrow leaves the states as they were, so it can be repeated.
"""

from __future__ import annotations

import operator
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import DeviceError, RunError
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import fits_f16
from ov_mlir_ext.program.program import Launch
from ov_mlir_ext.resident import rows
from ov_mlir_ext.resident.description import Function, Shape
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.loaded import Loaded
from ov_mlir_ext.resident.mailbox import Letter
from ov_mlir_ext.resident.runner import Plan, Runner
from ov_mlir_ext.resident.states import Snapshot
from ov_mlir_ext.resident.tensors import Input, Output, Slot
from ov_mlir_ext.resident.watch import Scrutiny
from ov_mlir_ext.runtime.pinned import PIECE, Download
from ov_mlir_ext.runtime.scratch import Buffer

_COMPLETE = cl.command_execution_status.COMPLETE
_Received = list[tuple[Output, Buffer, np.ndarray]]


class _Call:
    """`sent` are our copies of the host's inputs, which a repetition reads, since the results may overwrite those.

    `after` are the states once it is committed. That is None until all of it is enqueued, and once it has failed.
    """

    __slots__ = ("after", "arriving", "events", "is_void", "noted", "sent", "shapes")

    def __init__(self, shapes: list[Shape], sent: dict[int, np.ndarray]) -> None:
        self.shapes, self.sent = shapes, sent
        self.events: list[cl.Event] = []
        self.noted: list[tuple[Runner, np.ndarray, cl.Event, Scrutiny]] = []
        self.arriving: dict[Output, Download] = {}
        self.after: Snapshot | None = None
        self.is_void = False  # since it had to be repeated


class Inference:
    """For one thread at a time. Host tensors pass through the device's scratch slots below 0, one for each port,
    unless the device shares the host's memory.
    """

    def __init__(self, loaded: Loaded, gpu: Gpu | None) -> None:
        description, self._loaded, self._device = loaded.description, loaded, loaded.device
        self.inputs = [Input(port, loaded.device, gpu) for port in description.inputs]
        self.outputs = self._of_kernels = [Output(port, loaded.device, gpu) for port in description.results]
        self.timed: list[tuple[Function, Sequence[tuple[Launch, cl.Event]]]] = []
        self.seconds = self._started = 0.0
        self.states = loaded.new_states()
        self._letters = weakref.WeakKeyDictionary[Runner, Letter]()
        self._call: _Call | None = None
        self._is_on_users_queue = gpu is not None and gpu.has_users_queue
        self._staged: list[Buffer] = []
        written, values = description.step.written.items(), self.states.values
        self._caches = {n: result for n, result in written if values[n].storage.is_in_place}
        self._replaced = {n: result for n, result in written if not values[n].storage.is_in_place}
        self._read, self._has_states = [n for _, n in description.step.states], bool(values)
        self._zeros = set(range(len(values))).difference(*(start.writes for start in description.starts))
        self._beams: dict[int, list[int]] = defaultdict(list)
        for n, state in enumerate(description.states):
            if state.beams is not None:
                self._beams[state.beams].append(n)

    def start(self) -> None:
        """Enqueues a call. The one before must be finished."""
        self._started = time.perf_counter()
        try:
            self._begin(call := _Call([slot.current_shape() for slot in self.inputs], {}))
            if self._is_on_users_queue and any(slot.memory is not None for slot in (*self.inputs, *self._of_kernels)):
                self._settled(call)  # the user's next kernel may read the results, or overwrite the inputs
        except cl.Error as error:
            self._fail(error)
        finally:
            for slot in self.inputs:
                slot.keep()

    def _begin(self, call: _Call) -> None:
        self._call, self.timed, states = call, [], self.states
        with self._device.lock:
            runners = self._loaded.runners
            if self._has_states:
                states.roll_back()
                if states.types is not self._loaded.state_types:
                    states.store_as(self._loaded.state_types)
                if states.now.has_fresh:
                    self._initialise(call, runners[1:])
            call.after = self._enqueue(call, runners[0])
            self._staged = []

    @property
    def is_done(self) -> bool:
        call = self._call
        return not (call and call.events) or call.events[-1].command_execution_status <= _COMPLETE

    def _abandon(self) -> None:
        """The call in flight, if any, won't change the states."""
        if self._call is not None:
            self._call.after = None

    def finish(self) -> None:
        """Waits for the call in flight, if any, brings its results into the user's tensors, and commits its states."""
        if (call := self._call) is None:
            return
        try:
            if (call := self._settled(call)).after is None:
                with suppress(cl.Error):  # what it enqueued may still read our pinned memory
                    self._device.queue.finish()
                self.states.roll_back()
            else:
                for slot, download in call.arriving.items():
                    slot.deliver(download)
                call.events[-1].wait()
                self._complete()
                self.states.commit(call.after)
                self.seconds = time.perf_counter() - self._started
        except Exception as error:
            self._fail(error)
        self._call = None

    def _settled(self, call: _Call) -> _Call:
        """The call, or a repetition of it, whose values are known to be in range."""
        while call.after is not None and call.noted and self._must_repeat(call):
            call.is_void = True
            cl.wait_for_events(call.events)
            self._begin(call := _Call(call.shapes, call.sent))
        call.noted = []
        return call

    def _must_repeat(self, call: _Call) -> bool:
        """Waits for the call's notes. If values have left f16's range, it widens the model."""
        for runner, notes, arrival, scrutiny in call.noted:
            arrival.wait()
            if verdict := runner.watch.verdict(notes, scrutiny):
                if isinstance(verdict, Launch):
                    self._loaded.widen(f"the values at {''.join(runner.function.stored.nodes_of(verdict)[-1:])!r}")
                return True
        return False

    def _complete(self) -> None:
        """For a subclass's work on the kernels' results."""

    def _fail(self, error: Exception) -> NoReturn:
        self._abandon()
        if isinstance(error, cl.Error):
            raise DeviceError(f"{self._device.label} failed: {error}") from None
        raise error

    def run(self, is_shared: bool) -> list[np.ndarray]:
        """A whole call. After Ctrl-C, the states are as before unless only copying the results was left."""
        try:
            self.start()
            return self.results(is_shared)
        except BaseException:
            self._abandon()
            raise

    def results(self, is_shared: bool) -> list[np.ndarray]:
        """Finishes the call. A large result that isn't shared is copied while the rest of it arrives."""
        copies, call = {}, self._call
        for slot, download in call.arriving.items() if call and not is_shared else ():
            if slot.tensor is None and slot.array.nbytes > PIECE:
                try:
                    copies[slot] = download.copy()
                except cl.Error as error:
                    self._fail(error)
        self.finish()
        copies = {} if call and call.is_void else copies
        if is_shared:
            return [slot.on_host() for slot in self.outputs]
        return [copies[slot] if slot in copies else slot.on_host().copy() for slot in self.outputs]

    def set_state(self, number: int, numbers: np.ndarray) -> None:
        storage, loaded = self.states.values[number].storage, self._loaded
        if storage.dtype is DType.F16 and numbers.dtype != np.float16 and not fits_f16(numbers):
            loaded.widen(f"the value that the state {storage.state.name!r} was set to")
            self.states.store_as(loaded.state_types)
        self.states.write(number, numbers)

    def _plan(self, runner: Runner, shapes: list[Shape], states: list[Shape]) -> Plan:
        try:
            return runner.plan([shapes[n] for _, n in runner.function.inputs] + states)
        except RunError as error:
            kept = f"; shapes of states: {_listed(dict.fromkeys(states))}" if states else ""
            raise RunError(f"{error} (input shapes: {_listed(shapes)}{kept})") from None

    def _initialise(self, call: _Call, starts: Sequence[Runner]) -> None:
        """They stay fresh until the call is committed, so a refused one leaves nothing of its inputs in them."""
        states = self.states
        if self._zeros:
            states.clear(self._zeros)
        for runner in starts:
            function, values = runner.function, states.values
            if not any(values[n].is_fresh for n in function.writes):
                continue
            plan = self._plan(runner, call.shapes, [values[n].shape for _, n in function.states])
            states.renew(dict(zip(function.writes, plan.shapes, strict=True)))
            if runner.launches:
                pairs = zip(map(states.values.__getitem__, function.writes), plan.result_bytes, strict=True)
                buffers = [value.buffer if value.is_fresh else self._device.allocate(size) for value, size in pairs]
                runner.prepare(plan)
                for number, buffer in zip(runner.program.outputs, buffers, strict=True):
                    runner.point(number, buffer)
                for argument, n in function.states:
                    runner.point(argument, values[n].buffer)
                self._launch(call, runner, plan, [])
                runner.release()

    def _enqueue(self, call: _Call, runner: Runner) -> Snapshot:
        """Returns the states after the call."""
        before = self.states.now
        orders, shapes = self._orders(before), before.shapes
        if orders:
            shapes = [(len(orders[n]), *shape[1:]) if n in orders else shape for n, shape in enumerate(shapes)]
        plan = self._plan(runner, call.shapes, [*map(shapes.__getitem__, self._read)])
        for slot, shape in zip(self._of_kernels, plan.shapes, strict=False):
            slot.fit(shape)
        runner.prepare(plan)
        received = self._place_outputs(runner, plan)
        during = self._place_states(runner, plan, orders) if self._has_states else before
        self._launch(call, runner, plan, received)
        self._receive(call, received, bool(runner.watch.size))
        runner.release()
        return self._after(during, plan) if self._has_states else before

    def _after(self, during: Snapshot, plan: Plan) -> Snapshot:
        shapes = during.shapes.copy()
        for n, result in self._caches.items():
            shapes[n] = plan.shapes[result]
        if not (during.has_fresh or self._replaced):
            return during.grown_to(shapes)
        values = [x._replace(shape=shape, is_fresh=False) for x, shape in zip(during.values, shapes, strict=True)]
        for n, result in self._replaced.items():
            value, spare = values[n], values[n].spare
            assert spare is not None
            values[n] = value.in_buffer(spare)._replace(shape=plan.shapes[result], spare=value.buffer, common=None)
        return Snapshot(values)

    def _orders(self, before: Snapshot) -> dict[int, list[int]]:
        """For each cache whose rows change in this call, the new order."""
        found: dict[int, list[int]] = {}
        for number, caches in self._beams.items():
            order = self.inputs[number].on_host().tolist()
            count, is_in_order = len(order), order == list(range(len(order)))
            by_rows: dict[int, list[int]] = {}
            for n in () if is_in_order and before.rows == count else caches:
                value = before.values[n]
                if is_in_order and value.shape[0] == count:
                    continue
                if rows.has_no_positions(value):
                    found[n] = order
                    continue
                if (held := value.shape[0]) not in by_rows:
                    if not all(-held <= row < held for row in order):
                        port = self.inputs[number].port
                        raise RunError(f"the input {port} is {order}, but the cache has only {held} rows")
                    by_rows[held] = [row % held for row in order]
                found[n] = by_rows[held]
        return found

    def _place_states(self, runner: Runner, plan: Plan, orders: Mapping[int, list[int]]) -> Snapshot:
        """Makes room for the new values, and reorders the old ones. Returns those as the kernels will read them."""
        states, sizes, caches = self.states, plan.result_bytes, self._caches
        needs, rooms = map(sizes.__getitem__, caches.values()), map(states.now.rooms.__getitem__, caches)
        for n, result in caches.items() if states.now.has_fresh or any(map(operator.gt, needs, rooms)) else ():
            if not (n in orders and rows.moves_to_a_new_buffer(states.values[n], orders[n])):
                states.make_room(n, sizes[result])
        for n, result in self._replaced.items():
            states.make_spare(n, sizes[result])
            runner.point(runner.program.outputs[result], states.values[n].spare)
        during = states.now
        if orders:
            during = Snapshot(rows.reordered(states, orders, {n: sizes[result] for n, result in caches.items()}))
        if runner.owner != during.buffers:
            for argument, n in runner.function.states:
                runner.point(argument, during.values[n].buffer)
            for n, result in caches.items():
                runner.point(runner.program.outputs[result], during.values[n].buffer)
            runner.owner = during.buffers
        return during

    def _launch(self, call: _Call, runner: Runner, plan: Plan, received: _Received) -> None:
        """Sends the inputs, launches the kernels, and asks for their notes."""
        device = self._device
        letter = self._letters.get(runner) or self._letters.setdefault(
            runner, Letter(runner.mailbox, runner.watch.size)
        )
        device.keep_order()
        for argument, n in runner.inputs:
            slot = self.inputs[n]
            if slot.memory is not None:
                runner.point_at_tensor(argument, slot.memory, slot.version)
                continue
            source = call.sent[n] if n in call.sent else slot.on_host()
            if (copy := letter.put(argument, source, slot.dtype)) is not None:
                runner.keep_pointing(argument, *runner.mailbox.inputs[argument])
            elif (
                device.shares_host_memory
                and not slot.is_borrowed
                and (buffer := slot.viewed(source, (array for _, _, array in received)))
            ):
                runner.keep_pointing(argument, buffer)
                call.events.append(cl.enqueue_copy(device.queue, buffer, source, is_blocking=False))
            else:
                runner.keep_pointing(argument, buffer := self._staging(slot, -1 - n, source.size * slot.dtype.itemsize))
                copy = slot.pinned.send(source, slot.dtype, buffer, call.events)
            call.sent[n] = source if copy is None else copy
            slot.keep(copy)
        letter.send(plan.sizes, call.events)
        self.timed.append((runner.function, runner.launch()))
        if runner.watch.size:
            arrival, scrutiny = runner.fetch_notes(letter.notes)
            call.events.append(arrival)
            call.noted.append((runner, letter.notes, arrival, scrutiny))

    def _place_outputs(self, runner: Runner, plan: Plan) -> _Received:
        """Binds each result's buffer, and returns those that must be copied to the host. A remote tensor that two ports
        share is written through the host too.
        """
        received = []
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
            runner.keep_pointing(runner.program.outputs[n], buffer)
            received.append((slot, buffer, own))
        return received

    def _staging(self, slot: Slot, number: int, size: int) -> Buffer:
        """The buffer that is copied to or from the slot's pinned memory."""
        if size and self._device.shares_host_memory:
            return slot.pinned.buffer(size)
        self._staged.append(buffer := self._device.scratch.take(number, size, self._loaded))
        return buffer

    def _receive(self, call: _Call, received: _Received, has_notes: bool) -> None:
        queue = self._device.queue
        for slot, buffer, array in received:
            slot.array = array
            if array.size:
                call.arriving[slot] = Download(queue, buffer, array)
                call.events += call.arriving[slot].events
        if not ((call.arriving or has_notes) and self._device.is_in_order):
            call.events.append(cl.enqueue_marker(queue))
        self._device.keep_order()
        queue.flush()


def _listed(shapes: Iterable[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
