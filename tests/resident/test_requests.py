"""What a compiled model and its requests do. The same tests run on stock OpenVINO and on both routes."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import normal
from support.routes import PLUGIN, RESIDENT, core

pytestmark = pytest.mark.gpu
CONFIGS = {"stock": {"INFERENCE_PRECISION_HINT": "f32"}, "plugin": PLUGIN.config, "resident": RESIDENT.config}
X, Y = normal(3, 8), normal(3, 8, seed=1)
check = RESIDENT.check


def named(node, name):
    node.output(0).set_names({name})
    return node


def two_ways(rows):
    x, y = (named(ops.parameter([rows, 8], np.float32, name=name), name) for name in "xy")
    x.set_layout(ov.Layout("NC"))
    return ov.Model([named(x + y, "sum"), named(x * y, "product")], [x, y], "two ways")


def compile_for(side, model, **more):
    compiled = core().compile_model(model, "GPU", CONFIGS[side] | {"MLIR_PATTERNS": "*"} | more)
    assert {part.route for part in ov_mlir_ext.what_runs(compiled).partitions} == {side} - {"stock"}
    return compiled


@cache
def compiled_for(side, rows):
    return compile_for(side, two_ways(rows))


@pytest.fixture(params=CONFIGS)
def side(request):
    return request.param


@pytest.fixture(params=[3, -1], ids=["static", "dynamic"])
def compiled(side, request):
    return compiled_for(side, request.param)


@pytest.fixture
def asked(compiled):
    return compiled.create_infer_request()


def check_both(results, x=X, y=Y):
    check(results["sum"], x + y)
    check(results["product"], x * y)


def test_types_ports_and_names(compiled, asked):
    assert isinstance(compiled, ov.CompiledModel)
    assert isinstance(asked, ov.InferRequest)
    assert isinstance(asked.get_compiled_model(), ov.CompiledModel)
    assert [port.any_name for port in (*compiled.inputs, *compiled.outputs)] == ["x", "y", "sum", "product"]
    assert (asked.model_inputs, asked.model_outputs) == (compiled.inputs, compiled.outputs)
    assert compiled.input("y") == compiled.input(1)
    assert compiled.output("sum").get_element_type() == ov.Type.f32
    assert compiled.output(1).get_partial_shape().compatible(ov.PartialShape([3, 8]))
    assert compiled.input(0).node.layout == ov.Layout("NC")


@pytest.mark.parametrize("is_shared", [False, True])
def test_every_way_to_give_inputs(compiled, asked, is_shared):
    ways = [
        lambda x, y: [x, y],
        lambda x, y: (x, y),
        lambda x, y: {"y": y, "x": x},
        lambda x, y: {0: x, compiled.input(1): y},
        lambda x, y: [ov.Tensor(x), ov.Tensor(y)],
        lambda x, y: [x.astype(np.float64), np.asfortranarray(y)],
        lambda x, y: {"x": ov.Tensor(x), "y": y},
    ]
    for n, way in enumerate(ways):
        results = asked.infer(way(X + n, Y.copy()), share_inputs=is_shared)
        check_both(results, X + n)
        assert results[0] is results["sum"] is results[compiled.output(0)]
    check_both(compiled([X.copy(), Y.copy()]))
    check_both(compiled.infer_new_request([Y, X]))


def test_every_way_to_set_tensors(compiled, asked):
    ways = [
        lambda x: asked.set_tensor("x", x),
        lambda x: asked.set_tensor(compiled.input(0), x),
        lambda x: asked.set_tensor(two_ways(3).input(0), x),
        lambda x: asked.set_tensors({"x": x}),
        lambda x: asked.set_input_tensor(0, x),
        lambda x: asked.set_input_tensors({0: x}),
    ]
    asked.set_input_tensor(1, ov.Tensor(Y))
    for n, way in enumerate(ways):
        way(ov.Tensor(X + n))
        check_both(asked.infer(), X + n)
        check(asked.get_tensor("x").data, X + n)


def test_a_batch_of_tensors(side):
    request = compiled_for(side, 3).create_infer_request()
    request.set_tensors("x", [ov.Tensor(row[None]) for row in X])
    check_both(request.infer({"y": Y}))


def test_tensors_that_were_asked_for_stay_connected(compiled, asked):
    inputs, product = asked.input_tensors, asked.get_tensor("product")
    for n in range(2):
        for tensor, array in zip(inputs, (X + n, Y), strict=True):
            tensor.shape = array.shape
            tensor.data[:] = array
        asked.infer()
        check(product.data, (X + n) * Y)
        for found in (asked.get_output_tensor(0), asked.get_tensor(compiled.output(0)), asked.output_tensors[0]):
            check(found.data, X + n + Y)
        check_both(asked.results, X + n)


def test_a_users_output_tensors_are_written(asked):
    sums, products = np.zeros_like(X), np.zeros_like(X)
    asked.set_output_tensor(0, ov.Tensor(sums, shared_memory=True))
    asked.set_output_tensors({1: ov.Tensor(products, shared_memory=True)})
    asked.infer([X, Y])
    check_both({"sum": sums, "product": products})


def test_sharing_decides_who_sees_later_changes(compiled):
    for is_shared in (False, True):
        request, x = compiled.create_infer_request(), X.copy()
        first = request.infer([x, Y], share_inputs=is_shared, share_outputs=is_shared)["sum"]
        x += 1
        check_both(request.infer(), x if is_shared else X)
        request.infer([X + 2, Y])
        check(first, X + 2 * is_shared + Y)


def test_remote_tensors(compiled, asked):
    context = core().get_default_context("GPU")
    remote = {name: context.create_tensor(ov.Type.f32, ov.Shape([3, 8]), {}) for name in ("x", "sum")}
    for name, tensor in remote.items():
        asked.set_tensor(name, tensor)
    for n in range(2):
        remote["x"].copy_from(ov.Tensor(X + n))
        asked.start_async({"y": Y})
        asked.wait()
        remote["sum"].copy_to(sums := ov.Tensor(ov.Type.f32, [3, 8]))
        check_both({"sum": sums.data, "product": asked.get_tensor("product").data}, X + n)


def test_parts_of_remote_tensors(side):
    request, context = compiled_for(side, 3).create_infer_request(), core().get_default_context("GPU")
    wholes = [context.create_tensor(ov.Type.f32, ov.Shape([6, 8]), {}) for _ in range(2)]
    for name, whole in zip(("x", "sum"), wholes, strict=True):
        whole.copy_from(ov.Tensor(np.concatenate([Y, X])))
        request.set_tensor(name, ov.RemoteTensor(whole, ov.Coordinate([3, 0]), ov.Coordinate([6, 8])))
    request.start_async({"y": Y})
    request.wait()
    wholes[1].copy_to(both := ov.Tensor(ov.Type.f32, [6, 8]))
    check(both.data, np.concatenate([Y, X + Y]))


def test_a_remote_result_takes_the_shape_of_the_call(side):
    request = compiled_for(side, -1).create_infer_request()
    request.set_tensor(
        "sum", remote := core().get_default_context("GPU").create_tensor(ov.Type.f32, ov.Shape([5, 8]), {})
    )
    request.start_async([X, Y])
    request.wait()
    remote.copy_to(sums := ov.Tensor(ov.Type.f32, remote.get_shape()))
    check(sums.data, X + Y)


def test_start_async_with_a_callback(asked):
    seen, done = [], threading.Event()

    def callback(userdata):
        seen.append((userdata, asked.get_tensor("sum").data.copy()))
        done.set()

    asked.set_callback(callback, "first")
    asked.start_async([X, Y], "second")
    assert done.wait(120)
    asked.wait()
    assert asked.wait_for(1000)
    assert (asked.userdata, [userdata for userdata, _ in seen]) == ("second", ["second"])
    check(seen[0][1], X + Y)
    assert asked.latency > 0


def test_a_queue(compiled):
    queue, results = ov.AsyncInferQueue(compiled, 3), {}
    queue.set_callback(lambda request, n: results.update({n: request.get_output_tensor(0).data.copy()}))
    assert isinstance(queue, ov.AsyncInferQueue)
    assert (len(queue), len(list(queue)), queue.is_ready()) == (3, 3, True)
    for n in range(10):
        queue.start_async({"x": X + n, "y": Y}, n)
    queue.wait_all()
    for n in range(10):
        check(results[n], X + n + Y)
    for request, n in zip(queue, queue.userdata, strict=True):
        check_both(request.results, X + n)
    assert 0 <= queue.get_idle_request_id() < 3
    assert len(ov.AsyncInferQueue(compiled)) == compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")


def test_a_queue_on_remote_tensors(compiled):
    queue, context = ov.AsyncInferQueue(compiled, 2), core().get_default_context("GPU")
    tensors = [context.create_tensor(ov.Type.f32, ov.Shape([3, 8]), {}) for _ in queue]
    for n, tensor in enumerate(tensors):
        tensor.copy_from(ov.Tensor(X + n))
        queue[n].set_tensor("x", tensor)
        queue[n].set_tensor("y", ov.Tensor(Y))
    queue.start_async(), queue.start_async(), queue.wait_all()
    assert [queue[n].get_tensor("sum").size for n in range(2)] == [X.size] * 2
    for n, request in enumerate(queue):
        check_both(request.results, X + n)


def test_a_callbacks_error_reaches_the_caller(compiled):
    queue = ov.AsyncInferQueue(compiled, 1)
    queue.set_callback(lambda *_: 1 / 0)
    queue.start_async([X, Y])
    with pytest.raises(ZeroDivisionError):
        queue.wait_all()


def test_requests_on_several_threads(compiled):
    def work(n):
        request = compiled.create_infer_request()
        for step in range(20):
            check_both(request.infer([X + n, Y * step]), X + n, Y * step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_wrong_tensors_raise_and_spoil_nothing(compiled, asked):
    queue = ov.AsyncInferQueue(compiled, 1)
    mistakes = [
        lambda: asked.infer([normal(3, 9), Y], share_inputs=True),
        lambda: asked.set_tensor("x", ov.Tensor(X.astype(np.int32))),
        lambda: asked.set_tensor("z", ov.Tensor(X)),
        asked.get_input_tensor,
        lambda: asked.get_output_tensor(2),
        lambda: (queue.start_async([normal(3, 9), Y], share_inputs=True), queue.wait_all()),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError):
            mistake()
    check_both(asked.infer([X, Y]))


def test_properties_and_the_runtime_model(compiled):
    assert compiled.get_property("NETWORK_NAME")
    assert compiled.get_property(ov.properties.hint.inference_precision) == ov.Type.f32
    assert "GPU" in str(compiled.get_property("EXECUTION_DEVICES"))
    for name in compiled.get_property("SUPPORTED_PROPERTIES").keys() - {"RUNTIME_REQUIREMENTS"}:
        compiled.get_property(name)
    runtime = compiled.get_runtime_model()
    assert (len(runtime.inputs), len(runtime.outputs)) == (2, 2)
    assert all(node.get_rt_info()["layerType"].astype(str) for node in runtime.get_ops())


def test_profiling(side):
    request = compile_for(side, two_ways(3), PERF_COUNT=True).create_infer_request()
    check_both(request.infer([X, Y]))
    ran = [line for line in request.get_profiling_info() if line.status == ov.ProfilingInfo.Status.EXECUTED]
    assert ran
    launches = {"stock": 0, "plugin": 2, "resident": 1}  # only the engine can run both side by side
    assert sum(line.exec_type.startswith("mlir_all_") for line in ran) == launches[side]


def test_export_and_import(side):
    compiled, stream = compiled_for(side, 3), io.BytesIO()
    compiled.export_model(stream)
    for blob in (stream, compiled.export_model(), stream.getvalue()):
        check_both(core().import_model(blob, "GPU")([X.copy(), Y.copy()]))


def test_cache_dir(side, tmp_path):
    for is_second in (False, True):
        compiled = compile_for(side, two_ways(3), CACHE_DIR=str(tmp_path))
        check_both(compiled.infer_new_request([X, Y]))
        assert compiled.get_property("LOADED_FROM_CACHE") == is_second
    assert list(tmp_path.glob("*.blob"))
