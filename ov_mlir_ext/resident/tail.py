"""Runs a model's native tail on the CPU plugin, once the resident head's results have arrived."""

from __future__ import annotations

import numpy as np

from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.inference import Inference
from ov_mlir_ext.resident.loaded import Loaded
from ov_mlir_ext.resident.tensors import Output


class InferenceWithTail(Inference):
    def __init__(self, loaded: Loaded, gpu: Gpu) -> None:
        super().__init__(loaded, gpu)
        tail, heads = loaded.description.tail, self._of_kernels
        assert tail is not None
        assert loaded.tail is not None
        self._request = loaded.tail.create_infer_request()
        self._handed = [slot.get() for slot in heads[: len(loaded.tail.inputs)]]
        pairs = zip(tail.outputs, tail.places, strict=True)
        self._of_tail = {n - len(heads): Output(port, loaded.device, gpu) for port, n in pairs if n >= len(heads)}
        self.outputs = [heads[n] if n < len(heads) else self._of_tail[n - len(heads)] for n in tail.places]

    def _complete(self) -> None:
        results = self._request.infer(self._handed)
        for n, slot in self._of_tail.items():
            slot.fill(np.asarray(results[n]))
