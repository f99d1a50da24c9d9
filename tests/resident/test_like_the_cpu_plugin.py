"""Corners of a request's behaviour, in which the CPU plugin shows what is right."""

import contextlib
import threading
import time
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support import processes
from support.routes import RESIDENT, core, needs_cpu_plugin

pytestmark = pytest.mark.gpu


def full(value, rows=4):
    return np.full((rows, 16), value, np.float32)


@cache
def compiled_for(side):
    x, y = (ops.parameter([-1, 16], np.float32) for _ in "xy")
    model = ov.Model([ops.relu(x), x + y], [x, y])
    model.input(0).get_rt_info()["unit"], model.output(1).get_rt_info()["classes"] = "<metre>", 7
    return core().compile_model(model, side, RESIDENT.config if side == "GPU" else {})


@pytest.fixture(params=["GPU", pytest.param("CPU", marks=needs_cpu_plugin)])
def compiled(request):
    return compiled_for(request.param)


def test_a_callback_sees_its_own_call():
    """The plugins have a narrow race here."""
    request, seen = compiled_for("GPU").create_infer_request(), []
    request.set_callback(lambda n: (time.sleep(0.002), seen.append((n, request.get_output_tensor(0).data[0, 0]))), 0)
    for n in range(20):
        request.start_async([full(n)] * 2, n)
    request.wait()
    assert seen == [(n, n) for n in range(20)]


def test_a_shared_input_stays_shared_after_a_look(compiled):
    request, array = compiled.create_infer_request(), full(1)
    request.infer([array, full(1)], share_inputs=True), request.get_input_tensor(0)
    array[:] = 5
    assert request.infer()[0][0, 0] == 5


def test_an_unshared_input_stays_so_after_a_refusal(compiled):
    request, array = compiled.create_infer_request(), full(5)
    with pytest.raises((RuntimeError, ov_mlir_ext.InputError)):
        request.infer([array, np.ones((4, 3), np.float32)])
    array[:] = 9
    assert request.infer({1: full(0)})[0][0, 0] == 5


def test_waiting_on_a_queues_request_covers_its_callback(compiled):
    queue, done = ov.AsyncInferQueue(compiled, 1), threading.Event()
    queue.set_callback(lambda *_: (time.sleep(0.1), done.set()))
    queue.start_async([full(1)] * 2), queue[0].wait()
    assert done.is_set()
    queue.wait_all()


def test_an_old_error_is_not_raised_again(compiled):
    request = compiled.create_infer_request()
    request.set_callback(lambda _: None, 0)
    with contextlib.suppress(RuntimeError):
        request.start_async([full(1), full(1, rows=3)]), request.wait()
    request.infer([full(1)] * 2), request.wait()
    assert request.results[1][0, 0] == 2


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_large_input_of_a_subclass_of_ndarray(compiled):
    assert (compiled([np.matrix(full(1, rows=40_000))] * 2)[1] == 2).all()


def check_rt_info(compiled):
    assert compiled.input(0).get_rt_info()["unit"].astype(str) == "<metre>"
    assert compiled.output(1).get_rt_info()["classes"].value == 7


def test_ports_keep_their_rt_info(compiled):
    check_rt_info(compiled)


def test_ports_keep_their_rt_info_through_an_export():
    check_rt_info(core().import_model(compiled_for("GPU").export_model(), "GPU"))


def test_compiling_and_queues_after_the_main_thread_has_returned():
    code = """
import threading
def serve():
    threading.main_thread().join()
    x = normal(4, 9)
    compiled = core().compile_model(model_of(lambda p: ops.softmax(ops.softmax(p, 0), 1), x), "GPU", ON)
    queue = ov.AsyncInferQueue(compiled, 2)
    queue.start_async([x]), queue.wait_all()
    RESIDENT.check(queue[0].results[0], softmax(softmax(x, 0)))
    print(ov_mlir_ext.what_runs(compiled).partitions[0].route)
threading.Thread(target=serve).start()
"""
    assert processes.run(code, OV_MLIR_CACHE_SIZE=0) == "resident\n"
