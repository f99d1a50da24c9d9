"""Every route but the GPU plugin's runs the same kernels, through the same engine."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.pinned import Pinned
from support.models import encoder, model_of, normal
from support.programs import probes_for
from support.routes import EVALUATE, Route, launches, mlir_ops

NEGATE = """func.func @negate(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.negf %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


@pytest.mark.gpu
@pytest.mark.cpu_plugin
@pytest.mark.parametrize("length", [1, 40])
def test_a_model_has_the_same_kernels_through_evaluate_as_when_resident(length, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    target_for(default_device())  # the self-check has kernels too
    (model, reference), x, built = encoder(-1, -1, layers=1, weight_type=np.float16), normal(1, length, 64), {}
    for launcher in ("resident", "evaluate"):
        with mock.patch.object(Device, "copy_of", autospec=True, side_effect=Device.copy_of) as bound:
            session = Route(launcher, None, "f32").open(model)
            for _ in ("loading the weights", "a plain call"):
                EVALUATE.check(session(x)[0], reference(x))
        sources = {own.int_ptr: kernel.source for (kernel, _), own in bound.call_args.args[0]._kernels.items()}
        built[launcher] = session.kernels, [sources[call.args[1].int_ptr] for call in bound.mock_calls]
    assert built["evaluate"] == built["resident"]


def test_the_self_check_builds_the_forms_that_only_we_launch():
    kernels = [x.kernel for probe in probes_for(offline_target("nvidia")) for x in probe.program.launches]
    assert any(kernel.more_outputs for kernel in kernels)
    assert any(kernel.notes for kernel in kernels)


def test_calls_that_nobody_waits_for_keep_their_own_sizes():
    queue = cl.CommandQueue(default_device().context)
    negate, gate = ov_mlir_ext.compile_mlir(NEGATE, queue), cl.UserEvent(queue.context)
    arrays = [normal(length) for length in (5, 300, 0, 17, 17, 300)]
    inputs = [cl_array.to_device(queue, array) for array in arrays]
    inputs[0].add_event(gate)
    try:
        with launches() as seen:
            results = [negate(x) for x in inputs]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert len(seen) == 5
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result.get(), -array)


def evaluate(op, *arrays):
    result = ov.Tensor(ov.Type.f32, [0])
    with launches() as seen:
        op.evaluate([result], [*map(ov.Tensor, arrays)])
    assert seen
    return result.data


def test_ops_share_their_pinned_memory_and_keep_none_of_the_callers():
    x = normal(64, 1024)
    rewritten = ov_mlir_ext.transform(model_of(lambda p: ops.abs(ops.negative(p)), x), "a=Abs;n=Negative")
    first, second = mlir_ops(rewritten)
    with mock.patch.object(Pinned, "array", autospec=True, side_effect=Pinned.array) as spy:
        np.testing.assert_array_equal(evaluate(second, evaluate(first, x).copy()), abs(x))
    assert len({id(call.args[0]) for call in spy.mock_calls if np.prod(call.args[1]) == x.size}) == 2
    (model,) = first._evaluator.models.values()
    assert not any(slot.tensor for instance in model._idle for slot in (*instance.inputs, *instance.outputs))


@pytest.mark.parametrize("kilobytes", [1, 300, 2000, 9000])
def test_host_tensors_of_each_size_that_is_copied_in_its_own_way(kilobytes):
    (op,) = mlir_ops(ov_mlir_ext.transform(model_of(ops.negative, normal(9), dynamic=[0]), "*"))
    x = normal(kilobytes * 256 + 3)
    np.testing.assert_array_equal(evaluate(op, x), -x)
    in_place = ov.Tensor(x.copy())
    op.evaluate([in_place], [in_place])
    np.testing.assert_array_equal(in_place.data, -x)


def test_threads_call_one_op_at_once():
    (op,) = mlir_ops(ov_mlir_ext.transform(model_of(ops.negative, normal(9), dynamic=[0]), "*"))

    def is_right(seed):
        x, result = normal(1 + seed * 997, seed=seed), ov.Tensor(ov.Type.f32, [0])
        return op.evaluate([result], [ov.Tensor(x)]) and np.array_equal(result.data, -x)

    with launches() as seen, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(60)))
    assert len(seen) == 60


def test_a_constant_may_feed_a_dynamic_port():
    x, y = normal(7), normal(7, seed=1)
    (op,) = mlir_ops(ov_mlir_ext.transform(model_of(ops.subtract, x, y, dynamic=[0]), "*"))
    op.input(1).replace_source_output(ops.constant(y).output(0))
    np.testing.assert_array_equal(evaluate(op, x, y * 0), x - y)
