"""Device names, properties, remote contexts and remote tensors."""

from dataclasses import replace
from unittest import mock

import numpy as np
import openvino as ov
import pyopencl as cl
import pytest
from openvino.preprocess import ColorFormat, PrePostProcessor

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from support import processes
from support.models import attention, model_of, normal, sdpa, small_attention
from support.routes import PLUGIN, core, has_cpu_plugin, kernels_run_by, launches, layers_in, mlir_ops, needs_cpu_plugin

pytestmark = pytest.mark.gpu
ON = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32"}
spell = hex if ov.__version__.startswith("2026.4") else int
OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


def handle(remote, name):
    return int(remote.get_params()[name].astype(str), 16)


@pytest.fixture
def plugins():
    return cl.Context.from_int_ptr(handle(core().get_default_context("GPU"), "OCL_CONTEXT"))


@pytest.fixture
def own_context(plugins):
    if "NVIDIA" in plugins.devices[0].vendor:
        pytest.skip("the plugin can't share a user's context on NVIDIA")
    return cl.Context(plugins.devices)


def shared(context, **more):
    return core().create_context("GPU", {"CONTEXT_TYPE": "OCL", "OCL_CONTEXT": spell(context.int_ptr), **more})


def wrap(remote, memory, shape, kind="OCL_BUFFER", type_=ov.Type.f32):
    address = memory if isinstance(memory, int) else memory.int_ptr
    return remote.create_tensor(type_, ov.Shape(shape), {"SHARED_MEM_TYPE": kind, "MEM_HANDLE": spell(address)})


def skip_without_auto(device):
    if (device or "AUTO").startswith("AUTO") and not has_cpu_plugin():
        pytest.skip("an OpenVINO without the CPU plugin has no AUTO either")


def test_the_default_device_is_on_the_context_of_later_cores():
    code = """
from ov_mlir_ext.op.devices import device_of_context
assert default_device() is device_of_context(ov.Core().get_default_context("GPU"))
"""
    processes.run(code)


def test_evaluate_on_the_bare_driver():
    """with-cpu-as-gpu keeps every program alive, which would hide one that we let go of too early."""
    code = """
model, arrays, expected = small_attention()
EVALUATE.check(EVALUATE.run(model, *arrays)[0], expected)
"""
    processes.run(code, OPENCL_LAYERS="", OV_MLIR_DEVICE=default_device().queue.device.platform.name)


def route_of(compiled):
    _, arrays, expected = small_attention()
    assert kernels_run_by(compiled, lambda: PLUGIN.check(compiled(arrays)[0], expected)) == ["attention"]
    return "plugin" if layers_in(compiled) else ov_mlir_ext.what_runs(compiled).partitions[0].route


@pytest.mark.parametrize(
    ("device", "config"),
    [
        ("AUTO", ON | {"ENABLE_STARTUP_FALLBACK": True}),
        (None, ON | {"PERFORMANCE_HINT": "CUMULATIVE_THROUGHPUT"}),
        ("AUTO:GPU,CPU", {"DEVICE_PROPERTIES": {"GPU": ON}}),
        ("GPU", {"DEVICE_PROPERTIES": {"GPU": ON}}),
        ("GPU", ON | {"DEVICE_ID": "0"}),
        ("GPU", ON | {"PERFORMANCE_HINT": "THROUGHPUT"}),
        ("GPU.0", ON | {"NUM_STREAMS": "2"}),
    ],
    ids=str,
)
def test_ways_to_ask_for_the_gpu(device, config, gpu_route):
    skip_without_auto(device)
    assert route_of(core().compile_model(small_attention()[0], device, config)) == gpu_route


@pytest.mark.parametrize(
    ("set_for", "device"), [((), "GPU"), (["GPU"], "GPU.0"), (["GPU.0"], "GPU"), (["GPU"], "AUTO")]
)
def test_set_property(set_for, device, gpu_route):
    skip_without_auto(device)
    own = ov_mlir_ext.Core()
    own.set_property(*set_for, {"GPU_ENABLE_MLIR": True})
    own.set_property("GPU", {ov.properties.hint.inference_precision: ov.Type.f32})
    assert route_of(own.compile_model(small_attention()[0], device)) == gpu_route


