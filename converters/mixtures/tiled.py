"""Finds a mixture whose export runs every expert on every token, and weights the unchosen ones with 0:

results = experts(Tile(tokens))           [expert, token, channel]
gates = Scatter(zeros, choices, weights)  [token, expert]
ReduceSum(results * gatesᵀ, axis 0)
"""

from __future__ import annotations

from functools import partial

from ov_mlir_ext.converters.mixtures.graph import FEW_CHOICES, RESHAPES, Graph, Mixture
from ov_mlir_ext.converters.survey import PortKey
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import ONE


def mixture_of(graph: Graph, terms: PortKey) -> Mixture | None:
    if graph.type(terms) != "Multiply":
        return None
    first, second = graph.sources(terms)
    return _mixture(graph, first, second) or _mixture(graph, second, first)


def _mixture(graph: Graph, results: PortKey, gates: PortKey) -> Mixture | None:
    result, turned = graph.before(results, *RESHAPES), graph.before(gates, *RESHAPES)
    if graph.type(turned) != "Transpose" or graph.known(graph.sources(turned)[1]) != [1, 0]:
        return None
    (experts, count), shape, scatter = graph.shape(turned), graph.shape(results), graph.sources(turned)[0]
    fits = graph.shape(gates) == (*shape[:-1], ONE) and graph.shape(result) == (experts, count, *shape[-1:])
    if not fits or shape[0] is not experts or experts.constant is None or not _is_routing(graph, scatter):
        return None
    body, starts = graph.body(result, partial(_rows_read, graph))
    if len(starts) != 1 or (tokens := _tiled(graph, starts[0], (experts, count))) is None:
        return None
    _, choices, weights, _ = graph.sources(scatter)
    are_plain = graph.is_top_of_rows(choices, graph.shape(scatter))
    return Mixture(experts, tokens, starts[0], body, result, choices, weights, are_plain)


def _is_routing(graph: Graph, scatter: PortKey) -> bool:
    """Whether the scatter puts weights into zeros, at some places in each row."""
    if graph.type(scatter) != "ScatterElementsUpdate":
        return False
    zeros, choices, _, axis = graph.sources(scatter)
    rows, each = graph.shape(choices)
    are_few = rows is graph.shape(scatter)[0] and each.bounds[1] <= FEW_CHOICES
    return (
        graph.attribute(scatter, "reduction") in (None, "none")
        and graph.known(axis) in ([1], [-1])
        and graph.is_all(zeros, 0)
        and each.constant not in (None, 0)
        and graph.survey.values[choices].element.dtype.bits >= 32
        and (are_few or graph.is_top_of_rows(choices, graph.shape(scatter)))
    )


def _rows_read(graph: Graph, port: PortKey) -> list[PortKey] | None:
    if graph.type(port) != "MatMul":
        return graph.read_by_channel(port)
    rows, weights = graph.sources(port)
    has_weights = graph.survey.data_ports(port[0]) == [rows] and len(graph.shape(weights)) > 1
    return [rows] if has_weights and not graph.attribute(port, "transpose_a") else None


def _tiled(graph: Graph, copies: PortKey, leading: Shape) -> PortKey | None:
    tile = graph.before(copies, *RESHAPES)
    if graph.type(tile) != "Tile" or graph.known(graph.sources(tile)[1]) != [leading[0].constant, 1]:
        return None
    tokens, shape = graph.sources(tile)[0], graph.shape(copies)
    return tokens if shape == (leading[0], *graph.shape(tokens)) and shape[:-1] == leading else None
