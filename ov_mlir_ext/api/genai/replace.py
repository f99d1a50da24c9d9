"""Compiles one of genai's models for the GPU, and turns the CPU plugin's clone of it into an op that calls ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.api.core import Core
from ov_mlir_ext.api.genai.hook import Ends, UnservedError
from ov_mlir_ext.api.genai.served import Served, ServedPaged, ServedResident, ServedStateful, Tensors
from ov_mlir_ext.base import settings
from ov_mlir_ext.converters.states import PAGED_ATTENTION
from ov_mlir_ext.converters.survey import caches_of
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.callback_op import Callback, CallbackOp, hosted_type, restored
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.rewrite.pools import with_pools
from ov_mlir_ext.rewrite.route import NotResidentError

_CACHES = ("key_cache.", "value_cache.")


@dataclass(frozen=True)
class PoolSize:
    """The blocks that genai's scheduler hands out. A pool whose size the user has asked for is allocated at once."""

    blocks: int
    is_asked_for: bool = False


@dataclass(frozen=True)
class Replacer:
    """Replaces the models of one pipeline. `config_for` takes a model's label."""

    core: Core
    device: str
    config_for: Callable[[str], Config]
    pool: PoolSize | None = None

    def __call__(self, model: ov.Model, ends: Ends) -> None:
        held = [name for name, assign in ends.assigns.items() if _is_only_read(assign)]
        own = [name for name in ends.assigns if name not in held]
        names, results = [result.get_friendly_name() for result in model.get_results()], _as_hosted(model)
        axis = 0
        if any(node.get_type_name() == PAGED_ATTENTION for node in model.get_ops()):
            served, last = self._paged(model := with_pools(model), has_states=bool(own)), [_shrink_caches(ends)]
        elif own:
            axis, rank = _axis_of_positions(model)
            served = ServedStateful(self._compiled(model, "resident"), own, axis)
            results.append((ov.Type.f32, shape := ov.PartialShape([-1 if n == axis else 1 for n in range(rank)])))
            last = [_shrink_state(ends.reads[name], shape) for name in own][:1]
        else:
            compiled = self._compiled(model)
            served, last = (ServedResident if isinstance(compiled, ResidentModel) else Served)(compiled), []

        inputs = [ends.parameters[parameter.get_friendly_name()].output(0) for parameter in model.get_parameters()]
        inputs += [_holder(served, {name: ends.reads[name] for name in held})] if held else []
        op = CallbackOp([*inputs, *last], Callback(results, served.evaluate, served.shape_for))
        for name, value in zip(names, op.outputs(), strict=False):
            _reconnect(ends.results[name], value)
        for name in own:
            present = ops.concat([ends.reads[name].output(0), op.output(len(names))], axis)
            ends.assigns[name].input(0).replace_source_output(present.output(0))

    def _compiled(self, model: ov.Model, route: str | None = None) -> ov.CompiledModel:
        config = self.config_for(model.get_friendly_name())
        if route and properties.route(config) not in ("auto", route):
            raise UnservedError(f"its KV caches need the {route} route, and MLIR_ROUTE asks for another")
        defaults = {"GPU_ENABLE_MLIR": True} | ({"MLIR_PATTERNS": "*"} if settings.patterns_variable() is None else {})
        try:
            return self.core.compile_model(
                model, self.device, defaults | config | ({"MLIR_ROUTE": route} if route else {})
            )
        except NotResidentError as error:
            if properties.route(config) == "resident":
                raise
            raise UnservedError(error.reason) from None

    def _paged(self, model: ov.Model, has_states: bool) -> Served:
        if self.pool is None or has_states:
            raise UnservedError("it has other states beside its paged KV caches")
        return ServedPaged(self._compiled(model, "resident"), self.pool.blocks, self.pool.is_asked_for)


