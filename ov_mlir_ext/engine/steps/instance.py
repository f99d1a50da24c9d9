"""One caller's calls of a model with several steps.

The call is still one transaction: each part keeps its new states back, and all are committed after the last step.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.slots import Input, Output, Slot
from ov_mlir_ext.engine.states.values import Snapshot
from ov_mlir_ext.engine.steps.control import Control
from ov_mlir_ext.engine.steps.handover import hand_over, keep_on_device, rooms_for
from ov_mlir_ext.engine.steps.outline import DeviceStep, HostStep, Outline

# It takes its inputs, and arrays in which it may put results. Other results last until its next call.
HostCall = Callable[[Sequence[np.ndarray], Mapping[int, np.ndarray]], Sequence[np.ndarray]]


@dataclass
class Models:
    """What an outline's steps call. `new_host_call` takes a native model's number.

    `instances` and `host_seconds` are filled in for one caller, by the bodies of branches and loops too.
    """

    parts: Sequence[LoadedModel]
    new_host_call: Callable[[int], HostCall]
    instances: list[Instance] = field(default_factory=list)
    host_seconds: dict[str, float] = field(default_factory=dict)


class _Part(Instance):
    """A step on the device. `arrived` are its states after a call that isn't committed yet."""

    arrived: Snapshot | None = None

    def __init__(self, loaded: LoadedModel, shares_the_queue: bool, inputs: list[Input], reads: Sequence[Slot]) -> None:
        super().__init__(loaded, shares_the_queue)
        self.inputs[: len(inputs)] = inputs
        self._handed = [*zip(reads, self.inputs[len(inputs) :], strict=True)]

    def begin(self) -> None:
        for source, slot in self._handed:
            hand_over(source, slot)
        self.start()

    def __call__(self) -> None:
        self.begin()
        self.finish()

    def _commit(self, states: Snapshot) -> None:
        self.arrived = states

    def undo(self) -> None:
        self._abandon()
        self.finish()
        self.arrived = None
        self.states.roll_back()


class SteppedInstance:
    """It is used as an `Instance` is. `start` runs the steps up to the device's last, and only enqueues that one."""

    def __init__(self, outline: Outline, models: Models, shares_the_queue: bool = False) -> None:
        device, self.models = models.parts[0].device, models
        self.inputs = [Input(port, device) for port in outline.inputs]
        self.seconds = self._started = 0.0
        self._own: dict[_Part, DeviceStep] = {}
        self._tensors: list[Slot] = [*self.inputs]
        self._is_running = self._has_failed = False
        last, calls = max(n for n, x in enumerate(outline.steps) if isinstance(x, DeviceStep)), []
        for number, step in enumerate(outline.steps):
            reads = [None if n is None else self._tensors[n] for n in step.reads]
            call: Callable[[], None]
            if isinstance(step, DeviceStep):
                call = self._last = self._part(step, shares_the_queue and number == last)
                results = call.outputs
            elif isinstance(step, HostStep):
                call = self._host_call(step, results := [Output(port, device) for port in step.results])
            else:
                call = Control(step, reads, device, lambda body: SteppedInstance(body, models))
                results = call.results
            calls.append(call)
            self._tensors += results
        self._before, self._after = calls[:last], calls[last + 1 :]
        written = {self._tensors.index(slot): slot for slot in self._last.outputs}
        self.outputs = [
            written.get(n) or Output(x, device) for n, x in zip(outline.places, outline.outputs, strict=True)
        ]
        pairs = zip(outline.places, self.outputs, strict=True)
        self._copied = [(self._tensors[n], output) for n, output in pairs if n not in written]

    def _part(self, step: DeviceStep, shares_the_queue: bool) -> _Part:
        loaded = self.models.parts[step.part]
        part = _Part(loaded, shares_the_queue, self.inputs, [self._tensors[n] for n in step.reads])
        for result, is_kept in zip(part.outputs, step.on_device, strict=True):
            if is_kept:
                keep_on_device(result, loaded.device)
        self._own[part] = step
        self.models.instances.append(part)
        return part

    def _host_call(self, step: HostStep, results: Sequence[Output]) -> Callable[[], None]:
        native, seconds = self.models.new_host_call(step.model), self.models.host_seconds
        reads, rooms = [self._tensors[n] for n in step.reads], rooms_for(results)

        def call() -> None:
            started = time.perf_counter()
            for slot, array in zip(results, native([source.on_host() for source in reads], rooms), strict=True):
                slot.fill(array)
            seconds[step.name] = time.perf_counter() - started

        return call

    @property
    def is_done(self) -> bool:
        return self._last.is_done

    def start(self) -> None:
        self.finish()
        self._started, self._has_failed = time.perf_counter(), True
        try:
            for slot in self.inputs:
                slot.current_shape()
            for call in self._before:
                call()
            self._last.begin()
            self._is_running, self._has_failed = True, False
        finally:
            for slot in self.inputs:
                slot.keep()

    def finish(self) -> None:
        """Ends any call in flight. After one that failed or was interrupted, it restores the states."""
        if self._has_failed:
            for part in self._own:
                part.undo()
            self._has_failed = False
        if self._is_running:
            self._is_running, self._has_failed = False, True
            self._last.finish()
            for call in self._after:
                call()
            for source, output in self._copied:
                output.fill(source.on_host().copy())
            self._commit()
            self.seconds, self._has_failed = time.perf_counter() - self._started, False

    def _commit(self) -> None:
        snapshots = [
            (part.states, part.states.replaced(part.arrived, {n: self._tensors[x].on_host() for n, x in step.late}))
            for part, step in self._own.items()
            if part.arrived is not None
        ]
        for states, snapshot in snapshots:
            states.commit(snapshot)

    def run(self, is_shared: bool) -> list[np.ndarray]:
        try:
            self.start()
            return self.results(is_shared)
        except BaseException:
            self._is_running, self._has_failed = False, True
            raise

    def results(self, is_shared: bool) -> list[np.ndarray]:
        self.finish()
        return [slot.on_host() if is_shared else slot.on_host().copy() for slot in self.outputs]


AnyInstance = Instance | SteppedInstance


def parts_of(instance: AnyInstance) -> Sequence[Instance]:
    """The instances that have the states and the launches."""
    return [instance] if isinstance(instance, Instance) else instance.models.instances
