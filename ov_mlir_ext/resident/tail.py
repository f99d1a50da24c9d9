"""Runs a model's native tail on the CPU plugin, once the resident head's results have arrived."""

from __future__ import annotations

import numpy as np
import openvino as ov

from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.slots import Output
from ov_mlir_ext.resident.tensors import get_tensor


class InstanceWithTail(Instance):
    def __init__(self, loaded: LoadedModel, shares_the_queue: bool, compiled_tail: ov.CompiledModel) -> None:
        super().__init__(loaded, shares_the_queue)
        tail, heads = loaded.spec.tail, self._of_kernels
        assert tail is not None
        self._request = compiled_tail.create_infer_request()
        self._handed = [*map(get_tensor, heads[: len(compiled_tail.inputs)])]
        pairs = zip(tail.outputs, tail.places, strict=True)
        self._of_tail = {n - len(heads): Output(port, loaded.device) for port, n in pairs if n >= len(heads)}
        self.outputs = [heads[n] if n < len(heads) else self._of_tail[n - len(heads)] for n in tail.places]

    def _complete(self) -> None:
        results = self._request.infer(self._handed)
        for n, slot in self._of_tail.items():
            slot.fill(np.asarray(results[n]).view(slot.dtype))
