"""Keeps KV caches for a caller that can't say who it is, as `evaluate` can't. `rewrite/keep_caches.py` shows its model.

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

from ov_mlir_ext.base.errors import CompileError, RunError
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.states import rows
from ov_mlir_ext.engine.states.values import Snapshot, States
from ov_mlir_ext.program.states import Update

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
        """For each of the table's rows, the row of ours that starts with it. None if one has none."""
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
        """Wraps a commit of new values. If that is interrupted just then, the conversation is lost, and never wrong."""
        origin, before, self.table = self.states.now.origin, self.table, _NO_SLOTS
        try:
            yield
        except BaseException:
            self.table = before if self.states.now.origin is origin else _NO_SLOTS
            raise
        self.table = table()


class Conversations:
    """The recent conversations with a model whose last input is the order of its caches' rows."""

    def __init__(self, loaded: LoadedModel) -> None:
        if any(state.update is not Update.APPEND for state in loaded.compiled.states):
            raise CompileError("an MLIROp can keep only caches that its function appends to")
        self.device, self._loaded = loaded.device, loaded
        self._instance, self._lock = Instance(loaded), threading.Lock()
        self._recent: list[_Conversation] = []  # the newest first
        self._next_slot = secrets.randbelow(_SLOTS)  # so that another model's table means nothing here

    @contextmanager
    def continued(self, inputs: Sequence[np.ndarray], table: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Runs the model on the caches that `table` stands for, and lends its results and the new slots."""
        instance = self._instance
        with self._lock:
            instance.finish()
            conversation, order = self._found(table)
            instance.states = conversation.states
            for slot, array in zip(instance.inputs, [*inputs, order], strict=True):
                slot.give(array, is_shared=True)
            with conversation.becoming(lambda: self._extended(table, self._length_of(conversation))):
                results = instance.run(is_shared=True)
            self._remember(conversation)
            yield [*results, conversation.table[:, table.shape[1] :]]

    def _length_of(self, conversation: _Conversation) -> int:
        return conversation.states.now.shapes[0][self._loaded.spec.states[0].axis or 0]

    def _extended(self, table: np.ndarray, length: int) -> np.ndarray:
        shape = len(table), length - table.shape[1]
        slots = (self._next_slot + np.arange(math.prod(shape))) % _SLOTS
        self._next_slot += slots.size
        return np.concatenate([table, slots.astype(np.int32).reshape(shape)], 1)

    def _found(self, table: np.ndarray) -> tuple[_Conversation, np.ndarray]:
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
