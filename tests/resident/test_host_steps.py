"""What doesn't convert is a call of the host, anywhere in a resident model."""

import copy
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.converters.survey import Role, survey
from ov_mlir_ext.rewrite.steps.work import fixed_nodes
from ov_mlir_ext.runtime.pinned import Pinned
from support.custom_op import Twice, with_twice_after
from support.fuzzing import first_difference
from support.language import Conversation, tiny_llama
from support.models import model_of, normal, variable
from support.random_graphs import random_graph
from support.routes import core, launches, needs_cpu_plugin, on_the_gpu

CORNERS = np.array([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]]], np.float32)
WEIGHTS, PROFILE = normal(8, 5) / 3, {"PERF_COUNT": True}
LOGITS = np.array([[[1, 2, 0.5, -3]]], np.float32)
pytestmark = needs_cpu_plugin


def detector(after=lambda kept: kept):
    corners, logits = (
        ops.parameter(x.shape, np.float32, name=n) for n, x in (("corners", CORNERS), ("logits", LOGITS))
    )
    boxes, scores = corners * np.array(10, np.float32), ops.sigmoid(logits, name="scores")
    limits = [ops.constant(np.array([x])) for x in (np.int64(9), np.float32(0.5), np.float32(0.3))]
    chosen = ops.gather(ops.non_max_suppression(boxes, scores, *limits).output(0), 2, 1, name="chosen")
    model = ov.Model([after(ops.gather(boxes, chosen, 1)), scores, chosen], [corners, logits])
    for port, name in zip(model.outputs, ("boxes", "scores", "chosen"), strict=True):
        port.set_names({name})
    return model


def check(results, logits, chosen):
    np.testing.assert_array_equal(results["chosen"], chosen)
    np.testing.assert_allclose(results["boxes"], 10 * CORNERS[:, chosen], rtol=1e-6)
    np.testing.assert_allclose(results["scores"], 1 / (1 + np.exp(-logits)), rtol=1e-5)


@on_the_gpu
def test_each_way_to_call_a_detector(route):
    compiled = core().compile_model(detector(), "GPU", route.config)
    assert "the CPU plugin runs NonMaxSuppression" in ov_mlir_ext.what_runs(compiled).route_reason
    cases = [(LOGITS, [1, 2]), (LOGITS - 9, []), (-LOGITS, [3, 2])]
    for model in (compiled, core().import_model(compiled.export_model(), "GPU")):
        for logits, chosen in cases:
            with launches() as seen:
                check(model([CORNERS, logits]), logits, chosen)
            assert seen

    queue, found = ov.AsyncInferQueue(compiled, 2), {}
    queue.set_callback(lambda request, n: found.update({n: request.results}))
    for n, (logits, _) in enumerate(cases):
        queue.start_async([CORNERS, logits], n)
    queue.wait_all()
    for n, case in enumerate(cases):
        check(found[n], *case)

    request, boxes = compiled.create_infer_request(), ov.Tensor(ov.Type.f32, [1, 1, 4])
    remote = compiled.get_context().create_tensor(ov.Type.i64, ov.Shape([2]), {})
    request.set_tensor("boxes", boxes)
    request.set_tensor("chosen", remote)
    request.start_async([CORNERS, LOGITS])
    request.wait()
    remote.copy_to(chosen := ov.Tensor(ov.Type.i64, [2]))
    check({"boxes": boxes.data, "chosen": chosen.data, "scores": request.get_tensor("scores").data}, LOGITS, [1, 2])


@on_the_gpu
def test_a_branch_at_the_end(route):
    def build(p):
        branch, doubled = ops.if_op(ops.greater(ops.reduce_sum(p, [0]), np.array(0, np.float32)).output(0)), p + p
        bodies = [model_of(op, x) for op in (ops.abs, ops.negative)]
        branch.set_then_body(bodies[0])
        branch.set_else_body(bodies[1])
        branch.set_input(doubled.output(0), *(body.get_parameters()[0] for body in bodies))
        return branch.set_output(*(body.get_results()[0] for body in bodies))

    x = np.array([3, -1], np.float32)
    session = route.open(model_of(build, x))
    assert [session(y)[0].tolist() for y in (x, -x)] == [[6, 2], [6, -2]]


def test_explain_names_what_the_host_runs():
    explanation = ov_mlir_ext.explain(detector(lambda kept: ops.matmul(kept, normal(4, 4), False, False)), "*")
    reasons = {node.type: node.reason for node in explanation.nodes}
    assert (explanation.route, explanation.partitions, reasons["MatMul"]) == ("resident", ("all", "all"), None)
    assert reasons["NonMaxSuppression"] == "NonMaxSuppression has no converter, so the CPU plugin runs it"
    reasons = {node.name: node.reason for node in ov_mlir_ext.explain(detector(), "*").nodes}
    assert reasons["chosen"] == "it is light work beside a native node, so the CPU plugin runs it"


def two_layers(x):
    first = ops.tanh(ops.matmul(x, WEIGHTS, False, False))
    return [ops.matmul(Twice([first.output(0)]), WEIGHTS, False, True) + x, first]


def two_layers_reference(x):
    first = np.tanh(x.astype(np.float64) @ WEIGHTS)
    return [2 * first @ WEIGHTS.T + x, first]


