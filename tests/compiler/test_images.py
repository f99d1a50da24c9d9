"""The schedules of convolutional networks on each route and target, against NumPy."""

import dataclasses

import numpy as np
import openvino.opset13 as ops
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ov_mlir_ext.compiler.targets import TARGETS, hopper
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.op.devices import default_device
from support.models import attention, model_of, normal, sdpa
from support.routes import Route

ONES = [[1, 1]] * 4  # strides, pads and dilations


def windows(x, fill=0):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (2, 3))


def convolved(x, weights):
    return np.einsum("ncyxij,ocij->noyx", windows(x), weights, optimize=True)


@pytest.mark.parametrize("dynamic", [(), pytest.param((0, 2, 3), marks=pytest.mark.slow)])
def test_a_residual_block(route, dynamic):
    x, dense, depthwise = normal(2, 3, 11, 14), normal(24, 3, 3, 3) / 5, normal(24, 1, 1, 3, 3, seed=1) / 3

    def build(p):
        first = ops.relu(ops.convolution(p, dense, *ONES))
        summed = first + ops.group_convolution(first, depthwise, *ONES)
        return ops.max_pool(summed, [2, 2], *ONES[:3], [3, 3]).output(0)

    first = np.maximum(convolved(x, dense), 0)
    summed = first + (windows(first) * depthwise).sum((4, 5))
    (result,) = route.run(model_of(build, x, dynamic=dynamic), x)
    route.check(result, windows(summed, -np.inf).max((4, 5))[:, :, ::2, ::2])


@pytest.mark.slow
def test_group_norm_of_a_large_image_with_a_large_mean(route):
    x, weights, gain = normal(1, 8, 96, 97), normal(16, 8, 3, 3) / 8, normal(16, seed=1)
    offset = np.full((1, 16, 1, 1), 3, np.float32)
    model = model_of(
        lambda p: ops.group_normalization(ops.convolution(p, weights, *ONES) + offset, gain, gain, 2, 1e-5), x
    )
    groups = convolved(x, weights).reshape(2, -1)
    normalised = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    route.check(route.run(model, x)[0], (normalised.reshape(1, 16, 96, 97) + 1) * gain[:, None, None])


@pytest.mark.slow
def test_a_head_of_512(route):
    arrays = [normal(1, 1, 70, 512, seed=n) for n in range(3)]
    route.check(route.run(model_of(sdpa, *arrays), *arrays)[0], attention(*arrays))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("evaluate", "hopper", "f16")], indirect=True, ids=str)
@pytest.mark.parametrize("tiling", [tiling for tiling in hopper._CONTRACTION if tiling.for_narrow], ids=str)
def test_each_tiling_for_few_channels(route, tiling, monkeypatch):
    own = self_check.target_for(default_device())
    target = dataclasses.replace(own, matrix_tilings=dataclasses.replace(own.matrix_tilings, contraction=(tiling,)))
    monkeypatch.setitem(TARGETS, "hopper", dataclasses.replace(TARGETS["hopper"], describe=lambda _: target))
    monkeypatch.setattr(self_check, "require", lambda *_: None)  # the probes are too wide for it
    assert self_check.target_for(default_device()).matrix_tilings is target.matrix_tilings
    x, weights = normal(2, 40, 13, 15), normal(tiling.columns - 8, 40, 3, 3) / 19
    model = model_of(lambda p: ops.transpose(ops.convolution(p, weights, *ONES), [0, 2, 3, 1]), x)
    route.check(route.run(model, x)[0], convolved(x, weights).transpose(0, 2, 3, 1))
