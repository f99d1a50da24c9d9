import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import attention, integers, model_of, normal, parameter_like, sdpa, softmax
from support.routes import EVALUATE, Route, both_launchers, mlir_ops


def random_attention(seed):
    """Inputs of a random rank, with dimensions that broadcast, and which of their axes are dynamic."""
    rng = np.random.default_rng(seed)
    batch = [int(n) for n in rng.integers(1, 4, rng.integers(1, 4))]
    rows, keys = (int(rng.choice([1, 2, 7, 33, 64, 65, 130, 200])) for _ in range(2))
    depth, columns = (int(rng.choice([1, 5, 16, 24, 32, 64, 80, 128, 200, 256])) for _ in range(2))
    dtype = [np.float32, np.float32, np.float16][seed % 3]

    def tensor(*last, lowest_rank=1, full=False):
        leading = [size if rng.random() < 0.7 else 1 for size in batch]
        leading = leading if full else leading[rng.integers(0, len(batch) + 1 - lowest_rank) :]
        return rng.standard_normal([*leading, *last]).astype(dtype)

    arrays = [tensor(rows, depth, full=True), tensor(keys, depth), tensor(keys, columns)]
    mask = tensor(rng.choice([1, rows]), rng.choice([1, keys, keys]), lowest_rank=0)
    masks = [mask > -0.5, np.where(mask > -0.5, mask, -np.inf).astype(dtype), np.array(0.5, dtype)]
    extras = [masks[rng.integers(3)], np.array(rng.uniform(-1, 1) * depth**-0.5, dtype), tensor(1, 1, full=True)]
    arrays += extras[: rng.integers(4)]
    causal = rng.random() < 0.3
    if causal and len(arrays) > 3:
        arrays[3] = masks[2]
    dynamic = [
        [axis for axis in range(array.ndim - (n not in (3,))) if seed % 2 and rng.random() < 0.7]
        for n, array in enumerate(arrays)
    ]
    return arrays, dynamic, causal


@pytest.mark.parametrize("seed", [n if 1 <= n <= 3 else pytest.param(n, marks=pytest.mark.slow) for n in range(40)])
def test_random_shapes_masks_and_types(route, seed):
    arrays, dynamic, causal = random_attention(seed)
    parameters = [parameter_like(array, axes) for array, axes in zip(arrays, dynamic, strict=True)]
    session = route.open(ov.Model([sdpa(*parameters, causal=bool(causal))], parameters))
    route.check(session(*arrays)[0], attention(*arrays, causal=causal))
    assert "attention" in session.kernels


def test_any_length_including_none(route):
    shapes = [(1, 0, 5), (2, 5, 0), (0, 3, 3), (1, 1, 1), (3, 150, 140)]
    session = route.open(model_of(lambda *x: sdpa(*x, causal=True), *[normal(1, 2, 1, 32)] * 3, dynamic=(0, 2)))
    for batch, rows, keys in shapes:
        arrays = [normal(batch, 2, length, 32, seed=n) for n, length in enumerate((rows, keys, keys))]
        route.check(session(*arrays)[0], attention(*arrays, causal=True))


@both_launchers
def test_statically_no_keys_gives_zeros(route):
    arrays = normal(2, 3, 8), normal(2, 0, 8), normal(2, 0, 4)
    zeros, other = route.run(model_of(lambda q, k, v: [sdpa(q, k, v), sdpa(q, q, q)], *arrays), *arrays)
    route.check(zeros, np.zeros((2, 3, 4)))
    route.check(other, attention(*[arrays[0]] * 3))


def test_scores_that_keep_growing_are_rescaled(route):
    query, key, value = np.ones((1, 5, 16), np.float32), normal(1, 400, 16), normal(1, 400, 16, seed=1)
    key = (key / 8 + np.linspace(-20, 20, 400)[:, None]).astype(np.float16).astype(np.float32)
    route.check(route.run(model_of(sdpa, query, key, value), query, key, value)[0], attention(query, key, value))


@pytest.mark.parametrize(
    "route", [EVALUATE, pytest.param(Route("evaluate", "nvidia", "f16"), marks=pytest.mark.gpu)], indirect=True, ids=str
)
def test_the_lowest_float_as_a_mask_neither_overflows_nor_hides(route):
    arrays = [normal(2, 9, 16, seed=n) for n in range(3)]
    mask = np.zeros((2, 1, 9), np.float32)
    mask[0, :, 4:] = mask[1] = np.finfo(np.float32).min
    route.check(route.run(model_of(sdpa, *arrays, mask), *arrays, mask)[0], attention(*arrays, mask))


@pytest.mark.parametrize("target", ["", pytest.param("nvidia", marks=pytest.mark.gpu)])
def test_bf16(target, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", target)
    arrays = [normal(2, 70, 48, seed=n, dtype=ml_dtypes.bfloat16) for n in range(3)]
    route = Route("evaluate", target, None)
    route.check(route.run(model_of(sdpa, *arrays), *arrays)[0], attention(*arrays), tolerance=2**-8)  # bf16's epsilon


def test_written_out_attention_gets_the_attention_kernel(route):
    arrays = [normal(2, 3, 40, 16, seed=n) for n in range(3)] + [normal(2, 1, 1, 40)]

    def build(q, k, v, mask):
        q, k, v = (ops.reshape(x, integers(6, -1, 16), False) for x in (q, k, v))
        scores = ops.reshape(
            ops.matmul(q, ops.transpose(k, integers(0, 2, 1)), False, False), integers(2, 3, 40, 40), False
        )
        weights = ops.softmax(ops.tanh(scores / np.array(4, np.float32)) + mask, -1)
        return ops.matmul(ops.reshape(weights, integers(6, 40, 40), False), v, False, False)

    session, (q, k, v, mask) = route.open(model_of(build, *arrays)), (x.astype(np.float64) for x in arrays)
    route.check(session(*arrays)[0], (softmax(np.tanh(q @ k.mT / 4) + mask) @ v).reshape(6, 40, 16))
    assert session.kernels == ["attention"]


def test_weights_that_are_also_an_output_are_kept():
    arrays = [normal(2, 12, 8, seed=n) for n in range(3)]

    def build(q, k, v):
        weights = ops.softmax(ops.matmul(q, k, False, True), -1)
        return [ops.matmul(weights, v, False, False), weights]

    result, weights = EVALUATE.run(model_of(build, *arrays), *arrays)
    EVALUATE.check(weights, softmax(arrays[0].astype(np.float64) @ arrays[1].mT))
    EVALUATE.check(result, attention(*arrays, scale=1))


@pytest.mark.parametrize(("head", "reason"), [(-1, "head size is dynamic"), (520, "above 512")])
def test_what_remains_stays_native_with_a_reason(head, reason):
    parameters = [ops.parameter([1, 4, head], np.float32) for _ in range(3)]
    model = ov.Model([sdpa(*parameters)], parameters)
    assert not mlir_ops(ov_mlir_ext.transform(model))
    assert reason in ov_mlir_ext.explain(model).nodes[0].reason


def test_lengths_that_disagree_are_an_error_and_the_model_stays_usable():
    good = [normal(1, 6, 8, seed=n) for n in range(3)]
    session = EVALUATE.open(model_of(sdpa, *good, dynamic=(1,)))
    with pytest.raises((RuntimeError, ov_mlir_ext.InputError), match="key and value differ in length"):
        session(good[0], good[1], good[2][:, :4])
    EVALUATE.check(session(*good)[0], attention(*good))
