import dataclasses
import graphlib
import json

import numpy as np
import openvino.opset13 as ops
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ov_mlir_ext
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.patterns.graph import Graph
from ov_mlir_ext.patterns.partition import find_partitions
from ov_mlir_ext.patterns.spec import EVERYTHING, Pattern, parse_patterns
from support.models import encoder, integers, model_of, normal
from support.routes import EVALUATE, both_launchers, mlir_ops, needs_cpu_plugin


@pytest.mark.parametrize(
    "text", ["a=MatMul,Add;b=Relu", " 'a = matmul , ADD ; b=relu;' ", '"a=MatMul,Add";;"b"="Relu"']
)
def test_spelling_makes_no_difference(text):
    assert parse_patterns(text, REGISTRY) == [Pattern("a", ("MatMul", "Add")), Pattern("b", ("Relu",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a=MatMull", "Did you mean MatMul"),
        ("a=SDPA", "mean ScaledDotProductAttention"),
        ("MatMul", "name=Op"),
        ("a=Add,,Add", "empty"),
    ],
)
def test_a_wrong_pattern_says_what_is_wrong(text, message):
    with pytest.raises(ov_mlir_ext.ConfigError, match=message):
        parse_patterns(text, REGISTRY)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(["Add", "relu", "=", ",", ";", "*", " ", '"', "x", "\n", "é"])).map("".join))
def test_any_text_parses_or_is_refused(text):
    try:
        patterns = parse_patterns(text, REGISTRY)
    except ov_mlir_ext.ConfigError:
        return
    assert patterns
    assert all(pattern.name and set(pattern.ops) <= set(REGISTRY) for pattern in patterns)


@pytest.mark.parametrize(
    "patterns", [[EVERYTHING], [Pattern("p", tuple("ab")), Pattern("q", tuple("bab")), EVERYTHING]]
)
@pytest.mark.parametrize("seed", range(40))
def test_partitions_never_form_a_cycle(patterns, seed):
    rng = np.random.default_rng(seed)
    feeds = [sorted({int(s) for s in rng.integers(max(n - 8, 0), n, 2)}) if n else [] for n in range(60)]
    types = [str(rng.choice(list("aabbn"))) for _ in feeds]
    supported = {n for n, type_ in enumerate(types) if type_ != "n"}
    partitions = find_partitions(Graph(types, feeds, feeds, supported), patterns)
    assert sorted(member for partition in partitions for member in partition.members) == sorted(supported)
    unit = {member: partition.members[0] for partition in partitions for member in partition.members}
    order = graphlib.TopologicalSorter()
    for node, sources in enumerate(feeds):
        order.add(unit.get(node, node), *({unit.get(s, s) for s in sources} - {unit.get(node, node)}))
    order.prepare()  # raises on a cycle


def outcomes(model, patterns):
    explanation = ov_mlir_ext.explain(model, patterns, "plugin")
    return [(node.type, node.reason or explanation.partitions[node.partition]) for node in explanation.nodes]


def test_the_first_entry_wins_and_branches_are_allowed():
    x = normal(4, 4)
    model = model_of(lambda p: ops.relu(ops.add(ops.exp(p), ops.tanh(p))), x)
    assert {outcome for _, outcome in outcomes(model, "both=Tanh,Exp,Add;tail=Add,Relu")} == {
        "both",
        "it isn't in a group that fits a pattern",
    }
    assert dict(outcomes(model, "tail=Add,Relu;both=Tanh,Exp,Add"))["Relu"] == "tail"
    assert not ov_mlir_ext.explain(model, "backwards=Relu,Add").partitions


@both_launchers
@pytest.mark.usefixtures("few_converters")
def test_a_native_node_in_the_middle_splits_a_group_with_several_outputs(route):
    def build(p, mask):
        inner = ops.exp(p)
        return [inner * ops.cum_sum(inner, 1) + ops.abs(mask), ops.tanh(inner)]

    x, mask = normal(3, 8), normal(8)
    model, inner = model_of(build, x, mask), np.exp(x.astype(np.float64))
    assert [op.get_output_size() for op in mlir_ops(ov_mlir_ext.transform(model, "*"))] == [2, 1]
    for actual, expected in zip(
        route.run(model, x, mask), [inner * inner.cumsum(1) + abs(mask), np.tanh(inner)], strict=True
    ):
        route.check(actual, expected)


@both_launchers
@pytest.mark.usefixtures("few_converters")
def test_shape_arithmetic_costs_no_kernel(route):
    def build(x, like):
        rows = ops.reduce_prod(ops.shape_of(ops.cum_sum(like, 0)), integers(0), True)
        return ops.relu(ops.reshape(x, ops.concat([rows, ops.constant(integers(-1))], 0), False))

    session = route.open(model_of(build, normal(2, 12), normal(2, 3), dynamic=(0, 1)))
    for x, like in [(normal(2, 12), normal(2, 3)), (normal(4, 5), normal(1, 2))]:
        route.check(session(x, like)[0], np.maximum(x, 0).reshape(like.size, -1))
        assert session.kernels == ["map"]


@needs_cpu_plugin
@pytest.mark.usefixtures("few_converters")
def test_sizes_stay_short_past_many_native_nodes():
    def build(p):
        x = p
        for _ in range(300):
            x = ops.reshape(x + ops.sign(x), ops.shape_of(x), False)
        return x

    x = normal(3, 4)
    model = model_of(build, x, dynamic=[0])
    assert max(len(op.get_attributes()["mlir"]) for op in mlir_ops(ov_mlir_ext.transform(model, "*"))) < 20_000
    EVALUATE.check(EVALUATE.run(model, x)[0], x.astype(np.float64) + 300 * np.sign(x))


def test_a_converter_that_fails_leaves_its_node_native(monkeypatch):
    monkeypatch.setitem(REGISTRY, "Relu", dataclasses.replace(REGISTRY["Relu"], convert=lambda node, x: x.shape[9]))
    found = dict(outcomes(model_of(lambda p: ops.exp(ops.relu(p)), normal(3)), "*"))
    assert found == {"Relu": "its converter failed: IndexError('tuple index out of range')", "Exp": "all"}


def test_a_shape_that_depends_on_data_stays_native():
    model = model_of(lambda x, shape: ops.reshape(x, shape, False), normal(2, 6), integers(3, 4))
    assert outcomes(model, "*") == [("Reshape", "its target shape depends on the data in a tensor")]


@needs_cpu_plugin
def test_a_named_pattern_runs_between_native_nodes():
    (model, reference), x = encoder(-1, -1, layers=1), normal(2, 5, 64)
    patterns = "mart=MatMul,Add,Reshape,Transpose"
    assert ov_mlir_ext.explain(model, patterns).partitions == ("mart",) * 3
    EVALUATE.check(EVALUATE.run(model, x, patterns=patterns)[0], reference(x))


@pytest.mark.usefixtures("few_converters")
def test_an_explanation_prints_and_converts_to_json():
    explanation = ov_mlir_ext.explain(model_of(lambda p: ops.cum_sum(ops.relu(p), 0), normal(3)), "*")
    assert json.loads(explanation.to_json())["totals"] == {
        "CumSum": {"converted": 0, "native": 1},
        "Relu": {"converted": 1, "native": 0},
    }
    assert "native: CumSum has no converter" in str(explanation)
    assert "partition 0 (all)" in str(explanation)
