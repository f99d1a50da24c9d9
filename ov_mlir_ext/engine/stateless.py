"""Calls a model that has no states like a function, from any thread, with the caller's tensors given each time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl

from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.slots import Slot
from ov_mlir_ext.engine.tensors import CallerTensor
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.pinned import Pinned


class _IdlePinned(list[list[Pinned]]):
    """Sets of pinned blocks, one for each port. A device's ops share them, since one model may have a hundred ops."""


_idle_pinned = weakref.WeakValueDictionary[Device, _IdlePinned]()


class StatelessModel:
    """A loaded model as a function. It keeps as many instances as it has had callers at one time."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self._idle = loaded, list[Instance]()
        self._pinned = _idle_pinned.setdefault(loaded.device, _IdlePinned())

    def run(
        self, inputs: Sequence[CallerTensor], outputs: Sequence[CallerTensor], wait_for: Sequence[cl.Event] = ()
    ) -> None:
        """Makes a call, and returns once the results are written."""
        with self._instance(inputs, outputs) as instance:
            try:
                instance.start(wait_for)
            finally:
                instance.finish()

    def enqueue(
        self, inputs: Sequence[CallerTensor], outputs: Sequence[CallerTensor], wait_for: Sequence[cl.Event] = ()
    ) -> cl.Event:
        """Enqueues a call, and returns its last event at once. All tensors must be in device memory, or empty."""
        with self._instance(inputs, outputs) as instance:
            return instance.enqueue(wait_for)

    @contextmanager
    def _instance(self, inputs: Sequence[CallerTensor], outputs: Sequence[CallerTensor]) -> Iterator[Instance]:
        """Lends an instance that holds these tensors.

        After an error, the instance and its pinned memory are dropped, since the device may still be using them.
        """
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = Instance(self.loaded)
        try:
            blocks = self._pinned.pop()
        except IndexError:
            blocks = []
        slots: list[Slot] = [*instance.inputs, *instance.outputs]
        blocks += (Pinned(self.loaded.device) for _ in range(len(slots) - len(blocks)))
        for slot, tensor, block in zip(slots, [*inputs, *outputs], blocks, strict=False):
            slot.set(tensor)
            slot.pinned, slot.may_block = block, True
        try:
            _check_device_memory(slots, len(inputs))
            yield instance
        except InputError as error:
            raise InputError(f"{self.loaded.spec.name}: {error}") from None
        for slot in slots:
            slot.let_go()
        self._pinned.append(blocks)
        self._idle.append(instance)


def _check_device_memory(slots: Sequence[Slot], inputs: int) -> None:
    taken = set()
    for n, slot in enumerate(slots):
        if slot.tensor is None or (memory := slot.memory) is None:
            continue
        if memory.size < (needed := slot.port.type.dtype.bytes_for(math.prod(slot.tensor.shape))):
            raise InputError(f"a device buffer has {memory.size} bytes, but its tensor needs {needed}")
        if n >= inputs and memory.int_ptr in taken:
            raise InputError("an output's device buffer is also another output, or an input")
        taken.add(memory.int_ptr)
