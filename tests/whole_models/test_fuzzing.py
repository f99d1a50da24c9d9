"""Any valid graph gives the right results on every route, in strict mode. `tests/run fuzz` is the long form."""

import pytest

import ov_mlir_ext
from ov_mlir_ext.converters.registry import ANY, REGISTRY
from support.fuzzing import NO_KERNEL, Child, graph_for
from support.random_graphs import random_graph, type_of
from support.routes import EVALUATE, PLUGIN, RESIDENT, Route, needs_cpu_plugin

QUICK, LONG = 4, 2000
ROUTES = [
    pytest.param(EVALUATE, marks=needs_cpu_plugin),
    pytest.param(PLUGIN, marks=pytest.mark.gpu),
    pytest.param(Route("plugin", None, "f16"), marks=pytest.mark.gpu),
    pytest.param(RESIDENT, marks=pytest.mark.gpu),
]
SEEDS = [*range(QUICK), *(pytest.param(n, marks=pytest.mark.fuzz) for n in range(QUICK, LONG))]


@pytest.fixture(scope="module")
def child():
    yield (process := Child())
    process.stop()


@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("route", ROUTES, ids=str, indirect=True)
def test_a_random_graph(route, number, child):
    """A graph is drawn again if nothing in it converts, or if the plugin fails on it without us too."""
    first = number * len(ROUTES) + [param.values[0] for param in ROUTES].index(route)
    for seed in ((first, n) for n in range(20)):
        graph = graph_for(route, seed)
        explanation = ov_mlir_ext.explain(graph.model, graph.patterns)
        reasons = [node.reason for node in explanation.nodes if node.reason]
        assert not [reason for reason in reasons if "converter failed" in reason]
        has_kernels = explanation.route == "resident" if route is RESIDENT else explanation.partitions
        fault = child.fault(route, seed, with_mlir=True) if has_kernels else NO_KERNEL
        if fault is None:
            return
        if fault != NO_KERNEL:
            report = f"seed {seed}: {fault}\n{graph}"
            assert route is not RESIDENT, report
            assert reasons or not fault.startswith("wrong"), report  # with no native node, it is our fault
            stocks = child.fault(route, seed, with_mlir=False)
            assert stocks, report
            print(f"stock fails too on {seed}, with {len(reasons)} native: {fault[-150:]!r}; stock: {stocks[-150:]!r}")
    pytest.fail("none of 20 graphs could be checked")


@needs_cpu_plugin
@pytest.mark.slow
def test_the_graphs_reach_every_op_and_type_and_empty_shapes():
    graphs = [random_graph((number, 0), "f32") for number in range(500)]
    nodes = [node for graph in graphs for node in graph.model.get_ops()]
    assert {node.get_type_name() for node in nodes} >= {name for name, x in REGISTRY.items() if not x.has_pools}
    assert {type_of(port) for graph in graphs for port in graph.model.outputs} == set(ANY)
    assert any(array.size == 0 for graph in graphs for feed in graph.feeds for array in feed)
