"""Replaces an If by its branch, where constants and shapes settle the condition. That gives its results a rank."""

from __future__ import annotations

import openvino as ov

from ov_mlir_ext.converters.survey import survey
from ov_mlir_ext.patterns.spec import Pattern, take_every_op
from ov_mlir_ext.rewrite.replacing import replace_output
from ov_mlir_ext.rewrite.steps.work import bodies_of


def without_settled_branches(model: ov.Model, patterns: list[Pattern]) -> ov.Model:
    """A copy without such nodes, if it has any and the patterns take every op. Otherwise it is the model itself."""
    if not take_every_op(patterns) or not _settled(model):
        return model
    result = model.clone()
    while branches := _settled(result):  # a rank that one has given may settle the next
        for node, is_true in branches:
            _inline(node, 0 if is_true else 1)
        result.validate_nodes_and_infer_types()
    return result


def _settled(model: ov.Model) -> list[tuple[ov.Node, bool]]:
    if all(node.get_type_name() != "If" for node in model.get_ops()):
        return []
    found = survey(model)
    conditions = (
        (node, found.values[sources[0]].known)
        for node, sources in zip(found.nodes, found.sources, strict=True)
        if node.get_type_name() == "If" and sources[0] in found.values
    )
    return [(node, bool(known.all())) for node, known in conditions if known is not None and known.dtype != object]


def _inline(node: ov.Node, which: int) -> None:
    body = bodies_of(node)[which].clone()
    for given in node.get_input_descriptions(which):
        for reader in body.get_parameters()[given.body_parameter_index].output(0).get_target_inputs():
            reader.replace_source_output(node.input_value(given.input_index))
    for taken in node.get_output_descriptions(which):
        replace_output(node.output(taken.output_index), body.get_results()[taken.body_value_index].input_value(0))