@on_the_gpu
def test_a_users_own_op_between_two_layers(route):
    compiled = core().compile_model(model_of(two_layers, normal(1, 8), dynamic=[0]), "GPU", route.config | PROFILE)
    assert len(ov_mlir_ext.what_runs(compiled).partitions) == 2
    request = compiled.create_infer_request()
    for rows in (3, 200, 0, 1):
        for actual, expected in zip(
            request.infer(x := normal(rows, 8)).to_tuple(), two_layers_reference(x), strict=True
        ):
            route.check(actual, expected)
    assert {line.node_type for line in request.get_profiling_info()} == {"MLIROp", "HostCall"}
    request.set_output_tensor(0, tensor := ov.Tensor(x.copy()))
    request.infer([tensor])
    route.check(tensor.data, two_layers_reference(x)[0])


@on_the_gpu
def test_a_large_static_result_of_the_host_goes_to_the_device_from_where_it_was_written(route):
    session = route.open(model_of(two_layers, normal(2000, 8)))
    for seed in range(3):
        x = normal(2000, 8, seed=seed)
        with mock.patch.object(Pinned, "send", side_effect=Pinned.send, autospec=True) as sent:
            route.check(session(x)[0], two_layers_reference(x)[0])
        assert all(np.array_equal(call.args[1], x) for call in sent.call_args_list)


@on_the_gpu
def test_an_op_on_an_input_and_one_whose_result_is_an_output(route):
    def build(x):
        return Twice([(ops.matmul(Twice([x.output(0)]), WEIGHTS, False, False)).output(0)]) + ops.reduce_sum(x, [0, 1])

    x = normal(3, 8)
    route.check(route.run(model_of(build, x), x)[0], 4 * x.astype(np.float64) @ WEIGHTS + x.sum())


@on_the_gpu
def test_wide_integers_reach_the_host(route):
    numbers = np.arange(-100, 100)
    session = route.open(model_of(lambda x: Twice([ops.negative(x).output(0)]), numbers))
    for scale in (1, 1000):
        route.check(session(numbers * scale)[0], -2 * scale * numbers)


@pytest.mark.parametrize(
    ("shape", "removed", "reason"),
    [
        ((2, 8), "MatMul", "its work is too heavy for the host"),
        ((2**21, 8), None, "tensors are too large for the host"),
    ],
)
def test_much_native_work_keeps_a_model_inside_the_plugin(monkeypatch, shape, removed, reason):
    if removed:
        monkeypatch.delitem(REGISTRY, removed)
    model = ov.Model(two_layers(x := ops.parameter(shape, np.float32)), [x])
    explanation = ov_mlir_ext.explain(model, "*")
    assert (explanation.route, reason in explanation.route_reason) == ("plugin", True)


@on_the_gpu
def test_a_state_that_passes_through_the_host(route):
    x, state = ops.parameter([1, 8], np.float32), variable("carried", [1, 8])
    first = ops.matmul(x + ops.read_value(ops.constant(np.ones((1, 8), np.float32)), state), WEIGHTS, False, False)
    new = ops.tanh(ops.matmul(Twice([first.output(0)]), WEIGHTS, False, True))
    request = route.open(ov.Model([ops.result(new)], [ops.assign(new, state)], [x])).request
    for _ in range(2):
        expected = np.ones((1, 8))
        for given in normal(3, 1, 8):
            expected = np.tanh(2 * (given + expected) @ WEIGHTS @ WEIGHTS.T)
            route.check(request.infer([given])[0], expected)
        route.check(request.query_state()[0].state.data, expected)
        request.reset_state()


@on_the_gpu
def test_a_language_model_keeps_its_caches_when_a_later_step_fails(route):
    model, weights = tiny_llama()
    attention = next(node for node in model.get_ordered_ops() if node.get_type_name() == "ScaledDotProductAttention")
    with_twice_after(attention.output(0))
    session = route.open(model)
    assert [len(part.spec.states) for part in session.request.get_compiled_model().parts] == [2, 2]
    conversation = Conversation(session, weights, [0, 2])
    conversation.add(5)
    conversation.add(1, [1, 0])
    failing = mock.patch.object(Twice, "evaluate", side_effect=ValueError("out of order"))
    with failing, pytest.raises(RuntimeError, match="out of order"):
        copy.copy(conversation).add(1, [1, 1])
    conversation.add(1, [1, 0])


@on_the_gpu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_native_ops_anywhere_in_a_language_model(route, seed):
    (model, weights), rng = tiny_llama(), np.random.default_rng(seed)
    fixed = fixed_nodes(found := survey(model, owns_states=True))
    tensors = [
        found.output(port) for port in found.values if port[0] not in fixed and found.roles[port[0]] is Role.COMPUTES
    ]
    tensors = [x for x in tensors if x.get_element_type() == ov.Type.f32 and x.get_node().get_type_name() != "Concat"]
    for n in rng.choice(len(tensors), 3, replace=False):
        with_twice_after(tensors[n])
    conversation = Conversation(route.open(model), weights, [0, 2])
    for count, beams in [(5, None), (1, [1, 0]), (1, [0, 0, 1])]:
        conversation.add(count, beams)


@on_the_gpu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 90))
def test_native_ops_anywhere_in_a_random_graph(route, seed):
    graph, rng = random_graph((seed, 0), "f32", is_whole=True), np.random.default_rng(seed)
    nodes = (node for node in graph.model.get_ordered_ops() if node.get_type_name() not in ("Constant", "Result"))
    tensors = [x for node in nodes for x in node.outputs() if x.get_element_type() == ov.Type.f32]
    for n in rng.permutation(len(tensors))[:2]:
        with_twice_after(tensors[n])
    with launches() as seen:
        assert first_difference(core().compile_model(graph.model, "GPU", route.config), graph) is None
    assert seen
