"""Recurrent layers and loops are one kernel. The references are the CPU plugin's, or NumPy's."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ov_mlir_ext
from support.models import integers, model_of, normal, variable
from support.recurrences import delta_rule, delta_rule_reference, loop_over, selective_scan, selective_scan_reference
from support.routes import EVALUATE, Route, every_launcher, launches, needs_cpu_plugin, on_the_gpu, slow

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def layer(kind, direction, units, **options):
    ways, depth = 1 + (direction == "bidirectional"), 7
    biases = (GATES[kind] + options.get("linear_before_reset", 0)) * units
    shapes = [(ways, GATES[kind] * units, depth), (ways, GATES[kind] * units, units), (ways, biases)]
    weights = [normal(*shape) / np.float32(shape[-1] ** 0.5) for shape in shapes]

    def inputs(lengths):
        states = [normal(len(lengths), ways, units, seed=n) for n in range(1 + (kind == "lstm"))]
        return [normal(len(lengths), max(lengths), depth), *states, np.array(lengths, np.int32)]

    def build(*given):
        return list(getattr(ops, f"{kind}_sequence")(*given, *weights, units, direction, **options).outputs())

    model = model_of(build, *inputs([2, 2]), dynamic=[0])
    model.reshape({0: [-1, -1, depth]})
    return model, inputs


def check_against_stock(route, model, *calls):
    session = route.open(model)
    for inputs in calls:
        (static := model.clone()).reshape({n: x.shape for n, x in enumerate(inputs)})  # or stock ignores the lengths
        stock = ov.Core().compile_model(static, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        for actual, expected in zip(session(*inputs), stock(inputs).to_tuple(), strict=True):
            route.check(actual, expected)
    return session


@needs_cpu_plugin
def test_an_lstm_in_both_directions_is_one_recurrence(route):
    model, inputs = layer("lstm", "bidirectional", 24)
    session = check_against_stock(route, model, inputs([5, 2, 4]), inputs([9]))
    assert session.kernels.count("recurrence") == 1


@needs_cpu_plugin
@pytest.mark.parametrize("route", [EVALUATE], indirect=True)
@pytest.mark.parametrize(
    ("kind", "direction", "units", "options"),
    [
        ("gru", "reverse", 5, {"linear_before_reset": True}),
        ("rnn", "forward", 33, {"activations": ["relu"], "clip": 0.5}),
        slow("lstm", "reverse", 8, {"activations": ["tanh", "sigmoid", "relu"], "clip": 0.7}),
        slow("gru", "forward", 16, {"clip": 0.3}),
        slow("lstm", "forward", 1100, {}),  # its slots don't fit in local memory
    ],
)
def test_the_options_of_a_layer(route, kind, direction, units, options):
    model, inputs = layer(kind, direction, units, **options)
    check_against_stock(route, model, inputs([3, 6]))


@needs_cpu_plugin
@pytest.mark.parametrize(
    ("route", "kind", "direction", "units", "options"),
    [
        (Route("evaluate", "cpu", "f32"), "lstm", "bidirectional", 184, {}),
        *(
            pytest.param(Route("resident", target, "f32"), *others, marks=[pytest.mark.gpu, pytest.mark.slow])
            for target, *others in [
                ("nvidia", "lstm", "bidirectional", 186, {}),
                ("hopper", "gru", "reverse", 256, {"linear_before_reset": True}),
                ("nvidia", "lstm", "forward", 900, {}),  # more weights than registers
                ("portable", "rnn", "forward", 365, {}),
            ]
        ),
    ],
    ids=str,
    indirect=["route"],
)
def test_large_weights_spread_each_step_over_a_chain(route, kind, direction, units, options, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", "1")
    model, inputs = layer(kind, direction, units, **options)
    session = check_against_stock(route, model, inputs([3, 1, 2, 2, 3]), inputs([2]))
    assert "chain" in session.kernels
    assert "recurrence" not in session.kernels


@needs_cpu_plugin
@pytest.mark.parametrize("route", [Route("evaluate", "nvidia", "f16")], ids=str, indirect=True)
@pytest.mark.parametrize(
    ("kind", "direction", "units", "options"),
    [
        slow("lstm", "bidirectional", 208, {}),
        slow("gru", "reverse", 256, {"linear_before_reset": True}),
        slow("rnn", "forward", 592, {}),  # more weights than registers
    ],
)
def test_a_batch_multiplies_its_states_on_tensor_cores(route, kind, direction, units, options, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", "1")
    model, inputs = layer(kind, direction, units, **options)
    given = inputs([2, 1, 2] * 6)
    model.reshape({n: x.shape for n, x in enumerate(given) if kind == "lstm"})  # which gets two tiles of rows
    with launches() as seen:
        check_against_stock(route, model, given)
    assert "chain" in {name for _, name in seen}


@pytest.mark.parametrize("rows", [2, slow(-1)])  # rows that may be broadcast to each other aren't lines
def test_the_gated_delta_rule(route, rows):
    def inputs(batch, steps):
        query, key, value = (normal(batch, 2, steps, size, seed=n) / 4 for n, size in enumerate((32, 32, 12)))
        return [query, key, value, -abs(normal(batch, 2, steps)), normal(batch, 2, steps), normal(batch, 2, 32, 12)]

    shapes = [*([rows, 2, -1, *x.shape[3:]] for x in inputs(1, 1)[:5]), [rows, 2, 32, 12]]
    parameters = [ops.parameter(shape, np.float32) for shape in shapes]
    session = route.open(ov.Model(delta_rule(*parameters), parameters))
    for given in (inputs(2, 19), inputs(abs(rows), 1)):
        for actual, expected in zip(session(*given), delta_rule_reference(*given), strict=True):
            route.check(actual, expected)
        assert session.kernels.count("recurrence") == 1


@pytest.mark.parametrize("has_a_state", [True, False])
def test_a_short_convolution_over_a_sequence_is_one_map(route, has_a_state):
    def build(past, x):
        x = ops.transpose(x, integers(0, 2, 1))
        x, padding = (ops.concat([past, x], 2), 0) if has_a_state else (x, 3)
        return ops.transpose(ops.relu(ops.group_convolution(x, taps, [1], [padding], [0], [1])), integers(0, 2, 1))

    past, x, taps = normal(2, 16, 3) * has_a_state, normal(2, 5, 16), normal(16, 1, 1, 4)
    windows = sliding_window_view(np.concatenate([past, x.swapaxes(1, 2)], 2), 4, 2)
    session = route.open(model_of(build, past, x))
    session(past, x)  # which may also pack the taps
    route.check(session(past, x)[0], np.einsum("bctk,ck->btc", windows, taps[:, 0, 0]).clip(0))
    assert session.kernels == ["map"]


@on_the_gpu
def test_the_new_tokens_of_a_mask(route):
    mask, x, state = ops.parameter([-1], np.float32), ops.parameter([-1], np.float32), variable("total", [])
    new = x * ops.slice(mask, ops.negative(ops.shape_of(x)), integers(2**63 - 1), integers(1), integers(0))
    total = ops.read_value(ops.constant(np.float32(0)), state) + ops.reduce_sum(new, [0])
    session = route.open(ov.Model([ops.result(new)], [ops.assign(total, state)], [mask, x]))
    route.check(session(normal(7), normal(3))[0], normal(7)[-3:] * normal(3))
    for lengths, message in [((7, 0), "at least one token"), ((2, 3), "a mask is shorter")]:
        with pytest.raises(RuntimeError, match=message):
            session(*map(normal, lengths))


@every_launcher
def test_the_selective_scan(route):
    given = [*(normal(2, 5, size, seed=n) for n, size in enumerate((6, 6, 16, 16))), -abs(normal(6, 16))]
    given += [normal(2, 6, 16)]
    given[1] = abs(given[1])
    session = route.open(model_of(selective_scan, *given))
    for actual, expected in zip(session(*given), selective_scan_reference(*given), strict=True):
        route.check(actual, expected)
    assert session.kernels.count("recurrence") == 1


@pytest.mark.parametrize("route", [Route("evaluate", x, "f32") for x in ("portable", "nvidia")], ids=str, indirect=True)
@pytest.mark.parametrize("dynamic", [(), slow([0])])
def test_a_running_sum_whose_last_block_of_steps_is_short(route, dynamic):
    def build(x):
        return loop_over([x], 0, [ops.constant(start)], lambda row, state: ([state + row], [state + row]))

    x, start = normal(33, 3), normal(1, 3)
    route.check(route.run(model_of(build, x, dynamic=dynamic), x)[0], x.astype(np.float64).cumsum(0) + start)


@pytest.mark.parametrize("route", [EVALUATE], indirect=True)
def test_a_loop_of_no_steps_gives_its_initial_state(route):
    def build(x, start):
        return loop_over([x], 0, [start], lambda row, state: ([state * row], [state + row]))

    start, parameters = normal(1, 4), [ops.parameter(shape, np.float32) for shape in ([-1, 4], [1, 4])]
    every, last = route.run(ov.Model(build(*parameters), parameters), normal(0, 4), start)
    assert (every.shape, last.tolist()) == ((0, 4), start.tolist())


def test_a_state_that_grows_is_no_recurrence():
    def build(x, start):
        return loop_over([x], 0, [start], lambda row, state: ([], [ops.tile(state, integers(2, 1)) + row]))

    model = model_of(build, normal(3, 4), normal(1, 4), dynamic=[0])
    (reason,) = (node.reason for node in ov_mlir_ext.explain(model, "*", "plugin").nodes if node.type == "Loop")
    assert reason == "a state changes its shape from step to step"
