"""Any linalg function as a Python callable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.compiler.read.screening import screen
from ov_mlir_ext.engine.self_check import built_for
from ov_mlir_ext.engine.spec import spec_of_function
from ov_mlir_ext.engine.stateless import StatelessModel
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tensors import CallerTensor, DeviceArray, HostArray
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device


def compile_mlir(
    text: str, queue: cl.CommandQueue | None = None, *, precision: str | None = None
) -> Callable[..., Any]:
    """Compiles the text's one public function, for `queue` or else the default device.

    The callable takes NumPy or pyopencl arrays, and returns one array, or a tuple of several. If any argument is a
    pyopencl array, so are the results, and the call doesn't wait for them.
    """
    settings.check_precision(precision)
    settings.apply_debug_switch()
    screen(text)
    device = default_device() if queue is None else Device.of(queue)
    compiled = built_for(spec_of_function(StoredFunction(text, precision)), device)
    return _Callable(StatelessModel(compiled.load([{}])))


class _DeviceResult(DeviceArray):
    """A pyopencl array that is made once the result's shape is known."""

    def __init__(self, device: Device, dtype: np.dtype[Any]) -> None:
        super().__init__(device, None, (-1,), dtype)

    def resize(self, shape: Dims) -> None:
        self.array = cl_array.empty(self._device.queue, shape, self._dtype)
        self.memory, self._shape = self.array.base_data if self.array.size else None, shape


class _Callable:
    def __init__(self, model: StatelessModel) -> None:
        self._model, self._spec, self._device = model, model.loaded.spec, model.loaded.device

    def __call__(self, *arguments: Any) -> Any:
        spec, arrays = self._spec, [a if isinstance(a, cl_array.Array) else np.asarray(a) for a in arguments]
        if len(arrays) != len(spec.inputs):
            raise InputError(f"{spec.name} takes {len(spec.inputs)} inputs, but got {len(arrays)}")
        inputs = [self._checked(n, array) for n, array in enumerate(arrays)]
        on_device = [array for array in arrays if isinstance(array, cl_array.Array)]
        types, pending = [x.type.numpy_type for x in spec.outputs], [e for array in on_device for e in array.events]
        outputs = [_DeviceResult(self._device, t) if on_device else HostArray(np.empty(0, t)) for t in types]
        if on_device and len(on_device) == len(arrays):
            done = self._model.enqueue(inputs, outputs, pending)
            for output in outputs:
                assert isinstance(output.array, cl_array.Array)
                output.array.add_event(done)
        else:
            self._model.run(inputs, outputs, pending)
        return outputs[0].array if len(outputs) == 1 else tuple(output.array for output in outputs)

    def _checked(self, position: int, array: Any) -> CallerTensor:
        type_, what = self._spec.inputs[position].type, f"{self._spec.name}: argument {position}"
        wanted = type_.numpy_type
        is_same_integer = array.dtype.kind in "iu" and wanted.kind in "iu" and array.dtype.itemsize == wanted.itemsize
        if type_.dtype is DType.I4:
            raise InputError(f"{what} has 4-bit elements, which no array type holds")
        if not array.dtype.isnative or (array.dtype != wanted and not is_same_integer):
            raise InputError(f"{what} must have the type {wanted}, not {array.dtype}")
        if not isinstance(array, cl_array.Array):
            return HostArray(array.view(wanted))
        if array.size and array.context != self._device.context:
            raise InputError(f"{what} belongs to another OpenCL context: pass its queue to compile_mlir")
        is_whole = not array.offset and array.flags.c_contiguous and isinstance(array.base_data, cl.MemoryObjectHolder)
        if array.size and not is_whole:
            raise InputError(f"{what} must be contiguous, and start where its buffer does")
        return DeviceArray(self._device, array.base_data if array.size else None, array.shape, wanted)
