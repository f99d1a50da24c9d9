"""Sizes that depend on data. The ops stay on the device, and the host reads a few integers."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import integers, model_of, normal
from support.routes import builds, needs_cpu_plugin, on_the_gpu, slow

pytestmark = needs_cpu_plugin
X, WEIGHTS, LARGEST = normal(6, 4), normal(4, 3), 2**63 - 1


def projected(x):
    return ops.matmul(x, WEIGHTS, False, False)


def listed(*parts):
    return ops.concat([ops.constant(integers(x)) if isinstance(x, int) else x for x in parts], 0)


CASES = {
    "Tile": (lambda x, n: ops.tile(x, listed(n, 1)), lambda x, n: np.tile(x, (n, 1)), [2, 0, 5]),
    "Reshape": (lambda x, n: ops.reshape(x, listed(n, 2, 4), False), lambda x, n: x.reshape(n, 2, 4), [3, -1]),
    "Slice": (
        lambda x, n: ops.slice(x, integers(1), n, integers(1)),
        lambda x, n: x[1:n],
        [LARGEST, 3, -2, 0, -LARGEST],
    ),
    "Broadcast": (lambda x, n: ops.broadcast(x, listed(n, 6, 4)), lambda x, n: np.broadcast_to(x, (n, 6, 4)), [1, 3]),
    "Pad": (
        lambda x, n: ops.pad(x, listed(n, 0), integers(0, 0), "constant"),
        lambda x, n: np.pad(x[max(-n, 0) :], [(max(n, 0), 0), (0, 0)]),
        [2, -3],
    ),
    "TopK": (
        lambda x, n: ops.topk(x, ops.squeeze(n, 0), 0, "max", "value").output(0),
        lambda x, n: -np.sort(-x, 0)[:n],
        [2, 9],
    ),
}


@on_the_gpu
@pytest.mark.parametrize("op", ["Reshape", "Slice", *map(slow, ["Tile", "Broadcast", "Pad", "TopK"])])
def test_a_size_that_is_an_input(route, op, tmp_path):
    build, reference, (first, *others) = CASES[op]
    model = model_of(lambda x, n: projected(build(x, n)), X, integers(0))
    assert [node.reason for node in ov_mlir_ext.explain(model, "*").nodes if node.type == op][-1:] == [None]
    session = route.open(model)
    route.check(session(X, integers(first))[0], reference(X, first) @ WEIGHTS)
    with builds(tmp_path) as built:
        for n in others:
            route.check(session(X, integers(n))[0], reference(X, n) @ WEIGHTS)
    assert not built


@on_the_gpu
def test_a_duration_predictor(route):
    def build(x):
        ends = ops.cum_sum(ops.convert(ops.ceiling(ops.abs(ops.gather(projected(x), 0, 1))), np.int64), 0)
        frames = ops.range(np.int64(0), ops.reduce_max(ends, [0]), np.int64(1), "i64")
        owners = ops.reduce_sum(ops.convert(ops.less_equal(ends, ops.unsqueeze(frames, 1)), np.int64), [1])
        return projected(ops.gather(x, owners, 0))

    session = route.open(model_of(build, X, dynamic=[0]))
    for x in (X, normal(11, 4) * 3):
        expected = np.repeat(x, np.ceil(abs(x @ WEIGHTS))[:, 0].astype(int), 0) @ WEIGHTS
        route.check(session(x)[0], expected)


@on_the_gpu
def test_nonzero_before_heavy_work_sends_the_host_only_its_count(route):
    def build(x):
        rows = ops.non_zero(ops.greater(ops.reduce_sum(x, [1]), np.float32(0)))
        return [projected(ops.gather(x, ops.squeeze(rows, 0), 0)), rows]

    session = route.open(model_of(build, X, dynamic=[0]))
    for x in (X, -abs(X), normal(300, 4)):
        for actual, expected in zip(session(x), (x[x.sum(1) > 0] @ WEIGHTS, np.nonzero(x.sum(1) > 0)), strict=True):
            route.check(actual, expected)
    (native,) = session.request.get_compiled_model()._native
    assert [port.get_partial_shape() for port in native.inputs] == [ov.PartialShape([1])]


@on_the_gpu
def test_a_size_that_doesnt_fit_is_refused(route):
    session = route.open(model_of(lambda x, n: projected(CASES["Reshape"][0](x, n)), X, integers(0)))
    with pytest.raises(RuntimeError, match="Reshape"):
        session(X, integers(5))
    route.check(session(X, integers(3))[0], X.reshape(3, 2, 4) @ WEIGHTS)
