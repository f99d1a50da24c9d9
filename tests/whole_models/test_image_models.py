"""Convolutional networks and the parts of diffusion pipelines are resident, and agree with the CPU plugin."""

import numpy as np
import openvino as ov
import pytest
from openvino.preprocess import ColorFormat, PrePostProcessor, ResizeAlgorithm

from support.routes import RESIDENT, core, needs_cpu_plugin
from support.zoo import ZOO, exported

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_cpu_plugin]


def check(model, arrays):
    expected = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays).values()
    for actual, wanted in zip(RESIDENT.run(model, *arrays), expected, strict=True):
        assert actual.shape == wanted.shape
        assert np.linalg.norm(actual - wanted) <= 1e-4 * np.linalg.norm(wanted)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("name", ZOO)
def test_a_model(name, is_static):
    model, arrays = exported(name)
    if is_static:
        model.reshape({n: list(array.shape) for n, array in enumerate(arrays)})
    check(model, arrays)


def test_frames_of_any_size_are_resized_on_the_device():
    model, (image,) = exported("resnet")
    model.reshape(list(image.shape))
    steps = PrePostProcessor(model)
    frames = steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    frames.set_color_format(ColorFormat.BGR).set_spatial_dynamic_shape()
    steps.input().model().set_layout(ov.Layout("NCHW"))
    prepare = steps.input().preprocess().convert_element_type(ov.Type.f32).convert_color(ColorFormat.RGB)
    prepare.resize(ResizeAlgorithm.RESIZE_LINEAR).mean([124, 116, 104]).scale([58, 57, 57])
    check(steps.build(), [np.random.default_rng(0).integers(0, 256, (len(image), 90, 121, 3), np.uint8)])
