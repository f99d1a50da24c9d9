import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest

import ov_mlir_ext
from ov_mlir_ext.op import lifetime
from support.models import attention, encoder, normal, small_attention
from support.routes import EVALUATE, core, launches, mlir_ops, needs_cpu_plugin

STORED = Path(__file__).parents[1] / "stored"
IN_ANOTHER_PROCESS = """
import sys, numpy as np, openvino as ov, ov_mlir_ext
core = ov.Core()
core.add_extension(ov_mlir_ext.MLIROp)
model = core.read_model(sys.argv[1])
assert [node.get_type_name() for node in model.get_ops()].count("MLIROp") == 1
np.save(sys.argv[3], core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.load(sys.argv[2]))[0])
"""


@needs_cpu_plugin
def test_a_saved_model_runs_on_a_stock_core_in_another_process(tmp_path):
    (model, reference), x = encoder(-1, -1, layers=1, weight_type=np.float16), normal(2, 9, 64)
    paths = [tmp_path / name for name in ("model.xml", "x.npy", "y.npy")]
    ov.save_model(ov_mlir_ext.transform(model, "*"), paths[0])
    np.save(paths[1], x)
    subprocess.run([sys.executable, "-c", IN_ANOTHER_PROCESS, *paths], check=True)
    EVALUATE.check(np.load(paths[2]), reference(x))
    np.testing.assert_array_equal(np.load(paths[2]), EVALUATE.run(model, x)[0])


def test_a_file_of_format_1_still_gives_its_results():
    """These files stand for what users have stored. Never regenerate them."""
    model, arrays = core().read_model(STORED / "format-1.xml"), np.load(STORED / "format-1.npz")
    assert mlir_ops(model)
    outputs = ov.TensorVector([ov.Tensor(port.get_element_type(), [0]) for port in model.outputs])
    with launches() as seen:
        model.evaluate(outputs, [ov.Tensor(arrays[port.get_any_name()]) for port in model.inputs])
    assert seen
    for port, output in zip(model.outputs, outputs, strict=True):
        EVALUATE.check(output.data, arrays[port.get_any_name()])


