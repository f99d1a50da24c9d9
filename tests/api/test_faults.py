"""Builds that fail, devices that are missing or too small, and text that can't be trusted."""

import dataclasses
import html
import re

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext import CompileError, DeviceError
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.read import screening
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.gpu_plugin.compile import plugins_device
from ov_mlir_ext.op.devices import default_device
from support import processes
from support.models import model_of, normal, small_attention
from support.routes import (
    EVALUATE,
    both_launchers,
    core,
    every_launcher,
    launches,
    layers_in,
    mlir_ops,
    needs_cpu_plugin,
    on_both_hosts,
)

ON = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32"}


@pytest.fixture
def _matmul_fails_to_build(monkeypatch, tmp_path):
    def damaged(request, target):
        kernel = (own := sound(request, target)).kernel
        return (
            own._replace(kernel=dataclasses.replace(kernel, body="no_such_name;\n"))
            if kernel.kind == "contraction"
            else own
        )

    target_for(default_device())  # the self-check must come before the damage
    sound = pipeline._kernel
    monkeypatch.setattr(pipeline, "_kernel", damaged)
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    pipeline.compile_cached.cache_clear()
    yield
    pipeline.compile_cached.cache_clear()


@pytest.mark.usefixtures("_matmul_fails_to_build")
@pytest.mark.parametrize("dynamic", [(), (2,)])
@on_both_hosts
def test_a_partition_that_fails_to_build_stays_native(host, dynamic, caplog, monkeypatch):
    arrays = [normal(2, 3, 20, 16)]
    model = model_of(lambda x: ops.negative(ops.matmul(x, x, False, True)), *arrays, dynamic=dynamic)
    config = ON | {"MLIR_PATTERNS": "broken=MatMul;sound=Negative"}
    compiled = core().compile_model(model, host, config)
    with launches() as seen:
        EVALUATE.check(compiled(arrays)[0], -arrays[0].astype(np.float64) @ arrays[0].mT)
    assert (layers_in(compiled) or [name for _, name in seen]) == ["map"]
    assert [part.pattern for part in ov_mlir_ext.what_runs(compiled).partitions] == ["sound"]
    assert re.search(r"(?s)'broken' stays native.*no_such_name", caplog.text)
    with pytest.raises(DeviceError, match="no_such_name"):  # a stored op has nothing to go back to
        core().compile_model(ov_mlir_ext.transform(model, "*"), host, config)
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    with pytest.raises(DeviceError, match="no_such_name"):
        core().compile_model(model, host, config)


@pytest.mark.usefixtures("_matmul_fails_to_build")
@on_both_hosts
def test_one_short_warning_when_every_partition_falls_back(host, caplog):
    x = normal(6, 6)
    model = model_of(lambda x: ops.matmul(ops.matmul(x, x, False, True), x, False, False), x)
    compiled = core().compile_model(model, host, ON | {"MLIR_PATTERNS": "broken=MatMul"})
    EVALUATE.check(compiled(x)[0], x.astype(np.float64) @ x.T @ x)
    (warning,) = (message for message in caplog.messages if "far slower" not in message)
    assert re.fullmatch("the model runs as in stock.*failed to build.*no_such_name.*ov-mlir doctor.*", warning)
    assert not ov_mlir_ext.what_runs(compiled)
    assert "no_such_name" in ov_mlir_ext.what_runs(compiled).reason


@on_both_hosts
def test_a_model_that_the_plugin_refuses_runs_as_stock(host, caplog, monkeypatch):
    def refusing(self, model, *arguments):
        if any(isinstance(node, ov.Op) for node in model.get_ops()):
            raise RuntimeError("Exception from plugin.cpp:54:\nUnhandled format\n")
        return compile_model(self, model, *arguments)

    x, config, compile_model = normal(3, 8), ON | {"MLIR_PATTERNS": "*"}, ov._pyopenvino.Core.compile_model
    model = model_of(ops.negative, x)
    monkeypatch.setattr(ov._pyopenvino.Core, "compile_model", refusing)
    compiled = core().compile_model(model, host, config)
    EVALUATE.check(compiled(x)[0], -x)
    assert "the plugin refused ours (Unhandled format)" in caplog.text
    assert not ov_mlir_ext.what_runs(compiled)
    caplog.clear()
    with pytest.raises(RuntimeError, match="NO_SUCH_KEY"):  # what stock refuses too is its own error
        core().compile_model(model, host, config | {"NO_SUCH_KEY": "1"})
    assert not caplog.text
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    with pytest.raises(RuntimeError, match="Unhandled format"):
        core().compile_model(model, host, config)


