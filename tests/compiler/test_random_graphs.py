"""Random graphs, built in OpenVINO and NumPy side by side."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.program.program import Chain
from support.models import integers, parameter_like, softmax
from support.routes import EVALUATE, Route, launches

TENSOR_CORES = Route("evaluate", "nvidia", "f16")


def pointwise(rng, node, x, pick):
    return [
        (ops.tanh(node), np.tanh(x)),
        (ops.relu(node), np.maximum(x, 0)),
        (ops.sigmoid(node), 1 / (1 + np.exp(-x))),
        (node * np.array(-0.75, np.float32), x * -0.75),
    ][rng.integers(4)]


def binary(rng, node, x, pick):
    def broadcasts(y):
        return all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape[::-1], y.shape[::-1], strict=False))

    other, y = pick(broadcasts)
    return [(node + other, x + y), (node * other, x * y), (ops.maximum(node, other), np.maximum(x, y))][rng.integers(3)]


def transpose(rng, node, x, pick):
    order = rng.permutation(x.ndim)
    return ops.transpose(node, order), x.transpose(order)


def reshape(rng, node, x, pick):
    axis = int(rng.integers(x.ndim))
    if x.ndim > 1 and rng.random() < 0.5:
        return ops.reshape(node, integers(*[0] * min(axis, x.ndim - 2), -1), True), x.reshape(
            *x.shape[: min(axis, x.ndim - 2)], -1
        )
    factor = int(rng.choice([n for n in (1, 2, 3, 4) if x.shape[-1] % n == 0]))
    return ops.reshape(node, integers(*[0] * (x.ndim - 1), -1, factor), True), x.reshape(*x.shape[:-1], -1, factor)


def slice_(rng, node, x, pick):
    axis, step = int(rng.integers(x.ndim)), int(rng.choice([1, 1, 2, -1, -2]))
    start, stop = (int(rng.integers(x.shape[axis])), 2**31 - 1) if step > 0 else (-1, -(2**31))
    return ops.slice(node, integers(start), integers(stop), integers(step), integers(axis)), x[
        (slice(None),) * axis + (slice(start, stop, step),)
    ]


def concat(rng, node, x, pick):
    axis = int(rng.integers(x.ndim))
    other, y = pick(lambda y: y.ndim == x.ndim and np.array_equal(np.delete(y.shape, axis), np.delete(x.shape, axis)))
    return ops.concat([node, other], axis), np.concatenate([x, y], axis)


def gather(rng, node, x, pick):
    axis = int(rng.integers(x.ndim))
    indices = rng.integers(-x.shape[axis], x.shape[axis], rng.integers(1, 9))
    return ops.gather(node, indices, axis), x.take(indices, axis)


def reduce(rng, node, x, pick):
    axis = int(rng.integers(x.ndim))
    keeps = x.ndim == 1 or rng.random() < 0.6
    build, reference = [(ops.reduce_mean, np.mean), (ops.reduce_max, np.max)][rng.integers(2)]
    return build(node, integers(axis), bool(keeps)), reference(x, axis, keepdims=keeps)


def normalise(rng, node, x, pick):
    axis = int(rng.integers(x.ndim))
    if rng.random() < 0.5:
        return ops.softmax(node, axis), softmax(x, axis)
    centred = x - x.mean(axis, keepdims=True)
    return ops.mvn(node, integers(axis), True, 0.5, "inside_sqrt"), centred / np.sqrt(x.var(axis, keepdims=True) + 0.5)


def project(rng, node, x, pick):
    weights = (rng.standard_normal((rng.choice([3, 8, 16, 24]), x.shape[-1])) / x.shape[-1] ** 0.5).astype(np.float16)
    return ops.matmul(node, ops.convert(ops.constant(weights), np.float32), False, True), x @ weights.T.astype(
        np.float64
    )


def product(rng, node, x, pick):
    if x.ndim < 2:
        return project(rng, node, x, pick)
    other, y = pick(lambda y: y.ndim > 1 and y.shape[-1] == x.shape[-1] and y.shape[:-2] in (x.shape[:-2], ()))
    return ops.tanh(ops.matmul(node, other, False, True) * np.array(0.125, np.float32)), np.tanh(x @ y.mT * 0.125)


STEPS = [
    pointwise,
    binary,
    binary,
    transpose,
    reshape,
    slice_,
    concat,
    gather,
    reduce,
    normalise,
    project,
    project,
    product,
]


def random_graph(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 8, 12, 20], rng.integers(2, 4))
    arrays = [rng.standard_normal(own).astype(np.float32) for own in (shape, shape[rng.integers(2) :])]
    parameters = [parameter_like(a, [n for n in range(a.ndim) if seed % 2 and rng.random() < 0.5]) for a in arrays]
    values = [(parameter, array.astype(np.float64)) for parameter, array in zip(parameters, arrays, strict=True)]
    values.append((values[0][0] + values[1][0], values[0][1] + values[1][1]))

    def pick(fits):
        fitting = [value for value in values if fits(value[1])]
        return fitting[rng.integers(len(fitting))]

    while len(values) < 18:
        node, x = STEPS[rng.integers(len(STEPS))](rng, *values[-int(rng.choice([1, 1, 1, 2, 3]))], pick)
        if x.ndim <= 5 and x.size <= 50_000:
            values.append((node, x))
    outputs = [values[-1], values[-2], values[rng.integers(3, 16)]]
    return ov.Model([ops.result(node) for node, _ in outputs], parameters), arrays, [x for _, x in outputs]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 24))])
def test_random_graph(route, seed):
    check(route, seed)


@pytest.mark.parametrize("route", [EVALUATE, pytest.param(TENSOR_CORES, marks=pytest.mark.gpu)], ids=str, indirect=True)
@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow) for n in range(24, 44)])
def test_random_graph_in_a_chain(route, seed, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", "1")
    monkeypatch.setattr(Chain, "suits", staticmethod(lambda phases, _: phases > 0))
    with launches() as seen:
        check(route, seed)
    assert "chain" in {name for _, name in seen}


def check(route, seed):
    model, arrays, expected = random_graph(seed)
    # Values are of order 1 and may cancel, so the error is absolute.
    tolerance = 1e-2 if route.precision == "f16" else 2e-5
    for actual, wanted in zip(route.run(model, *arrays), expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
