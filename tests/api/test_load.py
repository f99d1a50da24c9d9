"""Many requests, many threads, many models, and the end of the process."""

import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest

import ov_mlir_ext
from support import processes
from support.models import attention, normal, small_attention
from support.routes import EVALUATE, HOSTS, core, launches, layers_in, mlir_ops, needs_cpu_plugin, on_both_hosts

ON = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": "2"}


def feed(number):
    rng = np.random.default_rng(number)
    batch, queries, keys = rng.integers(1, [3, 40, 40])
    return [normal(batch, 3, length, 16, seed=3 * number + n) for n, length in enumerate((queries, keys, keys))]


@on_both_hosts
def test_2000_overlapping_requests_of_changing_shapes(host):
    compiled, results = core().compile_model(small_attention(dynamic=(0, 2))[0], host, ON), {}
    queue = ov.AsyncInferQueue(compiled, 4)
    queue.set_callback(lambda request, number: results.update({number: request.get_output_tensor().data.copy()}))
    with launches() as seen:
        for number in range(2000):
            queue.start_async(feed(number), number)
        queue.wait_all()
    assert len(seen) >= 2000 or layers_in(compiled)
    for number in range(2000):
        EVALUATE.check(results[number], attention(*feed(number)))


@on_both_hosts
def test_8_threads_on_one_compiled_model(host):
    compiled = core().compile_model(small_attention(dynamic=(0, 2))[0], host, ON)

    def work(thread):
        request = compiled.create_infer_request()
        for arrays in map(feed, range(thread, 400, 8)):
            EVALUATE.check(request.infer(arrays)[0], attention(*arrays))

    with launches() as seen, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(seen) >= 400 or layers_in(compiled)


REPEATED = """
import gc, subprocess
def megabytes():
    gc.collect()
    own = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    if default_device().info.nvidia_capability:  # elsewhere, the device's memory is the host's
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        lines = subprocess.run(query, capture_output=True, check=True, text=True).stdout.splitlines()
        own += int(dict(line.split(", ") for line in lines)[str(os.getpid())])
    return own

x, host, length = normal(2, 5000), sys.argv[1], int(sys.argv[2])
for round_ in range(20):
    weights, parameter = np.full((5000, 5000), round_ + 1, np.float32), ops.parameter([length, 5000], np.float32)
    model = ov.Model([ops.matmul(parameter, weights, False, True)], [parameter])
    if host == "stock":
        own = ov.Core()
        compiled = own.compile_model(ov_mlir_ext.transform(model, "*"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    else:
        compiled = ov_mlir_ext.Core().compile_model(model, host, ON)
    request = compiled.create_infer_request()
    is_in_plugin = host == "GPU" and layers_in(compiled)
    del model, weights, compiled
    with launches() as seen:
        EVALUATE.check(request.infer(x)[0][:, 0], x.astype(np.float64).sum(1) * (round_ + 1))
    assert seen or is_in_plugin
    del request
    print(megabytes())
"""


@pytest.mark.parametrize(
    ("host", "length"),
    [
        pytest.param("CPU", 2, marks=[needs_cpu_plugin, pytest.mark.slow]),
        pytest.param("stock", 2, marks=[needs_cpu_plugin, pytest.mark.slow]),
        pytest.param("GPU", 2, marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("GPU", -1, marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_compiling_and_dropping_100_megabytes_20_times_leaves_memory_flat(host, length):
    if host == "GPU" and "OPENCL_LAYERS" in os.environ:
        pytest.skip("with-cpu-as-gpu frees no program")
    used = [float(line) for line in processes.run(REPEATED, host, length).split()]
    assert max(used[-5:]) - max(used[:5]) < 100  # less than one model in 15


def test_an_op_is_released_only_once_nothing_holds_it():
    model, arrays, expected = small_attention()
    (op,) = mlir_ops(ov_mlir_ext.transform(model))
    output, function = op.output(0), weakref.ref(op.function)
    del op
    ov_mlir_ext.transform(model)
    result = ov.Tensor(ov.Type.f32, [0])
    output.get_node().evaluate([result], [*map(ov.Tensor, arrays)])
    EVALUATE.check(result.data, expected)
    del output
    ov_mlir_ext.transform(model), gc.collect()
    assert function() is None


BUSY = """
model, arrays = small_attention(dynamic=(2,))[0], [normal(2, 3, 700, 16, seed=n) for n in range(3)]
if sys.argv[1] == "stock AUTO":
    compiled = ov.Core().compile_model(ov_mlir_ext.transform(model), "AUTO")
else:
    compiled = core().compile_model(model, sys.argv[1], ON)
request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 4)
def keep_busy(length):
    request.start_async([array[:, :, :length].copy() for array in arrays])
    for n in range(4):
        queue.start_async([array[:, :, : length - n - 1].copy() for array in arrays])
"""


@pytest.mark.parametrize(
    "host",
    [
        *HOSTS,
        pytest.param("AUTO", marks=[pytest.mark.gpu, needs_cpu_plugin]),
        pytest.param("stock AUTO", marks=[pytest.mark.gpu, needs_cpu_plugin]),
    ],
)
def test_the_process_ends_cleanly_with_requests_in_flight(host):
    assert processes.run(BUSY + "keep_busy(700); print('ends')", host) == "ends\n"


@needs_cpu_plugin
def test_the_process_ends_cleanly_after_a_queues_callback_has_failed():
    code = """
import contextlib
queue.set_callback(lambda *_: 1 / 0)
queue.start_async(arrays)
with contextlib.suppress(ZeroDivisionError):
    queue.wait_all()
print("ends")
"""
    assert processes.run(BUSY + code, "CPU") == "ends\n"


@pytest.mark.gpu
@needs_cpu_plugin
def test_dropping_a_model_that_was_just_compiled_for_auto():
    code = """
import faulthandler
faulthandler.dump_traceback_later(90, exit=True)
model, arrays, expected = small_attention()
model = ov_mlir_ext.transform(model)
for compile_model in [core().compile_model, ov.Core().compile_model, ov.compile_model] * 3:
    compile_model(model, "AUTO")
with launches() as seen:
    EVALUATE.check(ov.Core().compile_model(model, config={"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0], expected)
assert seen
"""
    processes.run(code)


@processes.needs_posix
def test_the_cpu_drivers_leave_the_programs_signal_handlers_alone():
    before = """
import ctypes, signal
def handler():
    action = (ctypes.c_size_t * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
    return action[0]
pythons = handler()
"""
    processes.run("default_device(); assert handler() == pythons", before=before, OV_MLIR_DEVICE="cpu")


@processes.needs_posix
@on_both_hosts
def test_ctrl_c(host):
    loop = """
for n in range(10**6):
    keep_busy(700 - n % 50)
    print(flush=True) if n == 1 else None
    request.wait()
"""
    process = processes.start(BUSY + loop, host)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    processes.output_of(process, -signal.SIGINT)
