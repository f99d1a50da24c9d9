"""Any linalg function as a Python callable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.read.screening import screen
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import tuned_program
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.program import Port
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Data, Executable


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
    program = tuned_program(device, StoredFunction(text, precision), Options(target_for(device), precision))
    return _Function(Executable(program, device, {}))


def _numpy_type(port: Port) -> np.dtype[Any]:
    return numpy_type(port.dtype, port.unsigned)


class _Function:
    def __init__(self, executable: Executable) -> None:
        self._executable, self._interface = executable, executable.program.interface

    def __call__(self, *arguments: Any) -> Any:
        executable, queue = self._executable, self._executable.device.queue
        arrays = [a if isinstance(a, cl_array.Array) else np.asarray(a) for a in arguments]
        plan = executable.plan(tuple(array.shape for array in arrays))
        inputs = [self._checked(n, array) for n, array in enumerate(arrays)]
        on_device = [array for array in arrays if isinstance(array, cl_array.Array)]
        layouts = [
            (shape, _numpy_type(port)) for shape, port in zip(plan.output_shapes, self._interface.outputs, strict=True)
        ]
        results: list[Any] = [cl_array.empty(queue, *layout) if on_device else np.empty(*layout) for layout in layouts]
        pending = [event for array in on_device for event in array.events]
        events = executable.run(plan, inputs, [_data(result) for result in results], pending)
        if events and len(on_device) < max(len(arrays), 1):
            events[-1].wait()
        elif events:
            for result in results:
                result.add_event(events[-1])
        return results[0] if len(results) == 1 else tuple(results)

    def _checked(self, position: int, array: Any) -> Data:
        port, what = self._interface.inputs[position], f"{self._interface.name}: argument {position}"
        wanted = _numpy_type(port)
        is_same_integer = array.dtype.kind in "iu" and wanted.kind in "iu" and array.dtype.itemsize == wanted.itemsize
        if port.dtype is DType.I4:
            raise InputError(f"{what} has 4-bit elements, which no array type holds")
        if not array.dtype.isnative or (array.dtype != wanted and not is_same_integer):
            raise InputError(f"{what} must have the type {wanted}, not {array.dtype}")
        if isinstance(array, cl_array.Array) and array.size:
            if array.context != self._executable.device.context:
                raise InputError(f"{what} belongs to another OpenCL context: pass its queue to compile_mlir")
            if array.offset or not array.flags.c_contiguous or not isinstance(array.base_data, cl.MemoryObjectHolder):
                raise InputError(f"{what} must be contiguous, and start where its buffer does")
        return _data(array)


def _data(array: Any) -> Data:
    if isinstance(array, cl_array.Array):
        return array.base_data if array.size else np.empty(0, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