@needs_cpu_plugin
def test_auto_takes_a_converted_model_to_the_gpu(gpu_route):
    model = ov_mlir_ext.transform(small_attention()[0])
    assert route_of(core().compile_model(model, "AUTO", {"INFERENCE_PRECISION_HINT": "f32"})) == gpu_route


@needs_cpu_plugin
@pytest.mark.parametrize("device", ["HETERO:GPU,CPU", "AUTO:CPU"])
def test_a_listed_cpu_calls_the_op(device):
    _, arrays, expected = small_attention()
    model = model_of(lambda *x: ov.opset13.negative(sdpa(*x)), *arrays)
    exact = {"DEVICE_PROPERTIES": {name: {"INFERENCE_PRECISION_HINT": "f32"} for name in ("CPU", "GPU")}}
    with launches() as seen:
        PLUGIN.check(core().compile_model(model, device, {"GPU_ENABLE_MLIR": True} | exact)(arrays)[0], -expected)
    assert seen


@pytest.mark.parametrize("device", ["HETERO:GPU", "BATCH:GPU(4)", "MULTI:GPU.0,GPU.1"])
def test_other_composite_devices_are_refused(device):
    with pytest.raises(ov_mlir_ext.ConfigError, match="can't be told of custom layers"):
        core().compile_model(small_attention()[0], device, ON)


@pytest.mark.parametrize("more", [{}, {"OCL_CONTEXT_DEVICE_ID": 0}, {"TILE_ID": 0}], ids=str)
def test_a_users_context(own_context, more, gpu_route):
    assert route_of(core().compile_model(small_attention()[0], shared(own_context, **more), ON)) == gpu_route


@needs_cpu_plugin
def test_the_device_id_picks_among_a_contexts_devices(own_context):
    (whole,) = own_context.devices
    if cl.device_partition_property.EQUALLY not in whole.partition_properties or whole.max_compute_units < 2:
        pytest.skip("the device can't stand in for two")
    both = cl.Context([whole.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[0], whole])
    model, arrays, expected = small_attention()
    bound = ov_mlir_ext.transform(model, context=shared(both, OCL_CONTEXT_DEVICE_ID=1))
    with launches() as seen:
        PLUGIN.check(core().compile_model(bound, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0], expected)
    assert [queue.device for queue, _ in seen] == [whole]


def gated_inputs(queue, arrays):
    """Buffers that hold zeros until the returned event is set, and the events of their filling."""
    context, gate = queue.context, cl.UserEvent(queue.context)
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array * 0) for array in arrays]
    pairs = zip(buffers, arrays, strict=True)
    return buffers, gate, [cl.enqueue_copy(queue, *pair, wait_for=[gate], is_blocking=False) for pair in pairs]


def chained_attention():
    arrays = small_attention()[1]
    model = model_of(lambda q, k, v: sdpa(sdpa(q, k, v), k, v), *arrays)
    return model, arrays, attention(attention(*arrays), *arrays[1:])


@pytest.mark.parametrize("order", [0, OUT_OF_ORDER])
def test_enqueue_waits_for_events_and_returns_one(plugins, order):
    (model, arrays, expected), remote = chained_attention(), core().get_default_context("GPU")
    queue, other = cl.CommandQueue(plugins, properties=order), cl.CommandQueue(plugins)
    (op,) = mlir_ops(ov_mlir_ext.transform(model, "*", context=queue))
    result, actual = cl.Buffer(plugins, 0, arrays[0].nbytes), np.empty_like(arrays[0])
    outputs = [wrap(remote, result, actual.shape)]
    op.enqueue(outputs, [remote.create_tensor(ov.Type.f32, ov.Shape(a.shape), {}) for a in arrays]).wait()  # it builds
    buffers, gate, filled = gated_inputs(other, arrays)
    with launches() as seen:
        done = op.enqueue(outputs, [wrap(remote, buffer, actual.shape) for buffer in buffers], filled)
    was_done = done.command_execution_status == cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    cl.enqueue_copy(other, actual, result, wait_for=[done])
    assert not was_done
    assert [own.int_ptr for own, _ in seen] == [queue.int_ptr] * 2
    PLUGIN.check(actual, expected)
    with pytest.raises(ov_mlir_ext.InputError, match="remote tensors alone"):
        op.enqueue(outputs, [*map(ov.Tensor, arrays)])
    with pytest.raises(ov_mlir_ext.InputError, match="also another output, or an input"):
        op.enqueue(outputs, outputs * 3)


