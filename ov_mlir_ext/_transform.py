"""Replaces the matched parts of a model with MLIROps."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl

from ov_mlir_ext import _settings as settings
from ov_mlir_ext._devices import device_of_context
from ov_mlir_ext._lifetime import editing_graphs
from ov_mlir_ext._matching import as_model, match, read_patterns
from ov_mlir_ext._op import MLIROp
from ov_mlir_ext._stored import StoredFunction
from ov_mlir_ext.converters.elements import raw_bytes
from ov_mlir_ext.converters.function import Argument, convert_partition
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.patterns.graph import Partition
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.runtime.device import Bytes, Device


def transform(
    model: ov.Model,
    patterns: str | None = None,
    precision: str | None = None,
    context: ov.RemoteContext | cl.CommandQueue | None = None,
) -> ov.Model:
    """A new model in which each match of `patterns` is an MLIROp. `model` is untouched.

    `patterns` defaults to OV_MLIR_PATTERNS, and then to attention alone; "*" takes every supported op.
    `precision` "f16" allows f16 matrix operands, "f32" computes narrower models in f32, and None keeps their types.
    `context` binds the ops' `evaluate` to a GPU remote context and its queue, or to a pyopencl queue.
    """
    settings.check_precision(precision)
    device = None if context is None else device_of_context(context)
    with editing_graphs():
        return rewrite(as_model(model), read_patterns(patterns), precision, device)[0]


def rewrite(
    model: ov.Model,
    patterns: list[Pattern],
    precision: str | None,
    device: Device | None,
    native: Collection[Partition] = (),
) -> tuple[ov.Model, dict[int, Partition]]:
    """The new model, and the partition of each new op, by its instance id. `native` are matches to leave alone."""
    settings.apply_debug_switch()
    result = model.clone()
    matching = match(result, patterns, native)
    survey, constants = matching.survey, _Constants(matching.survey)
    replacements, partitions = [], {}
    for partition, ports in zip(matching.partitions, matching.results, strict=True):
        converted = convert_partition(survey, partition.name, partition.members, ports)
        names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
        inputs = [constants.output(a) if a.is_constant else survey.output(a.port) for a in converted.arguments]
        op = MLIROp(inputs, _function=StoredFunction(converted.text, precision, names), _device=device)
        partitions[op.get_instance_id()] = partition
        last = survey.nodes[ports[-1][0]]
        op.set_friendly_name(last.get_friendly_name())
        for member in partition.members:
            _copy_rt_info(survey.nodes[member], op)
        replacements += [(survey.output(port), op.output(n)) for n, port in enumerate(ports)]
        settings.log.debug("matched %r: %s", partition.name, ", ".join(map(repr, names)))
    for old, new in replacements:  # last, since this also reconnects the ops that read one another
        replace_output(old, new)
    for node, reason in matching.refused():
        settings.log.debug("%s %r stays native: %s", node.get_type_name(), node.get_friendly_name(), reason)
    result.validate_nodes_and_infer_types()
    return result, partitions


def replace_output(old: ov.Output, new: ov.Output) -> None:
    if new.get_element_type() != old.get_element_type():
        converted = ops.convert(new, old.get_element_type())
        converted.set_friendly_name(f"{new.get_node().get_friendly_name()}/convert{new.get_index()}")
        new = converted.output(0)
    names = old.get_names()
    old.replace(new)
    new.add_names(names)


def _copy_rt_info(source: ov.Node, destination: ov.Node) -> None:
    """Plain values. The rest are the marks of OpenVINO's own passes, which Python can't copy."""
    for key, entry in source.get_rt_info().items():
        try:
            value = entry.value if isinstance(entry, ov.OVAny) else entry
        except TypeError:
            continue
        if isinstance(value, str | int | float | list | dict):
            destination.set_rt_info(value, key)


def words_constant(data: Bytes) -> ov.op.Constant:
    """Bytes as i32 words, which no plugin retypes."""
    tensor = ov.Tensor(ov.Type.i32, ov.Shape([-(-data.size // 4)]))
    own = tensor.data.view(np.uint8)
    own[: data.size], own[data.size :] = data, 0
    return ov.op.Constant(tensor, shared_memory=True)


class _Constants:
    """Makes each constant once, however many partitions read it."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._made: dict[PortKey, ov.Output] = {}

    def output(self, argument: Argument) -> ov.Output:
        port, survey = argument.port, self._survey
        if port not in self._made:
            constant, value = survey.nodes[port[0]], survey.values[port]
            if survey.roles[port[0]] is Role.HOST:
                constant = ops.constant(value.known, value.element.ov_type)
            if argument.is_packed:
                constant = words_constant(raw_bytes(constant))
                constant.set_friendly_name(f"{survey.nodes[port[0]].get_friendly_name()}/packed{port[1]}")
            self._made[port] = constant.output(0)
        return self._made[port]
