"""Runs a resident model's native steps on the CPU plugin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import openvino as ov

from ov_mlir_ext.converters.elements import I32, element_of
from ov_mlir_ext.op.tensors import HostTensor


class NativeCall:
    """One caller's request of a native model."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._request = compiled.create_infer_request()
        self._inputs: list[ov.Tensor] = []  # the request doesn't keep their arrays alive
        self._input_types = [port.get_element_type() for port in compiled.inputs]
        self._output_types = [element_of(port.get_element_type()).numpy_type for port in compiled.outputs]
        self._is_static = [x.partial_shape.is_static and x.element_type == ov.Type.f32 for x in compiled.outputs]
        self._given: dict[int, np.ndarray] = {}

    def __call__(self, arrays: Sequence[np.ndarray], rooms: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        request, self._inputs = self._request, [*map(_tensor_of, arrays, self._input_types)]
        for n, tensor in enumerate(self._inputs):
            request.set_input_tensor(n, tensor)
        for n, room in rooms.items():
            if self._is_static[n] and self._given.get(n) is not room:
                self._given[n] = room
                request.set_output_tensor(n, ov.Tensor(room, shared_memory=True))
        request.infer(share_outputs=True)
        return [
            self._given[n] if n in self._given else HostTensor(request.get_output_tensor(n), type_).read()
            for n, type_ in enumerate(self._output_types)
        ]


def _tensor_of(array: np.ndarray, type_: ov.Type) -> ov.Tensor:
    dtype = element_of(type_).numpy_type
    if dtype == np.int64:  # the plugin keeps the low 32 bits, which turns a Slice's "to the end" into -1
        array = np.asarray(array.astype(dtype, copy=False).clip(*I32.limits))
    if array.size and array.ndim and array.dtype == dtype and array.flags.c_contiguous and array.flags.writeable:
        return ov.Tensor(array, ov.Shape(array.shape), type_)
    (copy := HostTensor(ov.Tensor(type_, ov.Shape(array.shape)), dtype)).write(array)
    return copy.wrapped
