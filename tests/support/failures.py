"""Makes a call fail at a chosen moment, and memory that nobody wrote stand out."""

import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pyopencl as cl

import ov_mlir_ext
from ov_mlir_ext.runtime.device import Device

_PACKAGE = str(Path(ov_mlir_ext.__file__).parent)


@contextmanager
def ctrl_c_at(moment):
    """Python looks for signals as a function begins, and when one in C returns. Those moments in our code count."""
    moments = count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_PACKAGE) and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def allocation_failing_at(moment):
    moments, allocate = count(), Device.allocate

    def failing(device, size, flags=0):
        return allocate(device, device.largest_buffer + 1 if next(moments) == moment else size, flags)

    with mock.patch.object(Device, "allocate", failing):
        yield


@contextmanager
def new_memory_full_of_nan():
    allocate = Device.allocate

    def poisoned(device, size, flags=0):
        buffer = allocate(device, size, flags)
        cl.enqueue_fill_buffer(device.queue, buffer, np.uint8(0xFF), 0, buffer.size)
        return buffer

    with mock.patch.object(Device, "allocate", poisoned):
        yield
