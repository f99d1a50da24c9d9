"""On a GPU that shares the host's memory, kernels use host tensors in place."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest

from ov_mlir_ext.runtime.host_views import aligned_bytes
from support.models import model_of, normal
from support.routes import RESIDENT, core, launches

pytestmark = [pytest.mark.gpu, pytest.mark.shared_memory]
X, WEIGHT = normal(1024, 64), normal(64, 64) / 8


@pytest.fixture(params=[(), pytest.param((0,), marks=pytest.mark.slow)], ids=["static", "dynamic"])
def asked(request):
    model = model_of(lambda p: ops.matmul(p, WEIGHT, False, True), X, dynamic=request.param)
    return core().compile_model(model, "GPU", RESIDENT.config).create_infer_request()


def placed(array, offset=0):
    copy = aligned_bytes(array.nbytes + offset)[offset:][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def host_addresses():
    """Those that buffers lie over, for each copy between a buffer and the host. None is a real copy."""
    seen, copy = [], cl.enqueue_copy

    def spy(queue, *ends, **options):
        buffer, array = sorted(ends, key=lambda end: isinstance(end, np.ndarray))
        if array.nbytes >= X.nbytes:
            is_same = buffer.hostbuf is not None and buffer.hostbuf.ctypes.data == array.ctypes.data
            seen.append(array.ctypes.data if is_same else None)
        return copy(queue, *ends, **options)

    with mock.patch.object(cl, "enqueue_copy", spy), launches() as kernels:
        yield seen
    assert kernels


@pytest.mark.parametrize("offset", [0, 4])
def test_tensors_on_a_cache_line_are_not_copied(asked, offset):
    x, y = placed(X, offset), placed(X * 0, offset)
    asked.set_input_tensor(ov.Tensor(x, shared_memory=True))
    asked.set_output_tensor(ov.Tensor(y, shared_memory=True))
    for scale in (1, 2):
        x[...] = scale * X
        with host_addresses() as seen:
            asked.infer(share_outputs=True)
        RESIDENT.check(y, scale * X.astype(float) @ WEIGHT.T)
        assert None not in seen
        assert (seen == [x.ctypes.data, y.ctypes.data]) == (offset == 0)


def test_one_tensor_as_the_input_and_the_output(asked):
    x = placed(X)
    asked.set_input_tensor(ov.Tensor(x, shared_memory=True))
    asked.set_output_tensor(ov.Tensor(x, shared_memory=True))
    asked.infer()
    RESIDENT.check(x, X.astype(float) @ WEIGHT.T)


def test_a_shared_result_as_the_next_input(asked):
    x, expected = X, X.astype(float)
    for _ in range(3):
        x, expected = asked.infer([x], share_inputs=True, share_outputs=True)[0], expected @ WEIGHT.T
        RESIDENT.check(x, expected)


def test_weights_may_change_after_compiling():
    weight = placed(WEIGHT)
    model = model_of(lambda p: ops.matmul(p, ov.op.Constant(weight, shared_memory=True), False, True), X)
    compiled = core().compile_model(model, "GPU", RESIDENT.config)
    weight[...] = 0
    RESIDENT.check(compiled(X)[0], X.astype(float) @ WEIGHT.T)
