"""One caller's calls of a model: from its tensors and states, through the launches, to its results.

A call is a transaction. `start` plans, allocates and enqueues, and `finish` commits the states once the results are
there. A call that fails, is interrupted, or finds f16 too narrow leaves the states as they were, so it can be repeated.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import DeviceError, RunError
from ov_mlir_ext.engine.launching.runner import Plan, Runner
from ov_mlir_ext.engine.launching.staging import StagedCall
from ov_mlir_ext.engine.launching.watch import Scrutiny
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.slots import Input, Output, Slot
from ov_mlir_ext.engine.spec import BoundFunction
from ov_mlir_ext.engine.states.updates import StateUpdates
from ov_mlir_ext.engine.states.values import Snapshot
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import fits_f16
from ov_mlir_ext.program.program import Launch
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.pinned import PIECE, Download
from ov_mlir_ext.runtime.scratch import DeviceBuffer

_COMPLETE = cl.command_execution_status.COMPLETE
_Received = list[tuple[Output, DeviceBuffer, np.ndarray]]


class _Call:
    """A call in flight.

    - `sent` are our copies of the host's inputs. A repetition reads those, since the results may overwrite the inputs.
    - `after` are the states once it is committed. That is None until all of it is enqueued, and once it has failed.
    """

    __slots__ = ("after", "arriving", "events", "is_awaited", "is_void", "noted", "sent", "shapes")

    def __init__(self, shapes: list[Dims], sent: dict[int, np.ndarray], is_awaited: bool = True) -> None:
        self.shapes, self.sent, self.is_awaited = shapes, sent, is_awaited
        self.events: list[cl.Event] = []
        self.noted: list[tuple[Runner, np.ndarray, cl.Event, Scrutiny]] = []
        self.arriving: dict[Output, Download] = {}
        self.after: Snapshot | None = None
        self.is_void = False  # since it had to be repeated


class Instance:
    """The ports and states of one caller of a loaded model, for one thread at a time.

    Host tensors pass through the device's scratch slots below 0, one for each port, unless the device shares the host's
    memory. If the caller `shares_the_queue`, its own kernels may use our device tensors as soon as `start` returns.
    """

    def __init__(self, loaded: LoadedModel, shares_the_queue: bool = False) -> None:
        spec, self._loaded, self._device = loaded.spec, loaded, loaded.device
        self.inputs = [Input(port, loaded.device) for port in spec.inputs]
        self.outputs = [Output(port, loaded.device) for port in spec.outputs]
        self.timed: list[tuple[BoundFunction, Sequence[tuple[Launch, cl.Event]]]] = []
        self.seconds = self._started = 0.0
        self.states = loaded.new_states()
        self._updates = StateUpdates(spec, self.states.records) if spec.states else None
        self._staged_calls = weakref.WeakKeyDictionary[Runner, StagedCall]()
        self._call: _Call | None = None
        self._shares_the_queue = shares_the_queue
        self._staged: list[DeviceBuffer] = []
        self._last_shapes: list[Dims] = []

    def start(self, wait_for: Sequence[cl.Event] = ()) -> None:
        """Enqueues a call. The one before must be finished."""
        self._started = time.perf_counter()
        try:
            self._begin(call := _Call([slot.current_shape() for slot in self.inputs], {}), wait_for)
            if self._shares_the_queue and any(slot.memory is not None for slot in (*self.inputs, *self.outputs)):
                self._settled(call)
        except cl.Error as error:
            self._fail(error)
        finally:
            for slot in self.inputs:
                slot.keep()

    def enqueue(self, wait_for: Sequence[cl.Event]) -> cl.Event:
        """Enqueues a call that needs no `finish`, and returns its last event.

        Nothing may be left for the host to do: all tensors are in device memory, and there are no states and no watch.
        """
        call = _Call([slot.current_shape() for slot in self.inputs], {}, is_awaited=False)
        try:
            self._begin(call, wait_for)
        except cl.Error as error:
            self._fail(error)
        self._call = None
        return call.events[-1]

    def _begin(self, call: _Call, wait_for: Sequence[cl.Event] = ()) -> None:
        self._call, self.timed, states = call, [], self.states
        with self._device.lock:
            step, *starts = self._loaded.runners
            if wait_for:
                cl.enqueue_barrier(self._device.queue, wait_for=list(wait_for))
            if self._updates:
                states.roll_back()
                if states.records is not self._loaded.compiled.states:
                    states.store_as(self._loaded.compiled.states)
                if states.now.has_fresh:
                    self._initialise(call, starts, self._updates.without_start)
            call.after = self._step(call, step)
            self._staged = []

    @property
    def is_done(self) -> bool:
        call = self._call
        return not (call and call.events) or call.events[-1].command_execution_status <= _COMPLETE

    def _abandon(self) -> None:
        """Keeps the call in flight, if any, from changing the states."""
        if self._call is not None:
            self._call.after = None

    def finish(self) -> None:
        """Waits for any call in flight, brings its results into the caller's tensors, and commits its states."""
        if (call := self._call) is None:
            return
        try:
            self._plan_ahead(call)
            if (call := self._settled(call)).after is None:
                with suppress(cl.Error):  # what it enqueued may still read our pinned memory
                    self._device.queue.finish()
                self.states.roll_back()
            else:
                for slot, download in call.arriving.items():
                    slot.deliver(download)
                call.events[-1].wait()
                self._commit(call.after)
                self.seconds = time.perf_counter() - self._started
        except Exception as error:
            self._fail(error)
        self._call = None

    def _plan_ahead(self, call: _Call) -> None:
        """While the device is busy, readies a next call whose inputs grow as this one's did, as in decoding."""
        before, self._last_shapes = self._last_shapes, call.shapes
        if self._updates and call.after and before and not self.is_done:
            pairs = zip(before, call.shapes, strict=True)
            shapes = [tuple(max(2 * b - a, 0) for a, b in zip(*pair, strict=True)) for pair in pairs]
            with suppress(RunError):
                self._plan(self._loaded.runners[0], shapes, *self._updates.sizes(call.after, {}))
            with self._device.lock:  # the states that were replaced swap their buffers
                self._updates.point(self._loaded.runners[0], call.after)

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

    def _commit(self, states: Snapshot) -> None:
        self.states.commit(states)

    def _fail(self, error: Exception) -> NoReturn:
        self._abandon()
        if isinstance(error, cl.Error):
            raise DeviceError(f"{self._device.label} failed: {error}") from None
        raise error

    def run(self, is_shared: bool) -> list[np.ndarray]:
        """Makes a whole call. After Ctrl-C, the states are as before unless only copying the results was left."""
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
        state, loaded = self.states.values[number].state, self._loaded
        if state.dtype is DType.F16 and numbers.dtype != np.float16 and not fits_f16(numbers):
            loaded.widen(f"the value that the state {state.name!r} was set to")
            self.states.store_as(loaded.compiled.states)
        self.states.write(number, numbers)

    def _plan(self, runner: Runner, shapes: list[Dims], states: Sequence[Dims] = (), dropped: Dims = ()) -> Plan:
        try:
            return runner.plan([*[shapes[n] for _, n in runner.function.inputs], *states, dropped])
        except RunError as error:
            kept = f"; shapes of states: {_listed(dict.fromkeys(states))}" if states else ""
            raise RunError(f"{error} (input shapes: {_listed(shapes)}{kept})") from None

    def _initialise(self, call: _Call, starts: Sequence[Runner], zeros: set[int]) -> None:
        """Computes the initial values of the states that were reset.

        They stay fresh until the call is committed, so a refused one leaves nothing of its inputs in them.
        """
        states = self.states
        if zeros:
            states.clear(zeros)
        for runner in starts:
            function, values = runner.function, states.values
            if not any(values[n].is_fresh for n in function.writes):
                continue
            plan = self._plan(runner, call.shapes, [values[n].shape for _, n in function.states])
            states.renew(dict(zip(function.writes, plan.shapes, strict=True)))
            if runner.launches:
                pairs = zip(map(states.values.__getitem__, function.writes), plan.result_bytes, strict=True)
                buffers = [value.buffer if value.is_fresh else self._device.allocate(size) for value, size in pairs]
                runner.prepare(plan, may_chain=False)
                for number, buffer in zip(runner.program.outputs, buffers, strict=True):
                    runner.point(number, buffer)
                for argument, n in function.states:
                    runner.point(argument, values[n].buffer)
                self._launch(call, runner, plan, [])
                runner.release()

    def _step(self, call: _Call, runner: Runner) -> Snapshot:
        """Enqueues the function that every call runs, and returns the states after it."""
        updates, states = self._updates, self.states
        if updates:
            orders = updates.orders(states.now, self.inputs)
            plan = self._plan(runner, call.shapes, *updates.sizes(states.now, orders))
            if updates.compact_windows(states, plan):
                plan = self._plan(runner, call.shapes, *updates.sizes(states.now, orders))
        else:
            orders, plan = {}, self._plan(runner, call.shapes)
        for slot, shape in zip(self.outputs, plan.shapes, strict=False):
            slot.fit(shape)
        runner.prepare(plan, may_chain=call.is_awaited and not self._shares_the_queue)
        received = self._place_outputs(runner, plan)
        during = updates.place(states, runner, plan, orders) if updates else states.now
        self._receive(call, received, self._launch(call, runner, plan, received))
        runner.release()
        return updates.after(during, plan) if updates else during

    def _launch(self, call: _Call, runner: Runner, plan: Plan, received: _Received) -> bool:
        """Sends the inputs, launches the kernels, and asks for their notes.

        Returns whether the call's last event follows them.
        """
        device = self._device
        if (staged := self._staged_calls.get(runner)) is None:
            staged = self._staged_calls[runner] = StagedCall(runner.staging, runner.watch.size)
        device.keep_order()
        for argument, n in runner.inputs:
            slot = self.inputs[n]
            if slot.memory is not None:
                runner.point_at_tensor(argument, slot.memory, slot.version)
                continue
            source = call.sent[n] if n in call.sent else slot.on_host()
            if (copy := staged.put(argument, source, slot.dtype)) is not None:
                runner.keep_pointing(argument, *runner.staging.inputs[argument])
            elif (
                device.shares_host_memory
                and not slot.is_borrowed
                and (buffer := slot.viewed(source, (array for _, _, array in received)))
            ):
                runner.keep_pointing(argument, buffer)
                call.events.append(cl.enqueue_copy(device.queue, buffer, source, is_blocking=False))
            else:
                runner.keep_pointing(argument, buffer := self._staging(slot, -1 - n, source.size * slot.dtype.itemsize))
                if slot.in_place() is None:
                    copy = slot.pinned.send(source, slot.dtype, buffer, call.events)
                else:
                    call.events.append(cl.enqueue_copy(device.queue, buffer, source, is_blocking=False))
            call.sent[n] = source if copy is None else copy
            slot.keep(copy)
        if call.is_awaited:
            table = runner.chosen.table
            staged.send(plan.sizes, table(plan.tasks) if table else None, call.events)
        else:
            runner.staging.send_sizes(plan.sizes)
        with_events = runner.launch(ends_the_call=not (received or runner.takes_notes))
        call.events += [event for _, event in with_events[-1:]]
        if device.has_profiling:
            self.timed.append((runner.function, with_events))
        if runner.takes_notes:
            arrival, scrutiny = runner.fetch_notes(staged.notes)
            call.events.append(arrival)
            call.noted.append((runner, staged.notes, arrival, scrutiny))
        return bool(with_events or runner.takes_notes)

    def _place_outputs(self, runner: Runner, plan: Plan) -> _Received:
        """Binds each result's buffer, and returns those that must be copied to the host. Device memory that two
        ports share is written through the host too.
        """
        received = []
        taken = {slot.memory.int_ptr for slot in self.inputs if slot.memory is not None}
        for n, slot in enumerate(self.outputs):
            if slot.memory is not None and slot.memory.int_ptr not in taken:
                taken.add(slot.memory.int_ptr)
                runner.point_at_tensor(runner.program.outputs[n], slot.memory, slot.version)
                continue
            own = slot.host_data if self._device.shares_host_memory and slot.tensor is not None else None
            others = (x for other in (*self.inputs, *self.outputs[:n]) if (x := other.host_data) is not None)
            if own is None or not (buffer := slot.viewed(own, others)):
                buffer = self._staging(slot, -1 - len(self.inputs) - n, plan.result_bytes[n])
                if (own := slot.in_place()) is None:
                    own = slot.pinned.array(plan.shapes[n], slot.dtype)
            runner.keep_pointing(runner.program.outputs[n], buffer)
            received.append((slot, buffer, own))
        return received

    def _staging(self, slot: Slot, number: int, size: int) -> DeviceBuffer:
        """The buffer that is copied to or from the slot's pinned memory."""
        if size and self._device.shares_host_memory:
            return slot.pinned.buffer(size)
        self._staged.append(buffer := self._device.scratch.take(number, size, self._loaded))
        return buffer

    def _receive(self, call: _Call, received: _Received, has_last_event: bool) -> None:
        queue = self._device.queue
        for slot, buffer, array in received:
            slot.array = array
            if array.size:
                call.arriving[slot] = Download(queue, buffer, array, slot.pinned.holds(array))
                call.events += call.arriving[slot].events
        if not ((call.arriving or has_last_event) and self._device.is_in_order):
            call.events.append(cl.enqueue_marker(queue))
        self._device.keep_order()
        queue.flush()


def _listed(shapes: Iterable[Dims]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
