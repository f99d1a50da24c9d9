"""With no hint, values that f16 can't hold still give the right result, and those that it can hold stay in f16."""

from functools import cache
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.base.difference import relative_error
from support.models import attention, cache_of, model_of, normal, sdpa
from support.routes import core, kernels_run_by, slow

pytestmark = pytest.mark.gpu
ALL = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}
F16_TOLERANCE, BF16_TOLERANCE = 2e-3, 1.6e-2
X, FIRST, SECOND = normal(32, 64), normal(64, 64, seed=1) / 8, normal(64, 64, seed=2) / 8


@pytest.fixture(autouse=True)
def _strict_on_a_matrix_unit(monkeypatch):
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")


def two_layers(first=FIRST):
    return model_of(lambda x: ops.matmul(ops.relu(ops.matmul(x, first, False, False)), SECOND, False, False), X)


def error_of(compiled, x, first=FIRST):
    found = []
    assert kernels_run_by(compiled, lambda: found.append(compiled(x)[0]))
    return relative_error(found[0], np.maximum(x.astype(np.float64) @ first, 0) @ SECOND)


def form_of(compiled):
    return compiled.parts[0].spec.f16_range


@pytest.mark.parametrize("scale", [3e4, 1e-7, slow(1e30), slow(1e-30)])
def test_activations_widen_the_model_once(scale, caplog):
    compiled = core().compile_model(two_layers(), "GPU", ALL)
    assert 1e-5 < error_of(compiled, X) < F16_TOLERANCE
    assert not caplog.messages
    assert error_of(compiled, X * np.float32(scale)) < BF16_TOLERANCE
    assert error_of(compiled, X) < BF16_TOLERANCE
    (warning,) = caplog.messages
    assert "computes in bf16" in warning
    assert error_of(core().import_model(compiled.export_model(), "GPU"), X * np.float32(scale)) < BF16_TOLERANCE


def test_one_large_value_is_noticed():
    x = X.copy()
    x[-1, -1] = 7e4
    assert error_of(core().compile_model(two_layers(), "GPU", ALL), x) < BF16_TOLERANCE


@pytest.mark.parametrize("scale", [1e6, slow(1e-8)])
def test_weights_are_checked_as_they_are_loaded(scale, caplog):
    compiled = core().compile_model(two_layers(first := FIRST * np.float32(scale)), "GPU", ALL)
    assert "one of its weights" in caplog.text
    assert error_of(compiled, X / np.float32(scale), first) < BF16_TOLERANCE


def test_what_f16_holds_as_well_as_f32_widens_nothing():
    compiled = core().compile_model(two_layers(), "GPU", ALL)
    for special in (np.inf, -np.inf, np.nan):
        x = X.copy()
        x[3, 5] = special
        assert not np.isfinite(compiled(x)[0][3]).all()
    assert not compiled(X * 0)[0].any()
    one_normal_row = X * np.float32(1e-6)
    one_normal_row[17] = X[17]
    assert error_of(compiled, one_normal_row) < F16_TOLERANCE
    assert form_of(compiled) == "watched"


def test_a_hint_of_f16_is_plain_f16():
    compiled = core().compile_model(two_layers(), "GPU", ALL | {"INFERENCE_PRECISION_HINT": "f16"})
    assert error_of(compiled, X) < F16_TOLERANCE
    assert not any(launch.kernel.notes for launch in compiled.parts[0].runners[0].launches)
    assert not np.isfinite(compiled(X * np.float32(1e5))[0]).all()


def test_a_result_that_is_the_next_input_survives_the_repeated_call():
    request = core().compile_model(two_layers(), "GPU", ALL).create_infer_request()
    request.infer(X)
    request.set_input_tensor(given := request.get_output_tensor())
    given.data[:] = X * 3e4
    expected = np.maximum(X.astype(np.float64) * 3e4 @ FIRST, 0) @ SECOND
    assert relative_error(request.infer()[0], expected) < BF16_TOLERANCE


def test_inside_a_plugin_that_has_no_f16():
    def without_f16(self, device, key, *others):
        return ["FP32"] if key == "OPTIMIZATION_CAPABILITIES" else get_property(self, device, key, *others)

    get_property, config = ov_mlir_ext.Core.get_property, ALL | {"MLIR_ROUTE": "plugin"}
    stock_in_f32 = mock.patch("ov_mlir_ext.gpu_plugin.compile._STOCK_COMPILE", compile_in_f32)
    with mock.patch.object(ov_mlir_ext.Core, "get_property", without_f16), stock_in_f32:
        compiled = core().compile_model(two_layers(), "GPU", config)
    for scale in (1, 3e4, 1e-7):
        assert 1e-5 < error_of(compiled, X * np.float32(scale)) < BF16_TOLERANCE


def compile_in_f32(core, model, device, config):
    return ov.Core.compile_model(core, model, device, config | {"INFERENCE_PRECISION_HINT": "f32"})


@cache
def decoder():
    query, key, value = (ops.parameter([-1, 2, -1, 16], np.float32) for _ in range(3))
    beams = ops.parameter([-1], np.int32)
    (keys, keeps_keys), (values, keeps_values) = cache_of("keys", key, beams), cache_of("values", value, beams)
    return ov.Model([ops.result(sdpa(query, keys, values))], [keeps_keys, keeps_values], [query, key, value, beams])


@pytest.mark.parametrize("target", ["cpu", slow("nvidia")])
@pytest.mark.parametrize("scale", [1e5, 1e-8])
@pytest.mark.parametrize("way", ["a call", "a state"])
def test_caches_of_all_requests_are_widened(way, scale, target, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", target)
    compiled, beams = core().compile_model(decoder(), "GPU", ALL), np.zeros(1, np.int32)
    idle, request = compiled.create_infer_request(), compiled.create_infer_request()
    query, key, value = (normal(1, 2, 6, 16, seed=n) for n in range(3))
    idle.infer([query[:, :, :5], key[:, :, :5], value[:, :, :5], beams])
    scaled = value * np.float32(scale)
    if way == "a call":
        request.infer([query[:, :, :5], key[:, :, :5], scaled[:, :, :5], beams])
    else:
        for state in request.query_state():
            state.state = ov.Tensor({"keys": key, "values": scaled}[state.name][:, :, :5].copy())
    assert form_of(compiled) == "widened"
    for own, values in ((request, scaled), (idle, value)):
        result = own.infer([query[:, :, 5:], key[:, :, 5:], values[:, :, 5:], beams])[0]
        assert relative_error(result, attention(query[:, :, 5:], key, values)) < BF16_TOLERANCE
