"""Which models take the resident route, and what is particular to it."""

import gc
import io
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest

import ov_mlir_ext
from ov_mlir_ext.conformance.run import tensor_of
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.engine.launching import runner
from ov_mlir_ext.runtime.device import Device
from support import processes
from support.language import tiny_llama
from support.models import encoder, integers, model_of, normal, small_attention
from support.routes import RESIDENT, as_array, core, launches

ON = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32", "MLIR_PATTERNS": "*"}
X = normal(3, 8)
check, gpu = RESIDENT.check, pytest.mark.gpu


def with_a_native_node():
    return model_of(lambda x: ops.cum_sum(x, 0, name="running"), X)


def route_of(compiled):
    execution = ov_mlir_ext.what_runs(compiled)
    assert execution.route_reason in str(execution)
    return execution.partitions[0].route, execution.route_reason


@pytest.mark.parametrize(
    ("model", "patterns", "wanted", "route", "reason"),
    [
        (lambda: tiny_llama()[0], "*", None, "resident", "the whole model converts"),
        (lambda: tiny_llama()[0], None, "resident", "resident", "the whole model converts"),
        (lambda: tiny_llama()[0], None, None, "resident", "the whole model converts"),
        (lambda: encoder()[0], None, None, "plugin", "stays native, as no pattern asks for it"),
        (lambda: tiny_llama()[0], "*", "plugin", "plugin", "MLIR_ROUTE asks for it"),
        (lambda: small_attention()[0], None, None, "resident", "the whole model converts"),
        (lambda: encoder()[0], "norm=MVN;last=Add", None, "plugin", "no pattern asks for it"),
        (with_a_native_node, "*", None, "plugin", "CumSum 'running' stays native, as CumSum has no converter"),
        (lambda: model_of(ops.negative, X.astype(np.float64)), "*", None, "plugin", "of f64[3,8]"),
    ],
)
@pytest.mark.usefixtures("few_converters")
def test_explain_tells_the_route_and_why(model, patterns, wanted, route, reason):
    explanation = ov_mlir_ext.explain(model(), patterns, wanted)
    assert (explanation.route, reason in explanation.route_reason) == (route, True)
    assert f"the {route} route, since {explanation.route_reason}" in str(explanation)
    assert route == "plugin" or not any(node.reason for node in explanation.nodes)


@pytest.mark.usefixtures("few_converters")
def test_a_route_that_is_unknown_or_impossible():
    with pytest.raises(ov_mlir_ext.ConfigError, match="'sideways', but must be one of auto, resident, plugin"):
        ov_mlir_ext.explain(with_a_native_node(), route="sideways")
    with pytest.raises(ov_mlir_ext.ConfigError, match="MLIR_ROUTE is resident, but CumSum 'running' stays native"):
        ov_mlir_ext.explain(with_a_native_node(), route="resident")


