"""Replaces the matched parts of a model with MLIROps."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl

from ov_mlir_ext.base import settings
from ov_mlir_ext.converters.elements import raw_bytes
from ov_mlir_ext.converters.function import FunctionArgument, convert_partition
from ov_mlir_ext.converters.survey import CONVERTER_FAILED, PortKey, Survey
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.devices import device_of_context
from ov_mlir_ext.op.lifetime import editing_graphs
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.properties import activation_scale
from ov_mlir_ext.patterns.graph import Partition
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.canonical import canonical
from ov_mlir_ext.rewrite.matching import as_model, match, read_patterns
from ov_mlir_ext.rewrite.replacing import replace_output
from ov_mlir_ext.rewrite.rt_info import plain_rt_info
from ov_mlir_ext.runtime.device import Bytes, Device


def transform(
    model: ov.Model,
    patterns: str | None = None,
    precision: str | None = None,
    context: ov.RemoteContext | cl.CommandQueue | None = None,
) -> ov.Model:
    """A new model in which each match of `patterns` is an MLIROp. `model` is untouched.

    `patterns` defaults to OV_MLIR_PATTERNS, and then to attention alone; "*" takes every supported op.
    `precision` "f16" or "bf16" allows matrix operands of that type, "f32" computes narrower models in f32, and None
    keeps their types.
    `context` binds the ops' `evaluate` to a GPU remote context and its queue, or to a pyopencl queue.
    """
    settings.check_precision(precision)
    device = None if context is None else device_of_context(context)
    with editing_graphs():
        source = canonical(as_model(model), chosen := read_patterns(patterns))
        return rewrite(source, chosen, precision, device, activation_scale(source)).model


@dataclass(frozen=True)
class Rewritten:
    """A model with MLIROps in place of its matches.

    `partitions` has the match behind each new op, by the op's instance id. `faults` name the nodes on which a converter
    has raised.
    """

    model: ov.Model
    partitions: dict[int, Partition]
    why_nothing_matches: str
    faults: list[str]


def rewrite(
    model: ov.Model,
    patterns: list[Pattern],
    precision: str | None,
    device: Device | None,
    scale: float | None = None,
    native: Collection[Partition] = (),
) -> Rewritten:
    """Replaces the matches in a copy of the model.

    `scale` is the activations' scale factor, also for ops that are there already. `native` are matches to skip.
    """
    settings.apply_debug_switch()
    result = model.clone()
    if scale:
        for stored in mlir_ops(result):
            stored.scale_activations(scale)
    matching = match(result, patterns, native)
    survey, constants = matching.survey, _Constants(matching.survey)
    replacements, partitions = [], {}
    for partition, ports in zip(matching.partitions, matching.results, strict=True):
        converted = convert_partition(survey, partition.name, partition.members, ports)
        names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
        inputs = [constants.output(a) if a.is_constant else survey.output(a.port) for a in converted.arguments]
        op = MLIROp(inputs, function=StoredFunction(converted.text, precision, names, scale), device=device)
        partitions[op.get_instance_id()] = partition
        last = survey.nodes[ports[-1][0]]
        op.set_friendly_name(last.get_friendly_name())
        for member in partition.members:
            for key, value in plain_rt_info(survey.nodes[member]).items():
                op.set_rt_info(value, key)
        replacements += [(survey.output(port), op.output(n)) for n, port in enumerate(ports)]
        settings.log.debug("matched %r: %s", partition.name, ", ".join(map(repr, names)))
    for old, new in replacements:  # last, since this also reconnects the ops that read one another
        replace_output(old, new)
    refused = matching.refused()
    for node, reason in refused:
        settings.log.debug("%s %r stays native: %s", node.get_type_name(), node.get_friendly_name(), reason)
    for op in mlir_ops(result):
        _avoid_converts_to_boolean(op)
    result.validate_nodes_and_infer_types()
    hints = list(dict.fromkeys(f"{node.get_type_name()} stays native, as {reason}" for node, reason in refused))
    hint = f": {hints[0]}" if hints else "; OV_MLIR_PATTERNS=* takes every supported op"
    return Rewritten(
        result, partitions, f"nothing matches the patterns{hint}", [x for x in hints if CONVERTER_FAILED in x]
    )


def _avoid_converts_to_boolean(op: MLIROp) -> None:
    """Replaces each Convert to boolean behind the op with a comparison.

    The CPU plugin would reconnect such a Convert to the op's first output.
    """
    for output in op.outputs()[1:]:
        for reader in (port.get_node() for port in output.get_target_inputs()):
            if reader.get_type_name() == "Convert" and reader.get_element_type() == ov.Type.boolean:
                is_set = ops.not_equal(output, ops.constant(0, output.get_element_type()))
                is_set.set_friendly_name(reader.get_friendly_name())
                replace_output(reader.output(0), is_set.output(0))


def words_constant(data: Bytes) -> ov.op.Constant:
    """Bytes as i32 words, which no plugin retypes."""
    tensor = ov.Tensor(ov.Type.i32, ov.Shape([-(-data.size // 4)]))
    padded = tensor.data.view(np.uint8)
    padded[: data.size], padded[data.size :] = data, 0
    return ov.op.Constant(tensor, shared_memory=True)


class _Constants:
    """Makes each constant once, however many partitions read it."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._made: dict[PortKey, ov.Output] = {}

    def output(self, argument: FunctionArgument) -> ov.Output:
        port, survey = argument.port, self._survey
        if port not in self._made:
            constant = survey.constant(port)
            if argument.is_packed:
                constant = words_constant(raw_bytes(constant))
                constant.set_friendly_name(f"{survey.nodes[port[0]].get_friendly_name()}/packed{port[1]}")
            self._made[port] = constant.output(0)
        return self._made[port]
