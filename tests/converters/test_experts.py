"""Mixtures of experts, in the graphs that optimum-intel exports."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino import opset4, opset17

from support import models
from support.models import integers, model_of, softmax
from support.programs import program_of, weight_bytes
from support.routes import EVALUATE, slow


def normal(*shape, seed=0):
    """Exact in f16."""
    return models.normal(*shape, seed=seed).astype(np.float16).astype(np.float32)


EXPERTS, CHOSEN, WIDTH, HIDDEN = 6, 2, 32, 48
ROUTER = normal(EXPERTS, WIDTH, seed=1)
ROUTER[3] = 0  # between the others, so that no token chooses it
ROUTER[4:] = -ROUTER[:2]
GATE, UP = (normal(EXPERTS, HIDDEN, WIDTH, seed=n) / 8 for n in (2, 3))
DOWN, BIAS = normal(EXPERTS, WIDTH, HIDDEN, seed=4) / 8, normal(EXPERTS, 1, WIDTH, seed=5)


def mixture(x, down=DOWN, unchosen=0):
    copies = ops.reshape(ops.tile(x, integers(EXPERTS, 1)), integers(EXPERTS, -1, WIDTH), False)
    hidden = ops.swish(ops.matmul(copies, GATE, False, True)) * ops.matmul(copies, UP, False, True)
    results = ops.matmul(hidden, down, False, True) + BIAS
    scores = ops.softmax(ops.matmul(x, ROUTER, False, True), 1)
    weights, choices = ops.topk(scores, CHOSEN, -1, "max", "value", "i64").outputs()
    blank = ops.broadcast(np.float32(unchosen), ops.shape_of(scores))
    gates = ops.scatter_elements_update(blank, ops.convert(choices, np.int32), weights, 1)
    return ops.reduce_sum(results * ops.unsqueeze(ops.transpose(gates, integers(1, 0)), 2), integers(0))


def grouped_mixture(x, inverse="min"):
    """With an `inverse` of "max", the rows come back in reverse."""

    def argsort(values, mode="min"):
        return ops.topk(values, ops.squeeze(ops.shape_of(values), integers(0)), -1, mode, "value", "i64").output(1)

    scores = ops.softmax(ops.matmul(x, ROUTER, False, True), 1)
    weights, choices = ops.topk(scores, CHOSEN, -1, "max", "value", "i64").outputs()
    order = argsort(ids := ops.reshape(choices, integers(-1), False))
    numbers = opset4.range(np.int64(0), ops.gather(ops.shape_of(x), 0, 0), np.int64(1), "i64")
    owners = ops.broadcast(ops.unsqueeze(numbers, 1), integers(1, CHOSEN), broadcast_spec="BIDIRECTIONAL")
    rows = ops.gather(x, ops.gather(ops.reshape(owners, integers(-1), False), order, 0), 0)
    in_order, ones = ops.gather(ids, order, 0), ops.broadcast(np.int32(1), ops.shape_of(order))
    ends = ops.cumsum(ops.scatter_elements_update(np.zeros(EXPERTS, np.int32), in_order, ones, 0, "sum"), 0)
    gate, up = ops.split(opset17.grouped_matmul(rows, np.hstack([GATE, UP]), ends), -1, 2).outputs()
    results = opset17.grouped_matmul(ops.multiply(ops.swish(gate), up), DOWN, ends) + ops.gather(
        BIAS[:, 0], in_order, 0
    )
    terms = ops.gather(results, argsort(order, inverse), 0) * ops.reshape(weights, integers(-1, 1), False)
    return ops.reduce_sum(ops.reshape(terms, integers(-1, CHOSEN, WIDTH), False), integers(1))


def expected(x, unchosen=0):
    x = x.astype(np.float64)
    scores, gate = softmax(x @ ROUTER.T), x @ GATE.mT
    gates = np.where(scores >= np.sort(scores)[:, [-CHOSEN]], scores, unchosen)
    return np.einsum("te,etc->tc", gates, (gate / (1 + np.exp(-gate)) * (x @ UP.mT)) @ DOWN.mT + BIAS)


def tokens(count):
    """Their choices are clear enough for f16."""
    x = normal(2 * count + 9, WIDTH)
    ordered = np.sort(x @ ROUTER.T)
    return x[ordered[:, -CHOSEN] - ordered[:, -CHOSEN - 1] > 0.1][:count]


def check_that_only_the_chosen_run(route, counts, dynamic):
    down = DOWN.copy()
    down[3] = np.nan
    session = route.open(model_of(lambda p: mixture(p, down), tokens(counts[0]), dynamic=dynamic))
    for count in counts:
        route.check(session(tokens(count))[0], expected(tokens(count)))


def test_a_token_reads_only_its_experts():
    check_that_only_the_chosen_run(EVALUATE, [1, 3, 4, 300], (0,))


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "dynamic"), [([1], ()), ([130], ()), ([1, 3, 4, 300, 2], (0,))])
def test_on_every_route(route, counts, dynamic):
    check_that_only_the_chosen_run(route, counts, dynamic)


@pytest.mark.slow
def test_experts_whose_gates_are_not_zero_all_run():
    x = tokens(2)
    EVALUATE.check(EVALUATE.run(model_of(lambda p: mixture(p, unchosen=0.5), x), x)[0], expected(x, 0.5))


@pytest.mark.parametrize("counts", [[1, 70], slow([1]), slow([70])], ids=str)
def test_a_mixture_that_sorts_its_tokens(counts):
    session = EVALUATE.open(model_of(grouped_mixture, tokens(counts[0]), dynamic=(0,) * (len(counts) > 1)))
    for count in counts:
        EVALUATE.check(session(tokens(count))[0], expected(tokens(count)))


def test_sorting_the_tokens_costs_a_token_no_launch():
    tiled, grouped = (program_of(model_of(build, tokens(1))).launches for build in (mixture, grouped_mixture))
    assert len(grouped) == len(tiled)


@pytest.mark.slow
def test_a_graph_that_only_looks_like_a_sorted_mixture():
    x = tokens(5)
    model = model_of(lambda p: grouped_mixture(p, "max"), x, dynamic=(0,))
    scores, gate = softmax(x @ ROUTER.T), x @ GATE.mT
    choices = np.argsort(-scores)[:, :CHOSEN]
    results = ((gate / (1 + np.exp(-gate)) * (x @ UP.mT)) @ DOWN.mT + BIAS)[choices, np.arange(5)[:, None]]
    wanted = np.einsum("tk,tkc->tc", np.take_along_axis(scores, choices, 1), results[::-1, ::-1])
    EVALUATE.check(EVALUATE.run(model, x)[0], wanted)


def routed_by(choices, weights, results):
    blank = ops.broadcast(np.float32(0), ops.concat([ops.gather(ops.shape_of(choices), [0], 0), integers(EXPERTS)], 0))
    gates = ops.scatter_elements_update(blank, choices, weights, 1)
    return ops.reduce_sum(results * ops.unsqueeze(ops.transpose(gates, integers(1, 0)), 2), integers(0))


def check_given_choices(route, experts, reference):
    """The last of two equal choices counts, and a negative one counts from the end. Expert 3 is never chosen."""
    x, choices = ops.parameter([-1, WIDTH], np.float32), ops.convert(ops.parameter([-1, 3], np.int64), np.int32)
    choices_of_x = ops.broadcast(choices, ops.concat([ops.gather(ops.shape_of(x), [0], 0), integers(3)], 0))
    copies = ops.reshape(ops.tile(x, integers(EXPERTS, 1)), integers(EXPERTS, -1, WIDTH), False)
    total = routed_by(choices_of_x, ops.slice(x, integers(0), integers(3), integers(1), integers(1)), experts(copies))
    model = ov.Model([total], [x, choices.input_value(0).get_node()])
    session, rng = route.open(model), np.random.default_rng(0)
    for count in (1, 2, 70):
        given, chosen, gates = normal(count, WIDTH), rng.choice([0, 1, 4, -2, -1], (count, 3)), np.zeros((count, 6))
        chosen[0] = 4, 1, -2
        for n in range(3):
            gates[range(count), chosen[:, n]] = given[:, n]
        route.check(session(given, chosen)[0], np.einsum("te,etc->tc", gates, reference(given.astype(float))))
    return model


def test_choices_that_no_topk_made():
    up = UP.copy()
    up[3] = np.nan
    check_given_choices(EVALUATE, lambda copies: ops.matmul(copies, up, False, True), lambda x: x @ UP.mT)


@pytest.mark.slow
def test_a_gate_in_neighbouring_columns_of_weights_that_lie_across(route):
    down = DOWN[..., : HIDDEN // 2].copy()

    def reference(x):
        return np.maximum(x @ UP[:, ::2].mT, 0) * (x @ UP[:, 1::2].mT) @ down.mT

    def experts(copies):
        both = ops.matmul(copies, UP.mT.copy(), False, False)
        gate, up = (ops.slice(both, *map(integers, (n, HIDDEN, 2, 2))) for n in range(2))
        return ops.matmul(ops.relu(gate) * up, down, False, True)

    program = program_of(check_given_choices(route, experts, reference), "f32")
    assert weight_bytes(program) == UP.nbytes + down.nbytes
    assert len(program.weights & {launch.output for launch in program.setup}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["f16", "i8"])
def test_grouped_matmul_reads_only_the_groups_that_have_rows(route, kind):
    weights = models.normal(5, 24, 32, seed=1)
    scales = np.abs(weights).max(2, keepdims=True) / 127 if kind == "i8" else np.ones((5, 1, 1), np.float32)
    stored = np.rint(weights / scales).astype(np.int8) if kind == "i8" else weights.astype(np.float16)
    scales[1] = np.nan
    rows, ends = ops.parameter([-1, 32], np.float32), ops.parameter([5], np.int32)
    matrices = ops.convert(ops.constant(stored), np.float32) * scales
    session = route.open(ov.Model([opset17.grouped_matmul(rows, matrices, ends)], [rows, ends]))
    for counts in ([1, 0, 0, 2, 0], [0, 0, 64, 1, 130], [3, 0, 0, 0, 3], [0] * 5):
        x, groups = models.normal(sum(counts), 32), np.repeat(range(5), counts)
        expected = np.einsum("rk,rnk->rn", x.astype(float), (stored * scales.astype(float))[groups])
        route.check(session(x, np.cumsum(counts, dtype=np.int32))[0], expected)
