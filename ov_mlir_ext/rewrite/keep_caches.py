"""Turns a language model into one MLIROp that keeps its KV caches on the device, whatever Core runs it.

`evaluate` isn't told which request calls it. So the model keeps one native state, a table with a number for each row
and position, which the host reorders, trims and resets as if it were a cache:

    ReadValue ─ Gather(beam_idx) ─┬─ MLIROp ─ new slots ─┐
                                  └────────────────── Concat ─ Assign
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.converters.elements import raw_bytes
from ov_mlir_ext.converters.function import are_related, convert_whole
from ov_mlir_ext.converters.survey import Survey
from ov_mlir_ext.engine.kept_caches import KeptCaches
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.lifetime import editing_graphs
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.properties import activation_scale
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.canonical import canonical
from ov_mlir_ext.rewrite.route import choose_route
from ov_mlir_ext.rewrite.rt_info import plain_rt_info
from ov_mlir_ext.rewrite.steps.whole import Whole
from ov_mlir_ext.runtime.device import Bytes

_CHUNK_BYTES = 2**30  # the plugin spends time on each input in each call, so many weights share one
_ALIGNMENT = 64
_TABLE = "past_key_values.slots"


def with_kept_caches(model: ov.Model, patterns: list[Pattern], precision: str | None) -> ov.Model | None:
    """The model as one op that keeps its caches. None unless it converts whole, and has only KV caches for states."""
    source = canonical(model, patterns)
    whole = choose_route(source, patterns, "auto").whole if source.get_sinks() else None
    if not isinstance(whole, Whole) or not whole.has_one_step or not _has_only_caches(whole):
        return None
    with editing_graphs():
        return _around_one_op(source, whole, precision, activation_scale(source))


def _has_only_caches(whole: Whole) -> bool:
    """Whether all its states are KV caches that grow alike, and that one input reorders."""
    survey, states = whole.survey, whole.survey.states
    if any(state.gather is None or state.is_window for state in states):
        return False
    orders = {survey.sources[state.source][1] for state in states}
    growths = [survey.values[survey.sources[state.concat or 0][1]].shape[state.axis] for state in states]
    return len(orders) == 1 and all(are_related(x, growths[0]) for x in growths)


def _around_one_op(model: ov.Model, whole: Whole, precision: str | None, scale: float | None) -> ov.Model:
    survey = whole.survey
    positions = {node.get_instance_id(): n for n, node in enumerate(survey.nodes)}
    parameters = {positions[old.get_instance_id()]: _like(old) for old in model.get_parameters()}
    outputs = [survey.sources[positions[result.get_instance_id()]][0] for result in model.get_results()]
    function, sources, chunks = _function(survey, whole.name, outputs, precision, scale)
    order = parameters[survey.sources[survey.states[0].source][1][0]]
    empty = ov.op.Constant(ov.Tensor(ov.Type.i32, [1, 1, 0, 1]))
    read = ops.read_value(empty, _TABLE, ov.Type.i32, ov.PartialShape([-1, 1, -1, 1]))
    table = ops.gather(read, order, 0)
    inputs = [*(parameters[source] for source in sources), table, *chunks]
    op = MLIROp([node.output(0) for node in inputs], function=function)
    *values, slots = op.outputs()
    results = [_result_like(*pair) for pair in zip(model.get_results(), values, strict=True)]
    assign = ops.assign(ops.concat([table, slots], 2), _TABLE)
    converted = ov.Model(results, [assign], list(parameters.values()), model.get_friendly_name())
    for key, value in model.get_rt_info().items():
        converted.set_rt_info(value, key)
    return converted


def _function(
    survey: Survey, name: str, outputs: Sequence[tuple[int, int]], precision: str | None, scale: float | None
) -> tuple[StoredFunction, list[int], list[ov.op.Constant]]:
    """The op's function, the positions of the parameters that it reads, and its chunks of weights."""
    caches = {state.source: state for state in survey.states}
    grown = [survey.sources[state.assign][0] for state in survey.states]
    converted = convert_whole(survey, name, [*outputs, *grown], survey.states)
    arguments = {a.port[0]: n for n, a in enumerate(converted.arguments) if not a.is_constant}
    weights = {n: raw_bytes(survey.constant(a.port)) for n, a in enumerate(converted.arguments) if a.is_constant}
    sources, (places, chunks) = [source for source in arguments if source not in caches], _in_chunks(weights)
    kept = KeptCaches(
        tuple(arguments[source] for source in sources),
        tuple((cache.name, arguments[source], cache.axis) for source, cache in caches.items()),
        places,
    )
    names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
    return StoredFunction(converted.text, precision, names, scale, kept), sources, chunks


def _in_chunks(weights: dict[int, Bytes]) -> tuple[tuple[tuple[int, int, int], ...], list[ov.op.Constant]]:
    places, sizes = [], [0]
    for argument, data in weights.items():
        if sizes[-1] and sizes[-1] + data.size > _CHUNK_BYTES:
            sizes.append(0)
        places.append((argument, len(sizes) - 1, sizes[-1]))
        sizes[-1] += data.size + -data.size % _ALIGNMENT
    tensors = [ov.Tensor(ov.Type.i32, [max(size, _ALIGNMENT) // 4]) for size in sizes]
    for tensor in tensors:
        tensor.data[:] = 0
    for argument, chunk, offset in places:
        tensors[chunk].data.view(np.uint8)[offset : offset + weights[argument].size] = weights[argument]
    return tuple(places), [ov.op.Constant(tensor, shared_memory=True) for tensor in tensors]


def _named_like(old: ov.Node, new: ov.Node) -> ov.Node:
    new.set_friendly_name(old.get_friendly_name())
    new.output(0).get_tensor().set_names(old.output(0).get_names())
    new.set_layout(old.get_layout())
    for key, value in plain_rt_info(old.output(0)).items():
        new.output(0).set_rt_info(value, key)
    return new


def _like(parameter: ov.op.Parameter) -> ov.Node:
    return _named_like(parameter, ops.parameter(parameter.get_partial_shape(), parameter.get_element_type()))


def _result_like(result: ov.Node, value: ov.Output) -> ov.Node:
    type_ = result.get_element_type()
    return _named_like(result, ops.result(value if value.get_element_type() == type_ else ops.convert(value, type_)))