@needs_cpu_plugin
def test_no_opencl_device(tmp_path):
    code = """
import pytest
model, arrays, expected = small_attention()
compiled = ov.Core().compile_model(ov_mlir_ext.transform(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
no_gpu = mock.patch.object(ov.Core, "get_default_context", side_effect=RuntimeError)
with mock.patch("ov_mlir_ext.runtime.discovery.all_devices", dict), no_gpu:
    native = core().compile_model(model, "CPU", ON)
    assert "no OpenCL device" in ov_mlir_ext.what_runs(native).reason
    EVALUATE.check(native(arrays)[0], expected)
    with pytest.raises(RuntimeError, match="no OpenCL device"):
        compiled(arrays)
EVALUATE.check(compiled(arrays)[0], expected)
"""
    processes.run(code, OV_MLIR_DEVICE="")


@every_launcher
def test_a_buffer_above_the_devices_limit(route, monkeypatch):
    monkeypatch.setattr(default_device(), "largest_buffer", 2**20)
    x, y = normal(3, 1), normal(1, 500)
    session = route.open(model_of(ops.multiply, x, y, dynamic=[0]))
    with pytest.raises((RuntimeError, DeviceError), match=r"bytes is needed, but .* allows at most 1048576"):
        session(normal(70_000, 1), y)
    route.check(session(x, y)[0], x * y)


