"""Mixtures of experts. A module finds each way in which exporters spell one, and `experts.py` converts them all."""

from __future__ import annotations

from ov_mlir_ext.converters.mixtures import grouped, tiled
from ov_mlir_ext.converters.mixtures.graph import Graph, Mixture
from ov_mlir_ext.converters.survey import Survey


def mixture_summed_by(survey: Survey, position: int) -> Mixture | None:
    if survey.nodes[position].get_type_name() != "ReduceSum":
        return None
    graph, (terms, axes) = Graph(survey), survey.sources[position]
    if graph.known(axes) == [0]:
        return tiled.mixture_of(graph, terms)
    return grouped.mixture_of(graph, terms) if graph.known(axes) in ([1], [-2]) else None