@pytest.mark.parametrize("order", [0, OUT_OF_ORDER])
def test_a_model_runs_on_a_users_queue(own_context, order, gpu_route):
    (model, arrays, expected), queue = chained_attention(), cl.CommandQueue(own_context, properties=order)
    remote = shared(own_context, OCL_QUEUE=spell(queue.int_ptr))
    compiled = core().compile_model(model, remote, ON)
    request, actual = compiled.create_infer_request(), np.empty_like(arrays[0])
    result, (buffers, gate, filled) = cl.Buffer(own_context, 0, actual.nbytes), gated_inputs(queue, arrays)
    gate.set_status(cl.command_execution_status.COMPLETE)
    for port, buffer in zip([*compiled.inputs, compiled.output()], [*buffers, result], strict=True):
        request.set_tensor(port.any_name, wrap(remote, buffer, actual.shape))
    cl.enqueue_barrier(queue, wait_for=filled)
    assert kernels_run_by(compiled, request.start_async) == ["attention"] * 2
    cl.enqueue_copy(queue, actual, result, wait_for=[cl.enqueue_marker(queue)])
    PLUGIN.check(actual, expected)
    assert bool(layers_in(compiled)) == (gpu_route == "plugin")


def test_a_call_that_leaves_the_range_of_f16_is_repeated_before_the_users_next_kernel(own_context, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")
    x, weights, queue = normal(32, 64) * 1e5, normal(64, 64), cl.CommandQueue(own_context)
    remote = shared(own_context, OCL_QUEUE=spell(queue.int_ptr))
    model = model_of(lambda p: ov.opset13.matmul(p, weights, False, False), x)
    compiled = core().compile_model(model, remote, {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"})
    request, actual = compiled.create_infer_request(), np.empty_like(x)
    source, result = (cl.Buffer(own_context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for _ in range(2))
    for port, buffer in ((compiled.input(), source), (compiled.output(), result)):
        request.set_tensor(port.any_name, wrap(remote, buffer, x.shape))
    assert "contraction" in kernels_run_by(compiled, request.start_async)
    cl.enqueue_copy(queue, actual, result)
    PLUGIN.check(actual, x.astype(np.float64) @ weights, 1.6e-2)
    assert not kernels_run_by(compiled, request.wait)


@pytest.mark.parametrize("launcher", ["evaluate", "plugin", "resident"])
@pytest.mark.parametrize("kind", ["USM_DEVICE_BUFFER", "USM_HOST_BUFFER", "USM_USER_BUFFER"])
def test_usm_tensors_are_used_in_place(plugins, kind, launcher):
    if "cl_intel_unified_shared_memory" not in plugins.devices[0].extensions:
        pytest.skip("the device has no USM")
    (model, arrays, expected), remote = small_attention(), core().get_default_context("GPU")
    shape, made = ov.Shape(expected.shape), {"SHARED_MEM_TYPE": kind.replace("USER", "DEVICE")}
    owners = tensors = [remote.create_tensor(ov.Type.f32, shape, made) for _ in range(4)]
    for tensor, array in zip(owners, arrays, strict=False):
        tensor.copy_from(ov.Tensor(array))
    if "USER" in kind:
        tensors = [wrap(remote, handle(owner, "MEM_HANDLE"), shape, kind) for owner in owners]
    if launcher == "evaluate":
        converted = ov_mlir_ext.transform(model)
        target_for(default_device())  # the self-check uploads its inputs
        with mock.patch.object(cl, "enqueue_copy", side_effect=AssertionError("it copied")), launches() as seen:
            mlir_ops(converted)[0].evaluate(tensors[3:], tensors[:3])
        assert seen
    else:
        compiled = core().compile_model(model, remote, ON | {"MLIR_ROUTE": launcher})
        request = compiled.create_infer_request()
        for port, tensor in zip([*compiled.inputs, compiled.output()], tensors, strict=True):
            request.set_tensor(port.any_name, tensor)
        with mock.patch.object(cl, "enqueue_copy", side_effect=AssertionError("it copied")):
            assert kernels_run_by(compiled, lambda: (request.start_async(), request.wait()))
    owners[3].copy_to(result := ov.Tensor(ov.Type.f32, shape))
    PLUGIN.check(result.data, expected)


def test_a_part_of_a_remote_tensor_is_not_mistaken_for_its_start():
    model, remote = small_attention()[0], core().get_default_context("GPU")
    whole, output = (remote.create_tensor(ov.Type.f32, ov.Shape([n, 3, 20, 16]), {}) for n in (4, 2))
    part = ov.RemoteTensor(whole, ov.Coordinate([2, 0, 0, 0]), ov.Coordinate([4, 3, 20, 16]))
    converted = ov_mlir_ext.transform(model)
    with pytest.raises(ov_mlir_ext.InputError, match="part of another"):
        mlir_ops(converted)[0].evaluate([output], [part] * 3)


def test_an_image_passes_through_native_nodes_and_evaluate_refuses_it(plugins):
    remote, grey = core().get_default_context("GPU"), (np.abs(normal(1, 8, 16, 1)) * 50).astype(np.uint8)
    form = cl.ImageFormat(cl.channel_order.R, cl.channel_type.UNORM_INT8)
    image = cl.create_image(plugins, cl.mem_flags.COPY_HOST_PTR, form, shape=(16, 8), hostbuf=grey)
    tensor = wrap(remote, image, grey.shape, "OCL_IMAGE2D", ov.Type.u8)
    model = model_of(ov.opset13.negative, normal(1, 1, 8, 16))
    converted = ov_mlir_ext.transform(model, "*")
    with pytest.raises(ov_mlir_ext.InputError, match="not OCL_IMAGE2D"):
        mlir_ops(converted)[0].evaluate([ov.Tensor(ov.Type.f32, [0])], [tensor])

    steps = PrePostProcessor(model)
    described = steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    described.set_color_format(ColorFormat.GRAY).set_memory_type("GPU_SURFACE")
    steps.input().model().set_layout(ov.Layout("NCHW"))
    built, results = steps.build(), []
    for config in ({"MLIR_PATTERNS": "none=Relu"}, {"MLIR_PATTERNS": "*"}):
        compiled = core().compile_model(built, remote, ON | config)
        request = compiled.create_infer_request()
        request.set_tensor(compiled.input().any_name, tensor)
        results.append(request.infer()[0])
    assert layers_in(compiled) == ["map"]
    PLUGIN.check(*results[::-1])  # the plugin scales a surface's values, so it is the reference


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["evaluate", "resident"])
def test_2d_block_loads_never_get_a_pointer_within_a_cache_line(plugins, launcher, monkeypatch):
    """The twin would give NaN for one."""
    if "cl_intel_unified_shared_memory" not in plugins.devices[0].extensions:
        pytest.skip("the device has no USM")
    device, remote, xe2 = (
        default_device(),
        core().get_default_context("GPU"),
        choose_target(default_device().info, "xe2"),
    )
    monkeypatch.setattr(device, "info", replace(device.info, extensions=frozenset(["cl_intel_subgroup_2d_block_io"])))
    monkeypatch.setattr(self_check, "choose_target", lambda *_: xe2)
    monkeypatch.setattr(self_check, "require", lambda *_: None)
    x, half = normal(64, 64, dtype=np.float16), ov.Type.f16
    owner = remote.create_tensor(half, ov.Shape([8 + x.size]), {"SHARED_MEM_TYPE": "USM_DEVICE_BUFFER"})
    owner.copy_from(ov.Tensor(np.concatenate([x[0, :8], x.ravel()])))
    tensor = wrap(remote, handle(owner, "MEM_HANDLE") + 16, x.shape, "USM_USER_BUFFER", half)
    model, result = model_of(lambda p: ov.opset13.matmul(p, p, False, True), x), ov.Tensor(half, x.shape)
    with launches() as seen:
        if launcher == "evaluate":
            converted = ov_mlir_ext.transform(model, "*")
            mlir_ops(converted)[0].evaluate([result], [tensor])
        else:
            compiled = core().compile_model(model, remote, ON | {"MLIR_ROUTE": launcher})
            request = compiled.create_infer_request()
            request.set_tensor(compiled.input().any_name, tensor)
            result = ov.Tensor(request.infer()[0])
    assert seen
    PLUGIN.check(result.data, x.astype(float) @ x.T)
