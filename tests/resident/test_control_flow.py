"""Branches and loops that depend on data, with heavy work in their bodies. The host steers, and the device computes."""

from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.custom_op import Twice
from support.models import model_of, normal
from support.recurrences import loop_over
from support.routes import core, launches, needs_cpu_plugin, on_the_gpu

pytestmark = needs_cpu_plugin
X, WEIGHTS = normal(3, 8), normal(8, 8) / 3


def branch(condition, inputs, then, otherwise):
    node, bodies = ops.if_op(condition.output(0)), []
    for build in (then, otherwise):
        parameters = [ops.parameter(x.get_output_partial_shape(0), x.get_element_type()) for x in inputs]
        bodies.append(ov.Model([ops.result(build(*parameters))], parameters))
    node.set_then_body(bodies[0])
    node.set_else_body(bodies[1])
    for n, x in enumerate(inputs):
        node.set_input(x.output(0), *(body.get_parameters()[n] for body in bodies))
    return node.set_output(*(body.get_results()[0] for body in bodies))


def layer(x, weights):
    return ops.tanh(ops.matmul(x, weights, False, False))


@on_the_gpu
def test_a_branch_with_a_layer_in_it(route):
    def build(x):
        is_positive = ops.greater(ops.reduce_sum(x, [0, 1]), np.float32(0))
        return ops.negative(branch(is_positive, [x + x, ops.constant(WEIGHTS)], layer, lambda x, _: x))

    compiled = core().compile_model(model_of(build, X, dynamic=[0]), "GPU", route.config)
    assert "the host steers If" in ov_mlir_ext.what_runs(compiled).route_reason
    for model in (compiled, core().import_model(compiled.export_model(), "GPU")):
        with launches() as seen:
            route.check(model(abs(X))[0], -np.tanh(2 * abs(X) @ WEIGHTS))
        assert "contraction" in [name for _, name in seen]
        route.check(model(-abs(X[:2]))[0], 2 * abs(X[:2]))


@on_the_gpu
def test_a_branch_that_the_shapes_settle_is_no_step(route):
    def build(x):
        differ = ops.not_equal(*(ops.gather(ops.shape_of(y), 0, 0) for y in (x, layer(x, WEIGHTS))))
        return layer(branch(differ, [x], lambda y: ops.unsqueeze(y, 0), ops.abs), WEIGHTS)

    session = route.open(model_of(build, X, dynamic=[0]))
    route.check(session(X)[0], np.tanh(abs(X) @ WEIGHTS))
    assert len(session.request.get_compiled_model().outline.steps) == 1


@on_the_gpu
def test_a_loop_that_ends_early_with_a_native_op_in_it(route):
    def step(row, state):
        new = Twice([layer(state, WEIGHTS).output(0)]) + row
        return [ops.negative(new)], [new]

    def goes_on(state):
        return ops.less(ops.reduce_max(state, [0, 1]), np.float32(50))

    parameters = [ops.parameter(shape, np.float32) for shape in ([-1, 8], [1, 8])]
    session = route.open(ov.Model(loop_over(parameters[:1], 0, parameters[1:], step, goes_on), parameters))
    for rows, steps in [(X, 3), (np.concatenate([X, X + 99, X]), 4)]:
        states = [X[:1]]
        for row in rows[:steps]:
            states.append(2 * np.tanh(states[-1] @ WEIGHTS) + row)
        for actual, expected in zip(session(rows, X[:1]), (-np.concatenate(states[1:]), states[-1]), strict=True):
            route.check(actual, expected)
    every, last = session.request.infer([X[:0], X[:1]]).to_tuple()
    assert (every.shape, last.tolist()) == ((0, 8), X[:1].tolist())


@on_the_gpu
@pytest.mark.slow
def test_a_loop_whose_state_grows_and_that_reads_its_counter(route):
    counter, state, x = (
        ops.parameter([], np.int64),
        ops.parameter([-1, 8], np.float32),
        ops.parameter([-1, 8], np.float32),
    )
    new = ops.concat([state, layer(state, WEIGHTS) + ops.convert(counter, np.float32)], 0).output(0)
    loop = ops.loop(ops.constant(np.int64(3)), ops.constant(True))
    loop.set_function(ov.Model([ops.constant(True).output(0), new], [counter, state]))
    loop.set_special_body_ports([0, 0])
    loop.set_merged_input(state, x.output(0), new)
    expected = X
    for number in range(3):
        expected = np.concatenate([expected, np.tanh(expected @ WEIGHTS) + number])
    route.check(route.run(ov.Model([loop.get_iter_value(new, -1)], [x]), X)[0], expected)


@pytest.mark.parametrize(("depth", "taken"), [(4, "resident"), (5, "plugin")])
def test_branches_within_branches(depth, taken):
    def nested(depth, x):
        is_positive = ops.greater(ops.reduce_sum(x, [0, 1]), np.float32(0))
        return branch(is_positive, [x], partial(nested, depth - 1), ops.abs) if depth else layer(x, WEIGHTS)

    assert ov_mlir_ext.explain(model_of(partial(nested, depth), X), "*").route == taken