def _as_hosted(model: ov.Model) -> list[tuple[ov.Type, ov.PartialShape]]:
    """Converts the model's results to the types that the op gives, and returns those with their shapes."""
    for result in model.get_results():
        if (type_ := hosted_type(result.get_element_type())) != result.get_element_type():
            result.input(0).replace_source_output(ops.convert(result.input_value(0), type_).output(0))
            result.validate_and_infer_types()
    return [(output.get_element_type(), output.get_partial_shape()) for output in model.outputs]


def _axis_of_positions(model: ov.Model) -> tuple[int, int]:
    """The axis along which the KV caches grow, and their rank."""
    for cache, read in caches_of(model):
        return cache.axis, len(read.get_output_partial_shape(0))
    raise UnservedError("it has no KV cache that would tell us when genai resets its states")


def _is_only_read(assign: ov.Node) -> bool:
    """Whether the state is one that only its owner sets, as a LoRA adapter's weights are."""
    source = assign.input_value(0).get_node()
    return source.get_type_name() == "ReadValue" and not source.inputs()


def _detach(node: ov.Node) -> None:
    """Takes its readers away, so that its type may change. The plugin may still be about to validate them."""
    stand_in = ops.parameter(node.get_output_partial_shape(0), node.get_output_element_type(0))
    for reader in node.output(0).get_target_inputs():
        reader.replace_source_output(stand_in.output(0))


def _shrink_caches(ends: Ends) -> ov.Output:
    """Leaves genai one layer's caches, with one number for each block, and returns one of them."""
    for name, cache in ends.parameters.items():
        if name.startswith(_CACHES):
            _detach(cache)
            is_kept = name.endswith("_cache.0")
            cache.set_element_type(ov.Type.i32)
            cache.set_partial_shape(ov.PartialShape([-1, 1, 1, 1] if is_kept else [1]))
            cache.validate_and_infer_types()
            cache.output(0).set_names({name if is_kept else f"unused_{name}"})
    return ends.parameters["value_cache.0"].output(0)


def _shrink_state(read: ov.Node, shape: ov.PartialShape) -> ov.Output:
    """Gives a state this shape in f32, and an empty first value."""
    _detach(read)
    for port in read.inputs():
        port.replace_source_output(ov.op.Constant(ov.Tensor(ov.Type.f32, shape.get_min_shape())).output(0))
    read.set_attribute("variable_shape", shape)
    read.set_attribute("variable_type", ov.Type.f32)
    read.validate_and_infer_types()
    return read.output(0)


def _reconnect(result: ov.Node, value: ov.Output) -> None:
    names, value = result.output(0).get_names(), restored(value, result.get_element_type())
    result.input_value(0).set_names(set())
    value.set_names(names)
    result.input(0).replace_source_output(value)
    result.validate_and_infer_types()


def _holder(served: Served, reads: Mapping[str, ov.Node]) -> ov.Output:
    """An op that passes a LoRA adapter's states on whenever genai has changed them.

    Comparing them would take longer than a token. But genai sets every alpha in any change, so we spoil one after
    reading it, and look whether it is still spoilt.
    """
    names = sorted(reads, key=lambda name: not name.endswith(".alpha"))
    alphas = sum(name.endswith(".alpha") for name in names)
    if not alphas:
        raise UnservedError("it has states that only its caller sets")
    spoilt: list[int | None] = []  # the number of that alpha, or None while there is no adapter

    def evaluate(outputs: Tensors, inputs: Tensors) -> None:
        outputs[0].data[...] = 0
        if spoilt and spoilt[0] is not None and np.isnan(inputs[spoilt[0]].data[0, :1]).any():
            return
        first = next((n for n in range(alphas) if inputs[n].size), None)
        if spoilt != [None] or first is not None:
            served.hold({name: inputs[n].data for n, name in enumerate(names)})
        if first is not None:
            inputs[first].data[0, 0] = np.nan
        spoilt[:] = [first]

    callback = Callback([(ov.Type.i32, ov.PartialShape([1]))], evaluate)
    return CallbackOp([reads[name].output(0) for name in names], callback).output(0)
