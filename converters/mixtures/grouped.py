"""Finds a mixture whose export sorts the tokens by expert, for GroupedMatMul:

    order = argsort(flat choices)
    ends = CumSum(how often each expert is chosen)
    results = experts(tokens[order // choices a token], ends)[argsort(order)]
    ReduceSum(Reshape(results * weights, [token, choice, channel]), axis 1)

Converted as a whole, a token needs none of the sorting.
"""

from __future__ import annotations

from ov_mlir_ext.converters.mixtures.graph import RESHAPES, Graph, Mixture
from ov_mlir_ext.converters.survey import PortKey
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr


def mixture_of(graph: Graph, terms: PortKey) -> Mixture | None:
    product = graph.before(terms, *RESHAPES)
    if len(graph.shape(terms)) != 3 or graph.type(product) != "Multiply":
        return None
    count, each, width = graph.shape(terms)
    for results, weights in (graph.sources(product), graph.sources(product)[::-1]):
        if (graph.shape(results), graph.shape(weights)) == ((count * each, width), (count * each, ONE)):
            return _mixture(graph, results, weights, count, each)
    return None


def _mixture(graph: Graph, results: PortKey, weights: PortKey, count: Expr, each: Expr) -> Mixture | None:
    result, inverse = _gathered(graph, results) or (None, None)
    order = inverse and _argsorted(graph, inverse)
    if not (result and order and (ids := _argsorted(graph, order))):
        return None
    choices = graph.before(ids, "Convert", *RESHAPES)
    if graph.type(choices) != "TopK" or graph.shape(choices) != (count, each) or each.constant in (None, 0):
        return None
    experts = graph.shape(graph.sources(choices)[0])[1]

    def are_sorted_ids(port: PortKey) -> bool:
        return _gathered(graph, graph.before(port, "Convert")) == (ids, order)

    def rows_read(port: PortKey) -> list[PortKey] | None:
        type_, sources, data = graph.type(port), graph.sources(port), graph.survey.data_ports(port[0])
        if type_ == "GroupedMatMul":
            counted = _counted(graph, sources[2], experts) if sources[2:] and sources[1] not in data else None
            return sources[:1] if counted and (counted == ids or are_sorted_ids(counted)) else None
        if _gathered(graph, port):  # each row's bias
            is_bias = sources[0] not in data and graph.shape(sources[0])[0] is experts and are_sorted_ids(sources[1])
            return [] if is_bias and len(graph.shape(sources[0])) == 2 else None
        return graph.read_by_channel(port)

    body, starts = graph.body(result, rows_read)
    if len(starts) != 1 or experts.constant is None or not graph.is_top_of_rows(choices, (count, experts)):
        return None
    tokens, picked = _gathered(graph, starts[0]) or (None, None)
    owners, shuffle = (picked and _gathered(graph, picked)) or (None, None)
    if not (tokens and owners) or shuffle != order or not _repeats_each_token(graph, owners, count, each):
        return None
    is_flat = graph.shape(tokens)[:-1] == (count,) and graph.shape(starts[0])[:-1] == (count * each,)
    return Mixture(experts, tokens, starts[0], body, result, choices, weights, is_grouped=True) if is_flat else None


def _gathered(graph: Graph, port: PortKey) -> tuple[PortKey, PortKey] | None:
    """The data and the indices, if the port is `data[indices]`."""
    if graph.type(port) != "Gather" or graph.attribute(port, "batch_dims"):
        return None
    data, indices, axis = graph.sources(port)
    is_plain = graph.known(axis) == [0] and len(graph.shape(indices)) == 1
    return (data, graph.before(indices, "Convert")) if is_plain else None


def _argsorted(graph: Graph, port: PortKey) -> PortKey | None:
    """The vector whose ascending order the port is."""
    if (graph.type(port), port[1]) != ("TopK", 1):
        return None
    values, is_ascending = (
        graph.sources(port)[0],
        [graph.attribute(port, x) for x in ("mode", "sort")] == ["min", "value"],
    )
    is_whole = len(graph.shape(port)) == 1 and graph.shape(port) == graph.shape(values)
    return values if is_ascending and is_whole else None


def _counted(graph: Graph, ends: PortKey, experts: Expr) -> PortKey | None:
    """The numbers of experts, if `ends` are the running sums of how often each is among those."""
    if graph.type(ends := graph.before(ends, "Convert")) != "CumSum" or graph.shape(ends) != (experts,):
        return None
    counts = graph.before(graph.sources(ends)[0], "Convert")
    if graph.attribute(ends, "exclusive") or graph.attribute(ends, "reverse"):
        return None
    if graph.type(counts) != "ScatterElementsUpdate" or graph.attribute(counts, "reduction") != "sum":
        return None
    zeros, ids, ones, _ = graph.sources(counts)
    is_wide = graph.survey.values[counts].element.dtype.bits >= 32
    return graph.before(ids, "Convert") if is_wide and graph.is_all(zeros, 0) and graph.is_all(ones, 1) else None


def _repeats_each_token(graph: Graph, port: PortKey, count: Expr, each: Expr) -> bool:
    """Whether the port is 0, 0, …, 1, 1, …, with `each` of every number."""
    if graph.type(table := graph.before(port, "Convert", *RESHAPES)) != "Broadcast":
        return False
    column = graph.sources(table)[0]
    if (graph.shape(table), graph.shape(column)) != ((count, each), (count, ONE)):
        return False
    if (known := graph.known(column)) is not None:
        return known == [*range(len(known))]
    numbers = graph.before(column, "Convert", *RESHAPES)
    if graph.type(numbers) != "Range" or graph.survey.values[numbers].element.dtype.bits < 32:
        return False
    start, _, step = (graph.known(source) for source in graph.sources(numbers))
    return start in ([0], [ZERO]) and step in ([1], [expr(1)])
