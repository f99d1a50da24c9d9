"""`evaluate` for an op that keeps its KV caches on the device. `rewrite/keep_caches.py` shows the model around it.

Each new position of each row gets a number of its own, its slot. The host's table of slots then tells which
conversation a call continues, and how its rows were reordered or its positions trimmed since.
"""

from __future__ import annotations

import math
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import CompileError, RunError
from ov_mlir_ext.converters.elements import numbers_in
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.resident import rows
from ov_mlir_ext.resident.describe import describe_kept
from ov_mlir_ext.resident.inference import Inference
from ov_mlir_ext.resident.loaded import layouts_of, load
from ov_mlir_ext.resident.states import Snapshot, States
from ov_mlir_ext.runtime.device import Device

# We never see a reset, so old conversations are dropped by age.
_ALWAYS_KEPT, _MOST_KEPT = 2, 64
_SHARE_OF_MEMORY = 1 / 8
_SLOTS = 2**31
_NO_SLOTS = np.empty((0, 0), np.int32)
_LOST = (
    "this request's KV cache is no longer on the device: newer conversations displaced it, or another request "
    "continued a copy of its state. Reset the state, or convert the model with `--route plugin`"
)


@dataclass(eq=False)
class _Conversation:
    states: States
    table: np.ndarray  # [row, position]

    def rows_for(self, table: np.ndarray) -> np.ndarray | None:
        """The row of ours that each of the table's rows is the start of."""
        length = table.shape[1]
        if length > self.table.shape[1] or not self.table.size:
            return None
        order = (table[:, -1:] == self.table[:, length - 1]).argmax(1)
        return order if np.array_equal(self.table[order, :length], table) else None

    def places_of(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Our row and position for each of the table's slots, in whatever order those are."""
        if not (self.table == table.flat[0]).any():
            return None
        by_slot = np.argsort(self.table, axis=None, kind="stable")
        places = by_slot[np.searchsorted(self.table.ravel(), table, sorter=by_slot).clip(max=by_slot.size - 1)]
        return np.divmod(places, self.table.shape[1]) if np.array_equal(self.table.flat[places], table) else None

    @contextmanager
    def becoming(self, table: Callable[[], np.ndarray]) -> Iterator[None]:
        """The block commits new values. If it is interrupted just then, the conversation is lost, and never wrong."""
        origin, before, self.table = self.states.now.origin, self.table, _NO_SLOTS
        try:
            yield
        except BaseException:
            self.table = before if self.states.now.origin is origin else _NO_SLOTS
            raise
        self.table = table()


class Conversations:
    def __init__(self, op: MLIROp, device: Device) -> None:
        description, weights = describe_kept(op)
        self.device, self._loaded = device, load(description, layouts_of(description, device), [weights], None)
        self._inference, self._lock = Inference(self._loaded, None), threading.Lock()
        if not all(value.storage.is_in_place for value in self._inference.states.values):
            raise CompileError("an MLIROp can keep only caches that its function appends to")
        self._recent: list[_Conversation] = []  # the newest first
        self._next_slot = secrets.randbelow(_SLOTS)  # so that another model's table means nothing here

    def run(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> None:
        inference = self._inference
        *arrays, table = (tensor.data for tensor in inputs[: len(inference.inputs)])
        with self._lock:
            inference.finish()
            conversation, order = self._continued(table := table[:, 0, :, 0])
            inference.states = conversation.states
            for slot, array in zip(inference.inputs, [*arrays, order], strict=True):
                slot.give(array, is_shared=True)
            with conversation.becoming(lambda: self._extended(table, self._length_of(conversation))):
                pairs = zip(inference.run(is_shared=True), inference.outputs, strict=True)
            self._remember(conversation)
            results = [numbers_in(array, slot.port.type.element) for array, slot in pairs]
            slots = conversation.table[:, None, table.shape[1] :, None]
            for tensor, result in zip(outputs, [*results, slots], strict=True):
                tensor.shape = ov.Shape(result.shape)
                tensor.data[...] = result

    def _length_of(self, conversation: _Conversation) -> int:
        return conversation.states.now.shapes[0][self._loaded.description.states[0].axis or 0]

    def _extended(self, table: np.ndarray, length: int) -> np.ndarray:
        shape = len(table), length - table.shape[1]
        slots = (self._next_slot + np.arange(math.prod(shape))) % _SLOTS
        self._next_slot += slots.size
        return np.concatenate([table, slots.astype(np.int32).reshape(shape)], 1)

    def _continued(self, table: np.ndarray) -> tuple[_Conversation, np.ndarray]:
        """The conversation, cut down to the table's positions, and the order of its rows."""
        length, in_order = table.shape[1], np.arange(len(table))
        if not table.size:
            return _Conversation(self._loaded.new_states(), table.copy()), in_order
        for conversation in self._recent:
            if (order := conversation.rows_for(table)) is not None:
                if length < conversation.table.shape[1]:
                    with conversation.becoming(conversation.table[:, :length].copy):
                        conversation.states.commit(Snapshot(rows.trimmed(conversation.states.values, length)))
                return conversation, order
        for conversation in self._recent:
            if places := conversation.places_of(table):
                with conversation.becoming(table.copy), self.device.lock:
                    conversation.states.commit(Snapshot(rows.gathered(conversation.states, *places)))
                return conversation, in_order
        raise RunError(_LOST)

    def _remember(self, newest: _Conversation) -> None:
        if self._recent[:1] == [newest]:
            return
        self._recent = [newest, *(other for other in self._recent if other is not newest)][:_MOST_KEPT]
        sizes = np.cumsum([sum(each.states.now.rooms) for each in self._recent])
        fitting = int(np.searchsorted(sizes, _SHARE_OF_MEMORY * self.device.queue.device.global_mem_size))
        del self._recent[max(fitting, _ALWAYS_KEPT) :]
