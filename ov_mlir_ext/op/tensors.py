"""OpenVINO's host and remote tensors, wrapped for the engine."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base.errors import InputError, RunError
from ov_mlir_ext.converters.elements import ELEMENTS, numbers_in, type_name
from ov_mlir_ext.engine.tensors import CallerTensor
from ov_mlir_ext.op.devices import handle_in
from ov_mlir_ext.op.openvino_patches import partial_remote_tensors
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device, DeviceMemory
from ov_mlir_ext.runtime.usm import usm_pointer

AnyTensor: TypeAlias = ov.Tensor | ov.RemoteTensor
_BUFFER_KINDS = ("OCL_BUFFER", "USM_DEVICE_BUFFER", "USM_HOST_BUFFER", "USM_USER_BUFFER")


def type_of(tensor: AnyTensor) -> str:
    """The name of a tensor's element type. A remote tensor tells that only in its `repr`."""
    if not isinstance(tensor, ov.RemoteTensor):
        return type_name(tensor.get_element_type())
    name = repr(tensor).rpartition("type: ")[2].removesuffix(">")
    return "boolean" if name == "char" else name


def shape_of(tensor: AnyTensor) -> tuple[int, ...]:
    """The shape as a tuple. Iterating over an `ov.Shape` ends with a C++ exception, which takes as long as six
    launches.
    """
    shape = tensor.get_shape()
    return tuple(map(shape.__getitem__, range(len(shape))))


def copy_on_host(tensor: ov.RemoteTensor) -> np.ndarray:
    tensor.copy_to(copy := ov.Tensor(getattr(ov.Type, type_of(tensor)), tensor.get_shape()))
    data: np.ndarray = copy.data
    return data


def numbers_of(tensor: AnyTensor) -> np.ndarray:
    """A tensor's elements on the host, in a type that NumPy can compute with."""
    if not isinstance(tensor, ov.Tensor | ov.RemoteTensor):
        raise TypeError(f"expected an openvino.Tensor, not {type(tensor).__name__}")
    name = type_of(tensor)
    if name != "f64" and (name not in ELEMENTS or ELEMENTS[name].is_only_for_weights):
        raise RunError(f"a tensor of the type {name} can't be converted")
    data: np.ndarray = copy_on_host(tensor) if isinstance(tensor, ov.RemoteTensor) else tensor.data
    return data if name == "f64" else numbers_in(data, ELEMENTS[name])


def memory_of(tensor: ov.RemoteTensor, device: Device) -> DeviceMemory | None:
    """The memory behind a remote tensor, or None for an empty one. Raises if kernels can't use it in place."""
    parameters = tensor.get_params()
    kind = parameters["SHARED_MEM_TYPE"].astype(str)
    if kind not in _BUFFER_KINDS:
        raise InputError(f"evaluate takes remote tensors of the kinds {', '.join(_BUFFER_KINDS)}, not {kind}")
    if tensor in partial_remote_tensors:
        raise InputError("a remote tensor that is part of another doesn't tell its offset: wrap a sub-buffer instead")
    if handle_in(parameters, "OCL_CONTEXT") != device.context.int_ptr:
        raise InputError("a remote tensor belongs to another context than the op: pass its context to transform")
    if not (handle := handle_in(parameters, "MEM_HANDLE")) or not tensor.get_byte_size():
        return None
    return cl.Buffer.from_int_ptr(handle) if kind == "OCL_BUFFER" else usm_pointer(device.queue, handle)


class OpenVinoTensor(CallerTensor):
    """A wrapper of one of OpenVINO's tensors.

    `dtype` is NumPy's for its elements. OpenVINO labels bf16 as float16, so its data is viewed as that type.
    """

    def __init__(self, wrapped: AnyTensor, dtype: np.dtype[Any]) -> None:
        self.wrapped, self._dtype = wrapped, dtype

    @property
    def shape(self) -> Dims:
        return shape_of(self.wrapped)


class HostTensor(OpenVinoTensor):
    is_on_host = True

    def read(self) -> np.ndarray:
        data: np.ndarray = self.wrapped.data
        return data if data.dtype == self._dtype else data.view(self._dtype)

    def resize(self, shape: Dims) -> None:
        self.wrapped.shape = ov.Shape(shape)


class RemoteTensor(OpenVinoTensor):
    """A remote tensor whose shape is fixed. Without `memory`, it is copied through the host."""

    def __init__(self, wrapped: ov.RemoteTensor, dtype: np.dtype[Any], memory: DeviceMemory | None) -> None:
        super().__init__(wrapped, dtype)
        self.memory, self._shape = memory, shape_of(wrapped)

    @property
    def shape(self) -> Dims:
        return self._shape

    def read(self) -> np.ndarray:
        is_empty = not self.wrapped.get_byte_size()
        return np.empty(self.shape, self._dtype) if is_empty else copy_on_host(self.wrapped).view(self._dtype)

    def write(self, result: np.ndarray) -> None:
        type_ = getattr(ov.Type, type_of(self.wrapped))
        self.wrapped.copy_from(ov.Tensor(result.view(type_.to_dtype()), ov.Shape(result.shape), type_))
