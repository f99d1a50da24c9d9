"""Finds attention that a model writes out: a MatMul, elementwise ops, a Softmax and another MatMul."""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.patterns.graph import Graph

_VIEWS = {"Broadcast", "Convert", "Reshape"}
_ON_SCORES = {"Add", "Divide", "Maximum", "Multiply", "Select", "Subtract", "Tanh", *_VIEWS}
_LONGEST_CHAIN = 8


def written_out_attention(graph: Graph) -> Iterator[list[int]]:
    """The nodes of each attention that is written out.

    Nothing else may read its scores or weights, since the kernel never stores them.
    """
    for softmax in sorted(graph.row_softmaxes):
        before, after = _from_scores(graph, softmax, _LONGEST_CHAIN), _to_result(graph, softmax, _LONGEST_CHAIN)
        if before and after:
            yield [*before, softmax, *after]


def _only_reader(graph: Graph, node: int) -> int | None:
    readers = [user for user in graph.users[node] if graph.types[user] != "ShapeOf"]
    return readers[0] if len(readers) == 1 else None


def _from_scores(graph: Graph, node: int, steps: int) -> list[int]:
    for source in (n for n in graph.feeds[node] if steps and _only_reader(graph, n) == node):
        if graph.types[source] == "MatMul":
            return [source]
        if graph.types[source] in _ON_SCORES and (chain := _from_scores(graph, source, steps - 1)):
            return [*chain, source]
    return []


def _to_result(graph: Graph, node: int, steps: int) -> list[int]:
    reader = _only_reader(graph, node)
    if reader is None or not steps or graph.feeds[reader][0] != node:
        return []
    if graph.types[reader] == "MatMul":
        return [reader]
    chain = _to_result(graph, reader, steps - 1) if graph.types[reader] in _VIEWS else []
    return [reader, *chain] if chain else []
