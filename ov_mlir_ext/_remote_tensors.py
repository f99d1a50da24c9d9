"""The device memory behind a remote tensor."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext._devices import handle_in
from ov_mlir_ext._errors import InputError
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Data
from ov_mlir_ext.runtime.usm import usm_pointer

_BUFFER_KINDS = ("OCL_BUFFER", "USM_DEVICE_BUFFER", "USM_HOST_BUFFER", "USM_USER_BUFFER")
_parts: weakref.WeakSet[ov.RemoteTensor] = weakref.WeakSet()
_construct = ov.RemoteTensor.__init__


def _construct_and_remember(self: ov.RemoteTensor, *args: Any, **kwargs: Any) -> None:
    """The constructor makes a part of another tensor. That has its owner's handle, and nothing tells them apart."""
    _construct(self, *args, **kwargs)
    _parts.add(self)


ov.RemoteTensor.__init__ = _construct_and_remember


def memory_of(tensor: ov.RemoteTensor, device: Device) -> Data:
    parameters = tensor.get_params()
    kind = parameters["SHARED_MEM_TYPE"].astype(str)
    if kind not in _BUFFER_KINDS:
        raise InputError(f"evaluate takes remote tensors of the kinds {', '.join(_BUFFER_KINDS)}, not {kind}")
    if tensor in _parts:
        raise InputError("a remote tensor that is part of another doesn't tell its offset: wrap a sub-buffer instead")
    if handle_in(parameters, "OCL_CONTEXT") != device.context.int_ptr:
        raise InputError("a remote tensor belongs to another context than the op: pass its context to transform")
    if not (handle := handle_in(parameters, "MEM_HANDLE")) or not tensor.get_byte_size():
        return np.empty(0, np.uint8)
    return cl.Buffer.from_int_ptr(handle) if kind == "OCL_BUFFER" else usm_pointer(device.queue, handle)