@every_launcher
def test_shapes_that_disagree_leave_the_model_usable(route):
    model, arrays, expected = small_attention(dynamic=(2,))
    session = route.open(model)
    with pytest.raises((RuntimeError, ov_mlir_ext.InputError), match="key and value differ in length"):
        session(*arrays[:2], normal(2, 3, 7, 16))
    route.check(session(*arrays)[0], expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu_route")
@pytest.mark.parametrize("has_callback", [False, True])
def test_a_queue_raises_for_shapes_that_disagree(has_callback):
    x, seen = np.ones(3, np.int32), []
    model = model_of(lambda a, b: ops.reduce_sum(a * b, [0], True), x, x, dynamic=[0])
    queue = ov.AsyncInferQueue(core().compile_model(model, "GPU", ON | {"MLIR_PATTERNS": "*"}), 1)
    if has_callback:
        queue.set_callback(lambda request, _: seen.append(request.get_output_tensor().data[0]))
    with pytest.raises(RuntimeError, match=r"differ|broadcast"):
        queue.start_async([x, np.ones(4, np.int32)]), queue.wait_all()
    queue.start_async([x, x]), queue.wait_all()
    assert (queue[0].results[0][0], seen) == (3, [3] * has_callback)


WILD = np.array([0, 4, 5, -6, 2**31 - 1, -(2**31), 10**6, -1], np.int32)


@every_launcher
def test_wild_indices_give_zeros_as_the_specification_says(route):
    table = normal(5, 16)
    expected = np.where(((WILD >= -5) & (WILD < 5))[:, None], table[WILD % 5], 0)
    route.check(route.run(model_of(lambda t, i: ops.gather(t, i, 0), table, WILD), table, WILD)[0], expected)


@pytest.mark.parametrize("index", ["%given", "%shifted", "%squared"])
def test_hand_written_indices_stay_inside_the_tensor(index):
    text = f"""
    func.func @f(%t: tensor<?xf32>, %i: tensor<8xi32>) -> tensor<8xf32> {{
      %blank = tensor.empty() : tensor<8xf32>
      %r = linalg.map ins(%i : tensor<8xi32>) outs(%blank : tensor<8xf32>) (%n: i32, %o: f32) {{
        %own = linalg.index 0 : index
        %far = arith.constant 100000 : index
        %given = arith.index_cast %n : i32 to index
        %shifted = arith.subi %own, %far : index
        %squared = arith.muli %shifted, %shifted : index
        %v = tensor.extract %t[{index}] : tensor<?xf32>
        linalg.yield %v : f32
      }}
      return %r : tensor<8xf32>
    }}"""
    table = np.arange(1, 6, dtype=np.float32)
    assert set(ov_mlir_ext.compile_mlir(text)(table, WILD)) <= set(table)


def outer_product(rows, dtype):
    rng = np.random.default_rng(0)
    return rng.integers(-9, 9, (rows, 1)).astype(dtype), rng.integers(-9, 9, (1, 66_000)).astype(dtype)


def skip_unless_it_fits(size):
    if default_device().largest_buffer < size:
        pytest.skip("the device's buffers are too small")


@pytest.mark.slow
@pytest.mark.gpu
@every_launcher
def test_more_than_2_to_the_31_elements(route):
    x, y = outer_product(33_001, np.int8)
    skip_unless_it_fits(x.size * y.size)
    if route.launcher == "plugin" and default_device().info.nvidia_capability:
        with pytest.raises(DeviceError, match="can clear at most 2147483647"):
            route.open(model_of(ops.multiply, x, y))
        x = x[:9]
    (actual,) = route.run(model_of(ops.multiply, x, y), x, y)
    assert np.array_equal(actual, x * y)


@pytest.mark.slow
@pytest.mark.gpu
@every_launcher
def test_more_than_2_to_the_31_elements_within_a_kernel(route):
    x, y = outer_product(33_001, np.int32)
    model = model_of(lambda a, b: ops.reduce_sum(ops.maximum(a, b), 1), x, y)
    sums = np.array([np.maximum(value, y).sum() for value in range(-9, 9)])
    assert np.array_equal(route.run(model, x, y)[0], sums[x[:, 0] + 9])


@pytest.mark.slow
@pytest.mark.gpu
@every_launcher
def test_a_dynamic_tensor_of_more_than_2_to_the_31_bytes(route):
    x, y = outer_product(8_191, np.int32)
    skip_unless_it_fits(2**32)
    (actual,) = route.run(model_of(ops.multiply, x, y, dynamic=[0]), x, y)
    assert actual.nbytes > 2**31
    assert np.array_equal(actual, x * y)


@pytest.mark.gpu
@pytest.mark.plugin_route
@pytest.mark.parametrize("place", ["input", "layer", "output"])
@pytest.mark.usefixtures("few_converters")
def test_a_buffer_that_the_driver_cannot_clear_is_refused(place, monkeypatch):
    device, _ = plugins_device(core(), "GPU", {})
    monkeypatch.setattr(device, "largest_fill", 9_999)
    x, y = normal(50, 50 if place == "input" else 1), normal(1, 50)
    models = {
        "input": lambda a, b: ops.reduce_sum(ops.multiply(a, b), 1),
        "layer": lambda a, b: ops.cum_sum(ops.reduce_sum(ops.cum_sum(ops.multiply(a, b), 0), 1), 0),
        "output": lambda a, b: ops.cum_sum(ops.broadcast(ops.cum_sum(ops.exp(b), 1), [50, 50]), 0),
    }
    with pytest.raises(DeviceError, match=r"a buffer of 10000 bytes.* can clear at most 9999"):
        core().compile_model(model_of(models[place], x, y), "GPU", ON | {"MLIR_PATTERNS": "*"})


FUNCTION = "func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {{\n{}\nreturn %y : tensor<4xf32> }}"
CRASHES_THE_PARSER = """
func.func @f(%q: tensor<8x8x8xf32>) -> tensor<8x8x8xf32> {
  %s = arith.constant 1.0 : f32
  %y = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(b, m, k1, k2, n) -> (b, m, k1)>,
      affine_map<(b, m, k1, k2, n) -> (b floordiv 2, k2, k1)>,
      affine_map<(b, m, k1, k2, n) -> (b floordiv 2, k2, n)>, affine_map<(b, m, k1, k2, n) -> ()>,
      affine_map<(b, m, k1, k2, n) -> (b, m, n)>]}>
    ins(%q, %q, %q, %s : tensor<8x8x8xf32>, tensor<8x8x8xf32>, tensor<8x8x8xf32>, f32) outs(%q : tensor<8x8x8xf32>) {
    ^bb0(%score: f32): iree_linalg_ext.yield %score : f32
  } -> tensor<8x8x8xf32>
  return %y : tensor<8x8x8xf32>
}"""
UNTRUSTED = {
    # The verifier reads out of bounds. By what lies there, it crashes, complains, or lets the op through.
    "crash": (CRASHES_THE_PARSER, "is not valid|isn't supported"),
    "call": (
        "func.func private @system(tensor<4xf32>) -> tensor<4xf32>\n"
        + FUNCTION.format("%y = call @system(%x) : (tensor<4xf32>) -> tensor<4xf32>"),
        "func.call",
    ),
    "unused call": (
        "func.func private @exit()\n" + FUNCTION.format("call @exit() : () -> ()\n%y = arith.negf %x : tensor<4xf32>"),
        "func.call",
    ),
    "nesting": ("#a = " + "[" * 10**5 + "]" * 10**5, "more than 128 deep"),
    "nesting without brackets": ("#a = affine_map<(d) -> (" + "-" * 10**6 + "d)>", "not valid"),
    "size": ("// " + "x" * screening.LONGEST_TEXT, "may have at most"),
}


@pytest.mark.parametrize("name", UNTRUSTED)
def test_untrusted_text_is_refused(name, tmp_path):
    (text, cause), path = UNTRUSTED[name], tmp_path / "model.xml"
    with pytest.raises(CompileError, match=cause):
        ov_mlir_ext.compile_mlir(text)
    ov.save_model(ov_mlir_ext.transform(model_of(ops.negative, normal(4)), "*"), path)
    attribute = 'mlir="' + html.escape(text).replace("\n", "&#10;") + '"'
    path.write_text(re.sub('mlir="[^"]*"', lambda _: attribute, path.read_text()))
    with pytest.raises((RuntimeError, CompileError), match=cause):
        core().read_model(path)
    sound = FUNCTION.format(f"// after {name}\n%y = arith.negf %x : tensor<4xf32>")
    assert list(ov_mlir_ext.compile_mlir(sound)(np.ones(4, np.float32))) == [-1] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("func.func @f(%x: tensor<4xi32>) -> tensor<4xi32> { return %x : tensor<4xi32> }", "must be i32"),
        (
            "func.func @f(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> { return %y : tensor<4xf32> }",
            "takes 2",
        ),
        (
            "func.func @f(%x: tensor<4xf32>) -> tensor<9xf32> {"
            " %y = arith.constant dense<1.0> : tensor<9xf32> return %y : tensor<9xf32> }",
            "declares other outputs",
        ),
        (
            "func.func @f(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {"
            " return %x, %x : tensor<4xf32>, tensor<4xf32> }",
            "declares other outputs",
        ),
    ],
)
def test_mlir_that_disagrees_with_the_ports_is_refused(text, cause, tmp_path):
    ov.save_model(ov_mlir_ext.transform(model_of(ops.negative, normal(4)), "*"), path := tmp_path / "model.xml")
    path.write_text(re.sub('mlir="[^"]*"', f'mlir="{html.escape(text)}"', path.read_text()))
    with pytest.raises((RuntimeError, ov_mlir_ext.MLIRError), match=cause):
        core().read_model(path)


HOSTILE = ["a\"b'c", "x\n#error y", "*/ oops /*", "</script><b>&", "../../up", "ends in \\", "tri??/", "\r\x85 é"]


@both_launchers
def test_names_stay_text_through_a_file(route, tmp_path, monkeypatch):
    def build(x):
        for name in HOSTILE:
            x = ops.softsign(ops.negative(x, name=name), name=f"native {name}")
        return x

    monkeypatch.setenv("OV_MLIR_DUMP_DIR", str(tmp_path / "deep" / "er" / "dump"))
    expected = x = normal(3, 8)
    for _ in HOSTILE:
        expected = -expected / (1 + np.abs(expected))
    ov.save_model(ov_mlir_ext.transform(model_of(build, x), '../a"<b\n*/=Negative'), tmp_path / "model.xml")
    model = core().read_model(tmp_path / "model.xml")
    assert [op.function.node_names[0] for op in mlir_ops(model)] == HOSTILE
    route.check(route.run(model, x, patterns="none=Relu")[0], expected)
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["er"]
    assert [path.name for path in (tmp_path / "deep" / "er").iterdir()] == ["dump"]
