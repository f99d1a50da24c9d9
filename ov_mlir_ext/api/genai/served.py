"""Runs one of genai's models for the CPU plugin, whose own copy of the model has become a single op."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.engine.states import rows
from ov_mlir_ext.engine.states.pools import Pools
from ov_mlir_ext.engine.states.values import Snapshot, States
from ov_mlir_ext.engine.steps.instance import parts_of
from ov_mlir_ext.op.evaluate import write_results
from ov_mlir_ext.op.tensors import HostTensor, shape_of
from ov_mlir_ext.program.formulas import formulas_of_shapes
from ov_mlir_ext.program.states import Update
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.resident.model import ResidentModel

Tensors = Sequence[ov.Tensor]


class Served:
    """A model on any route. The op's first inputs and outputs are the model's, and a subclass may have more."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._compiled, self._lock = compiled, threading.Lock()

    def evaluate(self, outputs: Tensors, inputs: Tensors) -> None:
        arrays = [inputs[n].data for n in range(len(inputs))]
        with self._lock:
            self._call([outputs[n] for n in range(len(outputs))], arrays)

    def _call(self, outputs: Tensors, arrays: Sequence[np.ndarray]) -> None:
        write_results(
            outputs,
            self._compiled(arrays[: len(self._compiled.inputs)], share_inputs=False, share_outputs=True).to_tuple(),
        )

    def shape_for(self, inputs: Sequence[ov.Output]) -> Dims | None:
        return None

    def hold(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets the states that the model only reads."""
        with self._lock:
            self._hold(values)

    def _hold(self, values: Mapping[str, np.ndarray]) -> None:
        for state in self._compiled.query_state():
            state.state = ov.Tensor(values[state.name])


class ServedResident(Served):
    """A resident model, whose results go straight into the plugin's tensors."""

    def __init__(self, compiled: ResidentModel) -> None:
        super().__init__(compiled)
        self._instance = compiled.new_instance()
        self._parts = [part for part in parts_of(self._instance) if part.states.records]
        for slot in (*self._instance.inputs, *self._instance.outputs):
            slot.may_block = True
        ports = compiled.parts[0].compiled.programs[0].interface
        result = ports.outputs[0].shape
        shapes = {n: ports.inputs[argument].shape for argument, n in compiled.parts[0].spec.step.inputs}
        needed = {symbol for extent in result for symbol in extent.symbols}
        self._deciding = [n for n, shape in shapes.items() if any(not needed.isdisjoint(x.symbols) for x in shape)]
        is_known = needed <= {symbol for n in self._deciding for extent in shapes[n] for symbol in extent.symbols}
        is_single = len(compiled.outline.outputs) == len(compiled.outline.steps) == 1
        self._shape = (
            formulas_of_shapes([shapes[n] for n in self._deciding], result) if is_known and is_single else None
        )

    def shape_for(self, inputs: Sequence[ov.Output]) -> Dims | None:
        return self._shape([shape_of(inputs[n]) for n in self._deciding]) if self._shape else None

    def _call(self, outputs: Tensors, arrays: Sequence[np.ndarray]) -> None:
        instance = self._instance
        try:
            for source, array in zip(instance.inputs, arrays, strict=False):
                source.give(array, is_shared=True)
            for result, tensor in zip(instance.outputs, outputs, strict=False):
                result.set(HostTensor(tensor, result.dtype))
            try:
                instance.start()
            finally:
                instance.finish()
        finally:
            for slot in (*instance.inputs, *instance.outputs):
                slot.let_go()

    def _hold(self, values: Mapping[str, np.ndarray]) -> None:
        for part in self._parts:
            for n, state in enumerate(part.states.records):
                if state.name in values:
                    part.set_state(n, values[state.name])


class ServedPaged(ServedResident):
    """A paged model. The op's last input is one of genai's caches, which we have shrunk to one number a block.

    genai copies a block, when beams part, in those caches. We write each block's own number there, and so see it.
    """

    def __init__(self, compiled: ResidentModel, most_blocks: int, is_asked_for: bool) -> None:
        super().__init__(compiled)
        self._pools = Pools([part.states for part in self._parts], most_blocks)
        self._pools.make_room(most_blocks if is_asked_for else 1)
        self._table = [port.node_name for port in compiled.outline.inputs].index("block_indices")
        self._numbers, self._is_whole = np.empty(0, np.int32), True

    def _call(self, outputs: Tensors, arrays: Sequence[np.ndarray]) -> None:
        if not self._is_whole:
            raise RunError("an earlier step failed, and genai counts its keys as cached. Make a new pipeline")
        marks, self._is_whole = arrays[-1].reshape(-1), False
        if marks.size != self._numbers.size:
            self._numbers = marks[:] = np.arange(marks.size, dtype=np.int32)
        copied = (marks != self._numbers).nonzero()[0]
        self._pools.make_room(int(max(arrays[self._table].max(), copied[-1] if copied.size else 0)) + 1)
        if copied.size:
            self._pools.copy_blocks(dict(zip(copied.tolist(), marks[copied].tolist(), strict=True)))
            marks[copied] = copied
        super()._call(outputs, arrays)
        self._is_whole = True


class ServedStateful(ServedResident):
    """A model with KV caches. genai resets and trims its own states, which we have shrunk to one number a position.

    The op's last input is one of those, with the positions along `axis`. Its last output is appended to each.
    """

    def __init__(self, compiled: ResidentModel, own: Collection[str], axis: int) -> None:
        super().__init__(compiled)
        self._axis, self._length, self._shape = axis, 0, None
        self._own = {
            x.states: [n for n, state in enumerate(x.states.records) if state.name in own] for x in self._parts
        }
        self._caches = [
            (states, n) for states in self._own for n, state in enumerate(states.records) if state.axis is not None
        ]

    def _call(self, outputs: Tensors, arrays: Sequence[np.ndarray]) -> None:
        length = arrays[-1].shape[self._axis]
        self._instance.finish()
        if length > self._length:
            raise RunError("genai's states are longer than ours, so a second request must be using this model")
        for states, own in self._own.items() if length < self._length or not length else ():
            if length:
                _trim(states, self._length - length)
            else:
                states.reset(own)
        self._length = length
        super()._call(outputs, arrays)
        self._length = max(length, *(x.now.shapes[n][x.records[n].axis or 0] for x, n in self._caches))
        added = [self._length - length if n == self._axis else 1 for n in range(arrays[-1].ndim)]
        write_results(outputs[-1:], [np.zeros(added)])


def _trim(states: States, count: int) -> None:
    states.roll_back()
    caches = [n for n, state in enumerate(states.records) if state.axis is not None]
    if any(state.axis is None and state.result is not None for state in states.records):
        raise RunError("genai has trimmed the KV cache, but this model's recurrent states can't be taken back")
    if all(states.records[n].update is Update.APPEND for n in caches):
        values = list(states.values)
        for n in caches:
            (values[n],) = rows.trimmed([values[n]], values[n].length - count)
        states.commit(Snapshot(values))
        return
    for n in caches:
        value, axis = states.read(n), states.records[n].axis or 0
        states.write(n, value.take(range(value.shape[axis] - count), axis))
