"""The page of `ov-mlir explain --html`. All that comes from the model is JSON, which the page shows as text."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from importlib import resources
from typing import Any

import openvino as ov

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.layout import layout
from ov_mlir_ext.cli.offline import Part, parts_of
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.converters.survey import graph_of
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.program.program import DeviceInfo
from ov_mlir_ext.rewrite.explain import Explanation, NodeReport
from ov_mlir_ext.rewrite.route import RoutedModel


def page(
    title: str, routed: RoutedModel, explanation: Explanation, precision: str | None, device: DeviceInfo, target: Target
) -> str:
    parts = parts_of(routed, precision, device, target)[: len(explanation.partitions)]
    texts, described = _Texts(), []
    with options.progress(len(parts), "Compiling") as bar:
        for part in parts:
            described.append(_partition(part, texts))
            bar.update(1)
    route = f"On a GPU it takes the {explanation.route} route, since {explanation.route_reason}."
    nodes = _nodes(routed.source, explanation)
    data = {"title": title, "target": target.name, "route": route, "nodes": nodes, "partitions": described}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("{{data}}", json.dumps(data | {"texts": list(texts)}).replace("<", "\\u003c"))


class _Texts(dict[str, int]):
    """Gives each distinct text a number, since equal layers share their MLIR and kernels."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _partition(part: Part, texts: _Texts) -> dict[str, Any]:
    """A partition's MLIR and kernels.

    The first function runs in every call, and any others after a reset of the states.
    """
    functions, programs = part
    step = functions[0]
    described = {"name": step.interface.name, "mlir": texts[step.text], "kernels": [], "failure": None}
    try:
        compiled = programs(StoredFunction.compile_with)
    except CompileError as error:
        return described | {"failure": str(error)}
    kernels = [
        {"kind": launch.kernel.kind + when, "nodes": function.nodes_of(launch), "source": texts[launch.kernel.source]}
        for function, program in zip(functions, compiled, strict=True)
        for launches, when in (
            (program.launches, "" if function is step else " (after a reset)"),
            (program.setup, " (once, on the weights)"),
        )
        for launch in launches
    ]
    return described | {"kernels": kernels}


def _nodes(model: ov.Model, explanation: Explanation) -> list[dict[str, Any]]:
    (nodes, sources), reports = graph_of(model), defaultdict[tuple[str, str], deque[NodeReport]](deque)
    for report in explanation.nodes:
        reports[report.name, report.type].append(report)
    shown = [n for n, node in enumerate(nodes) if node.get_type_name() != "Constant"]
    numbers = {position: n for n, position in enumerate(shown)}
    feeds = [sorted({numbers[source] for source, _ in sources[n] if source in numbers}) for n in shown]
    described = []
    for position, inputs, (column, row) in zip(shown, feeds, layout(feeds), strict=True):
        node = nodes[position]
        alike = reports[node.get_friendly_name(), node.get_type_name()]
        outcome = alike.popleft() if alike else None
        described.append(
            {
                "name": node.get_friendly_name(),
                "type": node.get_type_name(),
                "outputs": [f"{o.get_element_type().get_type_name()}{o.get_partial_shape()}" for o in node.outputs()],
                "partition": outcome and outcome.partition,
                "reason": outcome and outcome.reason,
                "inputs": inputs,
                "column": column,
                "row": row,
            }
        )
    return described
