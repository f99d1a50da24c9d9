"""At the default precision, coordinates and counts keep their digits, whatever they are fused with."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino import opset15

from ov_mlir_ext.base.difference import relative_error
from support.models import integers, model_of, normal
from support.programs import program_of
from support.routes import core, kernels_run_by, needs_cpu_plugin

pytestmark = [pytest.mark.gpu, needs_cpu_plugin]
WIDTH = 1920


def pointwise(x, weights):
    return ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1])


def warped(x):
    places = np.float32(np.meshgrid(range(WIDTH), range(4)))[None]
    moved = pointwise(x, normal(2, 32, 1, 1) / 12) + places
    apart = ops.concat([ops.slice(moved, [n], [n + 1], [1], [1]) for n in range(2)], 1)
    grid = ops.transpose(apart * np.float32([2 / (WIDTH - 1), 2 / 3]).reshape(2, 1, 1) - np.float32([1]), [0, 2, 3, 1])
    return ops.grid_sample(x, grid, {"align_corners": True, "mode": "bilinear", "padding_mode": "border"})


def phase_of_a_running_sum(x):
    return ops.sin(ops.cum_sum(pointwise(ops.sign(x), np.ones((32, 32, 1, 1), np.float32)) + np.float32([3]), 3))


def rotary_angles(x):
    """As transformers writes them: a product of depth 1."""
    places = ops.cum_sum(ops.reshape(ops.abs(ops.sign(x)), integers(-1, 1, WIDTH * 4), False), 2)
    return ops.cos(ops.matmul(np.float32(0.7) ** np.arange(16, dtype=np.float32)[:, None], places, False, False))


@pytest.mark.parametrize("target", ["cpu", pytest.param("nvidia", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [warped, phase_of_a_running_sum, rotary_angles])
def test_against_f32(build, target, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", target)
    x, found = normal(1, 32, 4, WIDTH), []
    model = model_of(build, x)
    compiled = core().compile_model(model, "GPU", {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"})
    assert kernels_run_by(compiled, lambda: found.append(compiled(x)[0]))
    expected = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    assert relative_error(found[0], expected) < 2e-3


def log_mel(x):
    window = np.hanning(64).astype(np.float32)
    spectra = opset15.stft(x, window, np.int64(64), np.int64(16), False)
    filters = np.eye(33, 16, dtype=np.float32) + np.eye(33, 16, -1, dtype=np.float32)
    mel = ops.matmul(ops.reduce_sum(spectra * spectra, integers(-1)), filters, False, False)
    return ops.log(ops.maximum(mel, np.float32(1e-10)))


@pytest.mark.slow
def test_the_quiet_part_of_a_signal_survives_up_to_its_logarithm(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")
    x, found = normal(1, 2000) * np.repeat(np.float32([1, 1e-5]), 1000), []
    model = model_of(log_mel, x)
    compiled = core().compile_model(model, "GPU", {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"})
    assert kernels_run_by(compiled, lambda: found.append(compiled(x)[0]))
    expected = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    assert relative_error(found[0], expected) < 1e-4


def test_only_a_product_whose_small_values_a_logarithm_shows_stays_off_the_matrix_unit():
    def uses_the_unit(build, x):
        return any("mlir_mma" in launch.kernel.body for launch in program_of(model_of(build, x)).launches)

    def projected(x):
        return ops.matmul(x, normal(64, 64), False, False)

    assert not uses_the_unit(log_mel, normal(1, 2000))
    assert uses_the_unit(lambda x: ops.log(ops.softmax(projected(x), 1)), normal(64, 64))
    assert uses_the_unit(lambda x: ops.log(ops.relu(projected(x)) + np.float32([1])), normal(64, 64))
