"""Your own OpenCL kernels and a model, on one queue and one set of buffers. Nothing is copied between them."""

import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl

import ov_mlir_ext

SHAPE = (1, 4, 128, 64)
MINE = """
__kernel void fill(__global float* x) { x[get_global_id(0)] = sin((float)get_global_id(0)); }
__kernel void twice(__global float* y) { y[get_global_id(0)] *= 2; }
"""

core = ov.Core()
core.add_extension(ov_mlir_ext.MLIROp)
remote = core.get_default_context("GPU")
context = cl.Context.from_int_ptr(int(remote.get_params()["OCL_CONTEXT"].astype(str), 16))
queue = cl.CommandQueue(context)
spell = hex if ov.__version__.startswith("2026.4") else int  # how OpenVINO takes a handle


def tensor_on(buffer):
    handles = {"SHARED_MEM_TYPE": "OCL_BUFFER", "MEM_HANDLE": spell(buffer.int_ptr)}
    return remote.create_tensor(ov.Type.f32, ov.Shape(SHAPE), handles)


x = ops.parameter(SHAPE, np.float32)
model = ov.Model([ops.scaled_dot_product_attention(x, x, x)], [x])
count, mine = int(np.prod(SHAPE)), cl.Program(context, MINE).build()
source, result = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * count) for _ in range(2))
filled = mine.fill(queue, (count,), None, source)

if "NVIDIA" not in queue.device.vendor:
    # The GPU plugin runs the whole model on our queue, so start_async only enqueues.
    handles = {"CONTEXT_TYPE": "OCL", "OCL_CONTEXT": spell(context.int_ptr), "OCL_QUEUE": spell(queue.int_ptr)}
    remote = core.create_context("GPU", handles)
    compiled = core.compile_model(model, remote, {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32"})
    execution = ov_mlir_ext.what_runs(compiled)
    print(execution)
    if not execution:
        sys.exit(1)
    request = compiled.create_infer_request()
    request.set_tensor(compiled.input().any_name, tensor_on(source))
    request.set_tensor(compiled.output().any_name, tensor_on(result))
    request.start_async()
    done = cl.enqueue_marker(queue)
else:
    # There the plugin can't take a queue. A model that is one MLIROp can do without the plugin, on any device.
    converted = ov_mlir_ext.transform(model, "*", context=queue)
    (op,) = (node for node in converted.get_ops() if isinstance(node, ov_mlir_ext.MLIROp))
    done = op.enqueue([tensor_on(result)], [tensor_on(source)], wait_for=[filled])  # raises if it can't build
    print(f"MLIR kernels: enqueued directly, on {queue.device.name}")

mine.twice(queue, (count,), None, result, wait_for=[done])
actual = np.empty(SHAPE, np.float32)
cl.enqueue_copy(queue, actual, result)

values = np.sin(np.arange(count)).reshape(SHAPE)
weights = np.exp(values @ values.mT / 8)
print(
    f"largest difference from NumPy: {np.abs(actual - 2 * weights / weights.sum(-1, keepdims=True) @ values).max():.1e}"
)
