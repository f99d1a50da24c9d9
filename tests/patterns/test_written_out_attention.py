"""The default patterns find attention that is written as MatMul, Softmax and MatMul."""

import numpy as np
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.op.mlir_op import mlir_ops
from support.models import attention, integers, model_of, normal
from support.routes import EVALUATE, core, launches, needs_cpu_plugin

ARRAYS = [normal(2, 3, 20, 16, seed=n) for n in range(3)]


def weights_of(q, k, axis=-1):
    return ops.softmax(ops.matmul(q, k, False, True) * ops.constant(0.25, np.float32), axis)


def plain(q, k, v):
    return ops.matmul(weights_of(q, k), v, False, False)


def with_batched_matmuls(q, k, v):
    """PyTorch's decomposition multiplies in three dimensions."""
    q, k, v = (ops.reshape(x, integers(6, -1, 16), False) for x in (q, k, v))
    scores = ops.reshape(ops.matmul(q, k, False, True), integers(2, 3, 20, 20), False) / ops.constant(4, np.float32)
    weights = ops.reshape(ops.softmax(scores, 3), integers(6, 20, 20), False)
    return ops.reshape(ops.matmul(weights, v, False, False), integers(2, 3, 20, 16), False)


def spelled_out(q, k, v, axis_of_sum=-1):
    """As torch.compile's back end writes it."""
    scores = ops.matmul(q, k, False, True) * ops.constant(0.25, np.float32)
    powers = ops.exp(scores - ops.reduce_max(scores, integers(3), True))
    weights = powers / ops.reduce_sum(powers, integers(axis_of_sum), True)
    weights = ops.broadcast(weights, ops.abs(integers(2, 3, 20, 20)), broadcast_spec="BIDIRECTIONAL")
    return ops.matmul(weights, v, False, False)


@needs_cpu_plugin
@pytest.mark.parametrize(
    ("build", "dynamic"), [(plain, ()), (plain, (0, 2)), (with_batched_matmuls, ()), (spelled_out, ())]
)
def test_it_gets_the_attention_kernel(build, dynamic):
    model = ov_mlir_ext.transform(model_of(build, *ARRAYS, dynamic=dynamic))
    assert not {"MatMul", "Softmax"} & {node.get_type_name() for node in model.get_ops()}
    compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    compiled(ARRAYS)  # the first call may run the self-check's kernels too
    with launches() as seen:
        result = compiled(ARRAYS)[0]
    EVALUATE.check(result, attention(*ARRAYS))
    assert {name for _, name in seen} == {"attention"}


@pytest.mark.parametrize(
    "build",
    [
        lambda q, k, v: [ops.matmul(weights := weights_of(q, k), v, False, False), weights],
        lambda q, k, v: ops.matmul(weights_of(q, k, axis=1), v, False, False),
        lambda q, k, v: ops.matmul(v, weights_of(q, k), True, False),
        lambda q, k, v: spelled_out(q, k, v, axis_of_sum=2),
    ],
    ids=["its weights are a result", "another axis", "the right operand", "a sum along another axis"],
)
def test_what_only_looks_like_it_stays_native(build):
    assert not mlir_ops(ov_mlir_ext.transform(model_of(build, *ARRAYS)))


def test_a_pattern_that_names_the_op_takes_only_the_op():
    assert not mlir_ops(ov_mlir_ext.transform(model_of(plain, *ARRAYS), "sdpa=ScaledDotProductAttention"))
