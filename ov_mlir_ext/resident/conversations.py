"""`evaluate` for an op that keeps its KV caches on the device. `rewrite/keep_caches.py` shows the model around it.

Each call gives every row a random number, once for each new position. The host's table of those numbers then tells
which conversation a call continues, and how its rows were reordered or trimmed since.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import CompileError, RunError
from ov_mlir_ext.converters.elements import numbers_in
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.resident.describe import describe_kept
from ov_mlir_ext.resident.inference import Inference
from ov_mlir_ext.resident.loaded import layouts_of, load
from ov_mlir_ext.resident.states import States
from ov_mlir_ext.runtime.device import Device

# We never see a reset, so old conversations are dropped by age.
_ALWAYS_KEPT, _MOST_KEPT = 2, 64
_SHARE_OF_MEMORY = 1 / 8
_LOST = (
    "this request's KV cache is no longer on the device: newer conversations displaced it, or another request "
    "continued a copy of its state. Reset the state, or convert the model with `--route plugin`"
)


@dataclass(eq=False)
class _Conversation:
    states: States
    table: np.ndarray  # [row, position]

    def rows_for(self, table: np.ndarray) -> np.ndarray | None:
        """The row of ours that each of the table's rows starts as."""
        length = table.shape[1]
        if length > self.table.shape[1]:
            return None
        rows = (table[:, -1:] == self.table[:, length - 1]).argmax(1)
        return rows if np.array_equal(self.table[rows, :length], table) else None


class Conversations:
    def __init__(self, op: MLIROp, device: Device) -> None:
        description, weights = describe_kept(op)
        self.device, self._loaded = device, load(description, layouts_of(description, device), [weights], None)
        self._inference, self._lock = Inference(self._loaded, None), threading.Lock()
        if not all(value.is_in_place for value in self._inference.states.values):
            raise CompileError("an MLIROp can keep only caches that its function appends to")
        self._recent: list[_Conversation] = []  # the newest first
        self._random = np.random.default_rng()

    def run(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> None:
        inference = self._inference
        *arrays, table = (tensor.data for tensor in inputs[: len(inference.inputs)])
        with self._lock:
            conversation, order = self._continued(table := table[:, 0, :, 0])
            inference.use(conversation.states)
            for slot, array in zip(inference.inputs, [*arrays, order], strict=True):
                slot.give(array, is_shared=True)
            inference.start()
            length = conversation.states.values[0].length
            slots = self._random.integers(2**31, size=(len(table), 1), dtype=np.int32).repeat(
                length - table.shape[1], 1
            )
            conversation.table = np.concatenate([table, slots], 1)
            self._remember(conversation)
            pairs = zip(inference.results(is_shared=True), inference.outputs, strict=True)
            results = [numbers_in(array, slot.port.type.element) for array, slot in pairs]
            for tensor, result in zip(outputs, [*results, slots[:, None, :, None]], strict=True):
                tensor.shape = ov.Shape(result.shape)
                tensor.data[...] = result

    def _continued(self, table: np.ndarray) -> tuple[_Conversation, np.ndarray]:
        length = table.shape[1]
        if not table.size:
            return _Conversation(self._loaded.new_states(), table), np.arange(len(table))
        for conversation in self._recent:
            if (rows := conversation.rows_for(table)) is not None:
                if length < conversation.table.shape[1]:
                    conversation.states.trim(length)
                    conversation.table = conversation.table[:, :length]
                return conversation, rows
        raise RunError(_LOST)

    def _remember(self, newest: _Conversation) -> None:
        if self._recent[:1] == [newest]:
            return
        self._recent = [newest, *(other for other in self._recent if other is not newest)][:_MOST_KEPT]
        sizes = np.cumsum([sum(value.room for value in each.states.values) for each in self._recent])
        fitting = int(np.searchsorted(sizes, _SHARE_OF_MEMORY * self.device.queue.device.global_mem_size))
        del self._recent[max(fitting, _ALWAYS_KEPT) :]
