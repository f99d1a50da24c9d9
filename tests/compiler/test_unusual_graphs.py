"""Valid graphs that resemble a motif without being one, or are far wider than usual."""

import numpy as np
import openvino.opset13 as ops
import pytest

from support.models import integers, model_of, normal, softmax
from support.routes import EVALUATE, Route, slow

in_f16 = pytest.mark.parametrize(
    "route",
    [Route("evaluate", "cpu", "f16"), pytest.param(Route("evaluate", "nvidia", "f16"), marks=pytest.mark.gpu)],
    indirect=True,
    ids=str,
)


@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_a_softmax_of_the_best_scores_weighs_a_product(dynamic):
    x, router, experts = normal(9, 32), normal(32, 8), normal(2, 32)

    def build(p):
        best = ops.topk(ops.matmul(p, router, False, False), 2, 1, "max", "value").output(0)
        return ops.matmul(ops.softmax(best, 1), experts, False, False)

    best = -np.sort(-x.astype(np.float64) @ router)[:, :2]
    EVALUATE.check(EVALUATE.run(model_of(build, x, dynamic=dynamic), x)[0], softmax(best) @ experts)


def test_relative_positions_are_padded_into_the_scores():
    """As VITS does it: a product is padded, flattened and sliced, so that each row shifts by one."""
    query, key, value = (normal(2, 6, 16, seed=n) / 2 for n in range(3))
    relative = normal(11, 16)

    def build(q, k, v):
        local = ops.pad(ops.matmul(q, relative, False, True), integers(0, 0, 0), integers(0, 0, 1), "constant")
        flat = ops.pad(ops.reshape(local, integers(2, 72), False), integers(0, 0), integers(0, 5), "constant")
        shifted = ops.slice(ops.reshape(flat, integers(2, 7, 11), False), [0, 5], [6, 11], [1, 1], [1, 2])
        return ops.matmul(ops.softmax(ops.matmul(q, k, False, True) + shifted, 2), v, False, False)

    rows, columns = np.indices((6, 6))
    scores = query.astype(np.float64) @ key.mT + (query @ relative.T)[:, rows, columns - rows + 5]
    EVALUATE.check(EVALUATE.run(model_of(build, query, key, value), query, key, value)[0], softmax(scores) @ value)


@in_f16
def test_a_running_sum_of_a_16_bit_image(route):
    x, weights = normal(1, 32, 16), normal(32, 32, 1)
    model = model_of(lambda p: ops.cum_sum(ops.convolution(p, weights, [1], [0], [0], [1]), 2), x)
    route.check(route.run(model, x)[0], (weights[:, :, 0].astype(np.float64) @ x).cumsum(2))


@pytest.mark.parametrize("count", [40, slow(500)])
def test_a_wide_dynamic_concat(count):
    parts = [normal(n % 3, 8, seed=n) for n in range(count)]
    model = model_of(lambda *x: ops.relu(ops.concat(list(x), 0)), *parts, dynamic=[0])
    EVALUATE.check(EVALUATE.run(model, *parts)[0], np.maximum(np.concatenate(parts), 0))