@needs_cpu_plugin
def test_a_file_of_format_1_with_boolean_and_u32_outputs():
    a, b = np.float32([1, 2, 3, 4]), np.float32([4, 2, 1, 5])
    with launches() as seen:
        results = core().compile_model(STORED / "format-1-booleans.xml", "CPU")([a, b])
    assert seen
    for actual, expected in zip(results.values(), [a + b < b * b, a + b > b * b, np.uint32(a + b)], strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('format_version="1"', 'format_version="77"', "format_version '77'"),
        ("func.func", "func.fun", "not valid"),
        ("&quot;precision&quot;", "&quot;p&quot;", "options are damaged"),
        ("2x3x20x16", "2x3x21x16", "must have shape"),
    ],
)
def test_a_file_that_we_cannot_read_is_refused_with_the_cause(tmp_path, old, new, message):
    path = tmp_path / "model.xml"
    ov.save_model(ov_mlir_ext.transform(small_attention()[0]), path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises((RuntimeError, ov_mlir_ext.MLIRError), match=message):
        core().read_model(path)


def test_equal_layers_share_their_text_and_weights_stay_outside_it():
    rewritten = ov_mlir_ext.transform(encoder(weight_type=np.float16)[0], "up=MatMul,Add,Gelu")
    first, second = mlir_ops(rewritten)
    assert first.get_attributes()["mlir"] == second.get_attributes()["mlir"]
    assert "tensor<256x64xf16> {ov_mlir_ext.packed}" in first.get_attributes()["mlir"]
    assert [(port.get_element_type(), port.get_shape()[0]) for port in first.inputs()[1:]] == [
        (ov.Type.i32, 8192),
        (ov.Type.i32, 128),
    ]


def test_output_shapes_follow_input_shapes_and_their_bounds():
    model = ov_mlir_ext.transform(small_attention(dynamic=(0, 2))[0])
    assert str(model.output().get_partial_shape()) == "[?,3,?,16]"
    model.reshape({0: [2, 3, (4, 9), 16], 1: [1, 3, 7, 16], 2: [1, 3, 7, 16]})
    assert str(model.output().get_partial_shape()) == "[2,3,4..9,16]"


def test_a_new_shape_builds_nothing():
    model, arrays, _ = small_attention(dynamic=(0, 2))
    session = EVALUATE.open(model)
    session(*arrays)
    with mock.patch.object(cl.Program, "build", side_effect=AssertionError("it built")):
        for batch, length in [(1, 1), (5, 300), (2, 64)]:
            arrays = [normal(batch, 3, length, 16, seed=n) for n in range(3)]
            EVALUATE.check(session(*arrays)[0], attention(*arrays))


def remote(context, array):
    tensor = context.create_tensor(ov.Type(array.dtype), ov.Shape(array.shape), {})
    tensor.copy_from(ov.Tensor(array))
    return tensor


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "is_bound"), [(np.float32, True), (np.float16, False)])
def test_remote_tensors_are_used_in_place(dtype, is_bound):
    context, (model, arrays, expected) = core().get_default_context("GPU"), small_attention(dtype=dtype)
    (op,) = mlir_ops(ov_mlir_ext.transform(model, context=context if is_bound else None))
    inputs, output, result = (
        [remote(context, a) for a in arrays],
        remote(context, arrays[0] * 0),
        ov.Tensor(arrays[0] * 0),
    )
    op.evaluate([remote(context, arrays[0] * 0)], inputs)  # the self-check, at a feature's first use, does copy
    with mock.patch.object(cl, "enqueue_copy", side_effect=AssertionError("it copied")), launches() as seen:
        assert op.evaluate([output], inputs)
    assert seen
    output.copy_to(result)
    EVALUATE.check(result.data, expected)
    with pytest.raises(ov_mlir_ext.InputError, match="output 0 needs the shape"):
        op.evaluate([remote(context, arrays[0][:1])], inputs)


@pytest.mark.gpu
def test_kernels_are_enqueued_on_the_queue_of_the_given_context():
    default = core().get_default_context("GPU")
    device = cl.Context.from_int_ptr(int(default.get_params()["OCL_CONTEXT"].astype(str), 16)).devices[0]
    if "NVIDIA" in device.vendor:
        pytest.skip("the plugin can't share a user's context on NVIDIA")
    own_context = cl.Context([device])
    queue = cl.CommandQueue(own_context)
    spell = hex if ov.__version__.startswith("2026.4") else int
    handles = {"OCL_CONTEXT": spell(queue.context.int_ptr), "OCL_QUEUE": spell(queue.int_ptr)}
    context = core().create_context("GPU", {"CONTEXT_TYPE": "OCL", **handles})
    model, arrays, expected = small_attention()
    clone = ov_mlir_ext.transform(model, context=context).clone()
    with launches() as seen:
        EVALUATE.check(core().compile_model(clone, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0], expected)
    assert [own.int_ptr for own, _ in seen] == [queue.int_ptr]
    foreign = [remote(default, array) for array in arrays]
    with pytest.raises(ov_mlir_ext.InputError, match="another context"):
        mlir_ops(clone)[0].evaluate([ov.Tensor(arrays[0] * 0)], foreign)


@needs_cpu_plugin
def test_calls_with_changing_shapes_leave_no_ops_behind():
    x = ops.parameter([-1, 4], np.float32)
    compiled = core().compile_model(ov_mlir_ext.transform(ov.Model([ops.tanh(x)], [x]), "*"), "CPU")
    counts = set()
    for rows in range(1, 9):
        EVALUATE.check(compiled(normal(rows, 4))[0], np.tanh(normal(rows, 4)))
        counts.add(len(lifetime._unreleased))
    assert len(counts) == 1