@gpu
def test_by_default_a_language_model_is_resident_or_left_to_the_plugin(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    model, config = tiny_llama()[0], {"GPU_ENABLE_MLIR": True}
    assert route_of(core().compile_model(model, "GPU", config)) == ("resident", "the whole model converts")
    monkeypatch.delitem(REGISTRY, "MatMul")
    monkeypatch.setattr("ov_mlir_ext.api.core.has_sub_groups", lambda _: True)  # as Intel's GPUs have
    assert "fused KV cache" in ov_mlir_ext.what_runs(core().compile_model(model, "GPU", config)).reason


@gpu
@pytest.mark.usefixtures("few_converters")
def test_the_key_beats_the_variable(monkeypatch):
    model = model_of(ops.negative, X)
    assert route_of(core().compile_model(model, "GPU", ON)) == ("resident", "the whole model converts")
    monkeypatch.setenv("OV_MLIR_ROUTE", "plugin")
    assert route_of(core().compile_model(model, "GPU", ON)) == ("plugin", "MLIR_ROUTE asks for it")
    assert route_of(core().compile_model(model, "GPU", ON | {"MLIR_ROUTE": "Resident"}))[0] == "resident"
    with pytest.raises(ov_mlir_ext.ConfigError, match="CumSum"):
        core().compile_model(with_a_native_node(), "GPU", ON | {"MLIR_ROUTE": "resident"})


@gpu
def test_a_model_that_was_saved_as_one_op(tmp_path):
    weights = normal(8, 8, dtype=np.float16)
    model = model_of(lambda x: ops.greater(ops.matmul(x, ops.convert(weights, "f32"), False, False), np.float32(0)), X)
    ov.save_model(ov_mlir_ext.transform(model, "*"), tmp_path / "model.xml")
    compiled = core().compile_model(tmp_path / "model.xml", "GPU")
    assert route_of(compiled)[0] == "resident"
    check(compiled(X)[0], X @ weights.astype(np.float64) > 0)


@gpu
def test_ports_keep_their_types_and_all_their_bits():
    arrays = [X.astype(np.float16), X.astype(ml_dtypes.bfloat16), integers(2**40, -7), np.uint32([2**32 - 1]), X > 0]

    def build(half, brain, wide, unsigned, flags):
        return [half + half, brain + brain, wide + wide, unsigned, ops.logical_not(flags), ops.shape_of(half)]

    request = core().compile_model(model_of(build, *arrays, dynamic=[0]), "GPU", ON).create_infer_request()
    with launches() as seen:
        request.infer([*map(tensor_of, arrays)])
    assert seen
    expected = [2 * arrays[0], 2 * arrays[1].astype(np.float32), 2 * arrays[2], arrays[3], ~arrays[4], integers(3, 8)]
    for tensor, wanted in zip(request.output_tensors, expected, strict=True):
        np.testing.assert_array_equal(as_array(tensor), wanted, strict=True)


@pytest.fixture(scope="module")
def product():
    """Of two inputs with any number of rows."""
    return core().compile_model(model_of(ops.multiply, X, X, dynamic=[0]), "GPU", ON)


@gpu
def test_large_inputs_and_a_bound_on_their_size():
    x = ops.parameter([ov.Dimension(1, 200_000), 8], np.float32)
    request = core().compile_model(ov.Model([ops.negative(x)], [x]), "GPU", ON).create_infer_request()
    for rows in (600, 150_001, 2):
        array = normal(rows, 16)[:, ::2] if rows == 600 else normal(rows, 8)
        check(request.infer(array)[0], expected := -array)
        array += 1
        check(request.infer()[0], expected)
    with pytest.raises(RuntimeError, match=r"\[1\.\.200000,8\], so .*\[200001, 8\] is incompatible"):
        request.infer(normal(200_001, 8))


@gpu
def test_a_result_of_several_pieces_arrives_whole_wherever_it_goes(product):
    x, request = normal(150_001, 8), product.create_infer_request()
    copied, shared = request.infer([x, x])[0], request.infer([x, x + 1], share_outputs=True)[0]
    check(copied, x * x)
    check(shared, x * (x + 1))

    dense, wide = np.zeros_like(x), np.zeros((len(x), 9), np.float32)
    window = ov.Tensor(ov.Tensor(wide, shared_memory=True), ov.Coordinate([0, 0]), ov.Coordinate(list(x.shape)))
    for tensor, written in ((ov.Tensor(dense, shared_memory=True), dense), (window, wide[:, :8])):
        request.set_output_tensor(tensor)
        check(request.infer([x, -x])[0], -x * x)
        check(written, -x * x)
    assert not wide[:, 8].any()


@gpu
def test_weights_and_scratch_that_no_one_buffer_can_hold(monkeypatch):
    weights = [normal(64, 64, seed=n) / 8 for n in range(3)]
    x = y = ops.parameter([-1, 64], np.float32)
    for weight in weights:
        y = ops.tanh(ops.matmul(y, weight, False, False))
    held = core().compile_model(model_of(ops.negative, X), "GPU", ON).parts[0].device.with_profiling()
    monkeypatch.setattr(Device, "on_new_queue", lambda *_: held)
    held.largest_buffer = 40_000
    compiled = core().compile_model(ov.Model([y], [x]), "GPU", ON | {"PERF_COUNT": True})
    (own,) = compiled.parts[0].runners
    for rows, packs_scratch in ((9, True), (30, True), (150, False), (1, False)):
        given = expected = normal(rows, 64)
        for weight in weights:
            expected = np.tanh(expected.astype(np.float64) @ weight)
        check(compiled(given)[0], expected)
        assert own._packs_scratch == packs_scratch
    assert len({place.memory for place in own.weights.places.values()}) == len(weights)


@gpu
def test_a_launch_gets_three_buffers_besides_the_ports():
    layers = [normal(16, 16, seed=n) / 4 for n in range(6)]

    def build(x):
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            x = ops.matmul(x, weight, False, False) + bias + x
        return x

    x = expected = normal(16, 16)
    compiled = core().compile_model(model_of(build, x), "GPU", ON)
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        expected = expected.astype(np.float64) @ weight + bias + expected
    check(compiled(x)[0], expected)
    (layout,) = compiled.parts[0].compiled.placements
    assert layout.kernel_of(layout.launches[1]).source.count("* restrict ") == 3


@gpu
def test_large_tensors_travel_after_the_main_thread_has_ended():
    code = """
import threading
x = normal(150_001, 8)
compiled = core().compile_model(model_of(ops.negative, x), "GPU", ON)
def serve():
    threading.main_thread().join()
    print((compiled(x.astype(np.float64))[0] == -x).all())
threading.Thread(target=serve).start()
"""
    assert processes.run(code) == "True\n"


@gpu
def test_shapes_that_disagree_raise_however_the_call_is_made(product):
    request, queue, wrong = product.create_infer_request(), ov.AsyncInferQueue(product, 2), [X, normal(4, 8)]
    queue.set_callback(lambda *_: pytest.fail("a failed call has no results"))
    request.start_async(wrong)
    queue.start_async(wrong)
    for call in (request.wait, queue.wait_all, lambda: request.infer(wrong)):
        with pytest.raises(RuntimeError, match=r"don't broadcast \(input shapes: \[3, 8\], \[4, 8\]\)"):
            call()
    check(request.infer([X, X])[0], X * X)


@gpu
def test_a_new_shape_builds_nothing_sets_no_argument_and_copies_once_each_way(product):
    request, copy = product.create_infer_request(), cl.enqueue_copy
    request.infer([normal(50, 8)] * 2)
    with (
        mock.patch.object(Device, "program", side_effect=AssertionError("a kernel was built")),
        mock.patch.object(runner, "set_argument", side_effect=AssertionError("an argument was set")),
        mock.patch.object(cl, "enqueue_copy", side_effect=copy) as copies,
    ):
        for rows in (7, 1, 33):
            check(request.infer([normal(rows, 8), X[:1]])[0], normal(rows, 8) * X[:1])
    assert copies.call_count == 6


@gpu
def test_remote_tensors_are_used_in_place_and_parts_of_them_are_copied(product):
    context, request = product.get_context(), product.create_infer_request()
    whole, result = (context.create_tensor(ov.Type.f32, ov.Shape([rows, 8]), {}) for rows in (6, 3))
    whole.copy_from(ov.Tensor(both := normal(6, 8)))
    result.copy_from(ov.Tensor(X))
    part = ov.RemoteTensor(whole, ov.Coordinate([3, 0]), ov.Coordinate([6, 8]))
    for port, tensor in zip([*product.inputs, product.output()], (part, result, result), strict=True):
        request.set_tensor(port, tensor)
    check(request.infer()[0], both[3:] * X)
    request.set_input_tensors({0: whole, 1: whole})
    request.set_output_tensor(context.create_tensor(ov.Type.f32, ov.Shape([6, 8]), {}))
    with mock.patch.object(cl, "enqueue_copy", side_effect=cl.enqueue_copy) as copies:
        request.start_async()
        request.wait()
    assert copies.call_count == 1  # the sizes
    check(request.results[0], both * both)
    with pytest.raises(RuntimeError, match="has the element type f32, not i32"):
        request.set_input_tensor(0, context.create_tensor(ov.Type.i32, ov.Shape([6, 8]), {}))


@gpu
def test_what_goes_round_our_methods_is_right_or_raises(product):
    with launches() as seen:
        check(ov.CompiledModel(product)([X, X])[0], X * X)
    assert seen
    with pytest.raises(RuntimeError, match="went round the request's own methods"):
        ov.InferRequest(product.create_infer_request()).infer([X, X])


@gpu
def test_a_users_subclass_of_the_queue(product):
    class Counting(ov.AsyncInferQueue):
        calls = 0

        def start_async(self, *arguments):
            self.calls += 1
            super().start_async(*arguments)

    queue = Counting(product, 1)
    queue.start_async([X, X])
    queue.wait_all()
    check(queue[0].results[0], X * X)
    assert (queue.calls, isinstance(queue, Counting)) == (1, True)


@gpu
def test_a_callback_may_start_the_next_call(product):
    request, done = product.create_infer_request(), []

    def again(_):
        done.append(request.results[0])
        if len(done) < 5:
            request.start_async([X, X * len(done)])

    request.set_callback(again, None)
    request.start_async([X, X * 0])
    while len(done) < 5:
        request.wait()
    check(np.array(done), np.arange(5)[:, None, None] * X * X)


@gpu
def test_dropping_a_model_frees_its_weights_at_once():
    compiled = core().compile_model(model_of(lambda x: x * normal(3, 8, seed=1), X), "GPU", ON)
    request = compiled.create_infer_request()
    compiled(X)
    loaded = weakref.ref(compiled.parts[0].runners[0])
    gc.disable()
    try:
        del compiled
        check(request.infer(X)[0], X * normal(3, 8, seed=1))
        del request
        assert loaded() is None
    finally:
        gc.enable()


@gpu
def test_scratch_memory_goes_with_the_model_that_needed_it():
    model = model_of(lambda x: ops.reduce_sum(ops.cum_sum(ops.cum_sum(x, 1), 0), 1), X, dynamic=[0])
    dropped, kept = (core().compile_model(model, "GPU", ON) for _ in range(2))
    made, allocate = weakref.WeakSet(), Device.allocate
    with mock.patch.object(Device, "allocate", lambda *given: (made.add(buffer := allocate(*given)), buffer)[1]):
        kept(X), dropped(normal(300_007, 8)), kept(X)
    assert max(buffer.size for buffer in made) > 2**23
    del dropped
    check(kept(X)[0], X.astype(np.float64).cumsum(1).cumsum(0).sum(1))
    assert all(buffer.size < 2**23 for buffer in made)


@gpu
def test_a_blob_that_is_damaged_or_for_another_target(monkeypatch):
    model = model_of(lambda x: ops.matmul(x, normal(8, 64), False, False), normal(16, 8), dynamic=[0])
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    blob = core().compile_model(model, "GPU", ON).export_model().getvalue()
    imported = core().import_model(ov.Tensor(np.frombuffer(blob, np.uint8).copy()), core().get_default_context("GPU"))
    check(imported(X)[0], X.astype(np.float64) @ normal(8, 64))
    assert route_of(imported)[0] == "resident"
    place = blob.index(b"weights/0/") + 40
    for damaged in (blob[: len(blob) // 2], blob[:place] + bytes([blob[place] ^ 1]) + blob[place + 1 :]):
        with pytest.raises(RuntimeError, match="can't be imported"):
            core().import_model(io.BytesIO(damaged), "GPU")
    with pytest.raises(RuntimeError, match="exported for a GPU"):
        core().import_model(blob, "CPU")
    monkeypatch.setenv("OV_MLIR_TARGET", "portable")
    with pytest.raises(RuntimeError, match="another kind of device"):
        core().import_model(blob, "GPU")


@gpu
def test_cache_dir_spares_a_dynamic_model_its_builds(tmp_path):
    code = """
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.runtime.device import Device
target_for(default_device())
model, arrays, expected = small_attention(dynamic=(2,))
with mock.patch.object(Device, "program", side_effect=Device.program, autospec=True) as builds:
    compiled = core().compile_model(model, "GPU", ON | {"CACHE_DIR": sys.argv[1]})
    RESIDENT.check(compiled(arrays)[0], expected)
print(builds.call_count > 0, compiled.get_property("LOADED_FROM_CACHE"))
"""
    without_ours = {"OV_MLIR_CACHE_SIZE": 0, "OV_MLIR_TARGET": "cpu"}
    assert [processes.run(code, tmp_path, **without_ours) for _ in range(2)] == ["True False\n", "False True\n"]


@gpu
def test_the_runtime_model_is_one_op(product):
    notes = [node.get_rt_info() for node in product.get_runtime_model().get_ops()]
    (op,) = (each for each in notes if each["layerType"].astype(str) == "MLIROp")
    assert op["primitiveType"].astype(str) == "mlir_map*1"
    assert product.get_context().get_device_name().startswith("GPU")
