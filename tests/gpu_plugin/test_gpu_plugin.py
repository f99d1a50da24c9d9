import sys

import numpy as np
import openvino as ov
import pytest

import ov_mlir_ext
from support.custom_op import Twice
from support.models import attention, model_of, normal, parameter_like, sdpa, small_attention
from support.routes import PLUGIN, core

pytestmark = [pytest.mark.gpu, pytest.mark.plugin_route]
F32 = {"INFERENCE_PRECISION_HINT": "f32", "PERF_COUNT": True}
ON = {"GPU_ENABLE_MLIR": True, **F32}


def our_kernels(compiled, arrays, expected):
    request = compiled.create_infer_request()
    PLUGIN.check(request.infer(arrays)[0], expected)
    return [info.exec_type for info in request.get_profiling_info() if info.exec_type.startswith("mlir_")]


@pytest.mark.parametrize("device", ["GPU", "GPU.0", "context"])
def test_the_variable_switches_the_gpu(monkeypatch, device):
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", "ON")
    model, arrays, expected = small_attention()
    compiled = core().compile_model(model, core().get_default_context("GPU") if device == "context" else device, F32)
    assert type(compiled) is ov.CompiledModel
    (kernel,) = our_kernels(compiled, arrays, expected)
    assert kernel.startswith("mlir_sdpa_")


def test_a_stored_op_compiles_whatever_the_switch_says(tmp_path):
    model, arrays, expected = small_attention()
    ov.save_model(ov_mlir_ext.transform(model, "mine=ScaledDotProductAttention"), tmp_path / "model.xml")
    compiled = core().compile_model(tmp_path / "model.xml", "GPU", F32 | {"GPU_ENABLE_MLIR": False})
    assert our_kernels(compiled, arrays, expected)[0].startswith("mlir_mine_")


def test_a_dynamic_op_in_a_model_that_was_reshaped_to_static():
    model, arrays, expected = small_attention(dynamic=(0, 2))
    rewritten = ov_mlir_ext.transform(model)
    rewritten.reshape({n: list(array.shape) for n, array in enumerate(arrays)})
    assert our_kernels(core().compile_model(rewritten, "GPU", F32), arrays, expected)


def test_a_static_result_of_a_dynamic_model_keeps_its_rank():
    x, y = normal(3, 5), normal(2, 4)
    parameters = [parameter_like(x), parameter_like(y, [0])]
    model = ov.Model([ov.opset13.negative(parameter) for parameter in parameters], parameters)
    for actual, array in zip(PLUGIN.run(model, x, y), (x, y), strict=True):
        PLUGIN.check(actual, -array)


def test_shapes_that_disagree_raise_and_spoil_no_later_call():
    arrays = [normal(1 if n % 3 else 5, 4, seed=n) for n in range(20)]

    def build(first, *others):
        total = sum(others, first)
        return [total, ov.opset13.reduce_sum(total, 0)]

    session = PLUGIN.open(model_of(build, *arrays, dynamic=[0]))
    for n, rows in [(0, 3), (19, 3), (19, 3), (19, 7), (7, 3)]:
        bad = [*arrays[:n], normal(rows, 4), *arrays[n + 1 :]]
        with pytest.raises(ov_mlir_ext.InputError, match=rf"don't broadcast.*\[{rows}, 4\]"):
            session(*bad)
    session.request.start_async(bad)
    with pytest.raises(RuntimeError, match="don't broadcast"):
        session.request.wait()
    total, sums = session.request.results.values()  # what a callback of an AsyncInferQueue would see
    assert total.shape == (0, 4)
    assert np.isnan(sums).all()
    good = [normal(1 if n % 4 else 70, 4, seed=n) for n in range(20)]
    expected = sum(array.astype(np.float64) for array in good)
    for actual, wanted in zip(session(*good), [expected, expected.sum(0)], strict=True):
        PLUGIN.check(actual, wanted)


def test_the_default_precision_reads_whatever_type_the_plugin_gives():
    model, arrays, expected = small_attention()
    request = core().compile_model(model, "GPU", {"GPU_ENABLE_MLIR": True, "PERF_COUNT": True}).create_infer_request()
    PLUGIN.check(request.infer(arrays)[0], expected, tolerance=2e-3)
    assert any(info.exec_type.startswith("mlir_") for info in request.get_profiling_info())


@pytest.mark.parametrize("dynamic", [(), (0, 2)])
def test_a_repeated_shape_calls_no_python(dynamic):
    model, arrays, expected = small_attention(dynamic)
    session, calls = PLUGIN.open(model), []
    session(*arrays)
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code))
    try:
        result = session.request.infer(arrays)[0]
    finally:
        sys.setprofile(None)
    PLUGIN.check(result, expected)
    assert calls
    assert {code.co_name for code in calls if "ov_mlir_ext" in code.co_filename} <= {"infer"}  # the call itself


def test_names_stay_text():
    model, arrays, expected = small_attention()
    for node in model.get_ordered_ops()[3:]:
        node.set_friendly_name(f"{node.get_type_name()}\n#error */ \"<'\\")
    compiled = core().compile_model(model, "GPU", ON | {"MLIR_PATTERNS": 'a"<b\n*/=ScaledDotProductAttention'})
    assert our_kernels(compiled, arrays, expected)


USERS_LAYER = """<?xml version="1.0"?>
<CustomLayer name="Twice" type="SimpleGPU" version="1">
  <Kernel entry="twice"><Source filename="kernels/twice.cl"/></Kernel>
  <Buffers><Tensor arg-index="0" type="input" port-index="0"/>
    <Tensor arg-index="1" type="output" port-index="0"/></Buffers>
  <WorkSizes global="B*F*Y*X"/>
</CustomLayer>"""


@pytest.mark.parametrize("by_property", [False, True])
def test_a_users_config_file_works_beside_ours(tmp_path, by_property):
    (tmp_path / "kernels").mkdir()
    source = (
        "__kernel void twice(const __global float* x, __global float* y) { int i = get_global_id(0); y[i] = 2 * x[i]; }"
    )
    (tmp_path / "kernels" / "twice.cl").write_text(source)
    (tmp_path / "layers.xml").write_text(USERS_LAYER)
    arrays = [normal(1, 2, 8, 16, seed=n) for n in range(3)]
    model, own, config = (
        model_of(lambda *x: Twice([sdpa(*x)]), *arrays),
        ov_mlir_ext.Core(),
        {"CONFIG_FILE": str(tmp_path / "layers.xml")},
    )
    if by_property:
        own.set_property("GPU", config)
    assert our_kernels(
        own.compile_model(model, "GPU", ON if by_property else ON | config), arrays, 2 * attention(*arrays)
    )


@pytest.mark.parametrize("dynamic", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_cache_dir_gives_the_right_result_the_second_time(tmp_path, dynamic):
    for scale in (0.5, 0.5, 0.125):
        arrays = [normal(1, 2, 8, 16, seed=n) for n in range(3)]
        extras = [np.array(value, np.float32) for value in (0, scale)]
        model = model_of(
            lambda *x, extras=extras: ov.opset13.scaled_dot_product_attention(*x, *extras), *arrays, dynamic=dynamic
        )
        compiled = ov_mlir_ext.Core().compile_model(model, "GPU", ON | {"CACHE_DIR": str(tmp_path)})
        assert our_kernels(compiled, arrays, attention(*arrays, scale=scale))
