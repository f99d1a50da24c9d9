"""The page of `ov-mlir explain --html`. All that comes from the model is JSON, which the page shows as text."""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

import openvino as ov

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.layout import layout
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.properties import activation_scale
from ov_mlir_ext.rewrite.explain import report
from ov_mlir_ext.rewrite.matching import PLUMBING, Matching, match, read_patterns
from ov_mlir_ext.rewrite.transform import rewrite


def page(title: str, model: ov.Model, patterns: str | None, precision: str | None, target: Target) -> str:
    matching = match(model, read_patterns(patterns))
    rewritten = rewrite(model, matching.patterns, precision, None, activation_scale(model))
    partitions = rewritten.partitions
    ops = {partitions[key]: op for op in mlir_ops(rewritten.model) if (key := op.get_instance_id()) in partitions}
    texts, described = _Texts(), []
    with options.progress(len(ops), "Compiling") as bar:
        for partition in matching.partitions:
            described.append(_partition(ops[partition], target, texts))
            bar.update(1)
    data = {"title": title, "target": target.name, "nodes": _nodes(matching), "partitions": described}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("{{data}}", json.dumps(data | {"texts": list(texts)}).replace("<", "\\u003c"))


class _Texts(dict[str, int]):
    """Numbers them, since equal layers share their MLIR and kernels."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _partition(op: MLIROp, target: Target, texts: _Texts) -> dict[str, Any]:
    stored = op._stored
    described = {"name": stored.interface.name, "mlir": texts[stored.text], "kernels": [], "failure": None}
    try:
        program = stored.compile(target, frozenset(constant_inputs(op)))
    except CompileError as error:
        return described | {"failure": str(error)}
    kernels = [
        {
            "kind": launch.kernel.kind + " (once, on the weights)" * (launch in program.setup),
            "nodes": stored.nodes_of(launch),
            "source": texts[launch.kernel.source],
        }
        for launch in (*program.launches, *program.setup)
    ]
    return described | {"kernels": kernels}


def _nodes(matching: Matching) -> list[dict[str, Any]]:
    survey, reports = matching.survey, iter(report(matching).nodes)
    shown = [n for n, node in enumerate(survey.nodes) if node.get_type_name() != "Constant"]
    numbers = {position: n for n, position in enumerate(shown)}
    feeds = [sorted({numbers[source] for source, _ in survey.sources[n] if source in numbers}) for n in shown]
    described = []
    for position, inputs, (column, row) in zip(shown, feeds, layout(feeds), strict=True):
        node = survey.nodes[position]
        outcome = None if node.get_type_name() in PLUMBING else next(reports)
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
