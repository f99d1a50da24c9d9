"""Describes an MLIROp's node to the engine: which inputs are weights, and the types of its tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import openvino as ov

from ov_mlir_ext.base.collector import collector_held
from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.converters.elements import element_of, raw_bytes
from ov_mlir_ext.engine.loaded import Constants
from ov_mlir_ext.engine.spec import BoundFunction, ModelPort, ModelSpec, Signature, spec_of_function, type_of
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.ports import plugin_type, static_shape, storage_type
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Interface, Port
from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.symbolic import product, size
from ov_mlir_ext.program.tensor_type import TensorType


def constant_inputs(node: ov.Node) -> dict[int, ov.op.Constant]:
    sources = (value.get_node() for value in node.input_values())
    return {n: source for n, source in enumerate(sources) if isinstance(source, ov.op.Constant)}


def weights_of(node: ov.Node, interface: Interface) -> dict[int, ov.op.Constant]:
    """The Constants that feed static ports. One at a dynamic port gives the function sizes, as any other input does."""
    return {n: x for n, x in constant_inputs(node).items() if product(interface.inputs[n].shape).constant is not None}


def _is_shared(constant: ov.op.Constant, node: ov.Node) -> bool:
    with collector_held():  # a port doesn't keep its node alive, and a dead model may read the same constant
        readers = [port.get_node() for port in constant.output(0).get_target_inputs()]
    return any(r.get_type_name() == "MLIROp" and r.get_instance_id() != node.get_instance_id() for r in readers)


def hosted_types(node: ov.Node, interface: Interface, runs_in_f16: bool = False) -> list[ov.Type]:
    """The types of the inputs and then the outputs, once a plugin has changed them to those that it computes in."""
    constants = constant_inputs(node)
    inputs = [
        node.get_input_element_type(n) if n in constants or port.packed else plugin_type(port)
        for n, port in enumerate(interface.inputs)
    ]
    return inputs + [ov.Type.f16 if x.dtype.is_float and runs_in_f16 else plugin_type(x) for x in interface.outputs]


def spec_of_node(node: ov.Node, function: StoredFunction, types: Sequence[ov.Type]) -> ModelSpec:
    """The op as a model with no states, whose inputs and then outputs are tensors of these types."""
    interface, weights = function.interface, weights_of(node, function.interface)

    def stored(kind: str, ports: Sequence[Port], given: Sequence[ov.Type]) -> tuple[DType, ...] | None:
        labelled = ((port, given[n], f"{interface.name}: {kind} {n}") for n, port in enumerate(ports))
        found = tuple(storage_type(*each, is_output=kind == "output") for each in labelled)
        return None if found == tuple(port.dtype for port in ports) else found

    def as_given(port: Port, given: ov.Type) -> TensorType:
        element = element_of(given)
        return type_of(port) if port.packed else replace(type_of(port), dtype=element.dtype, unsigned=element.unsigned)

    input_types = stored("input", interface.inputs, types)
    output_types = stored("output", interface.outputs, types[len(interface.inputs) :])
    spec = spec_of_function(function, weights, [*map(as_given, (*interface.inputs, *interface.outputs), types)])
    shared = frozenset(n for n, constant in weights.items() if _is_shared(constant, node))
    return replace(spec, step=replace(spec.step, shared=shared, input_types=input_types, output_types=output_types))


def spec_around_caches(function: StoredFunction) -> ModelSpec:
    """An op that keeps caches, as a stateful model. Its last input is the order of the rows, in place of the table."""
    stored, kept = replace(function, kept=None), function.kept
    assert kept is not None
    arguments, results = stored.interface.inputs, stored.interface.outputs[: -len(kept.caches)]

    def numbered(kind: str, ports: Sequence[Port]) -> tuple[ModelPort, ...]:
        return tuple(ModelPort(f"{kind} {n}", type_of(port)) for n, port in enumerate(ports))

    step = BoundFunction(
        stored,
        Signature.of(stored),
        inputs=tuple((argument, n) for n, argument in enumerate(kept.inputs)),
        states=tuple((argument, n) for n, (_, argument, _) in enumerate(kept.caches)),
        writes=tuple(range(len(kept.caches))),
    )
    inputs = numbered("input", [*(arguments[n] for n in kept.inputs), Port(DType.I64, (size("rows"),))])
    states = tuple(State(name, type_of(arguments[n]), axis, len(kept.inputs)) for name, n, axis in kept.caches)
    return ModelSpec(step.signature.name, inputs, numbered("output", results), states, step)


def weight_bytes(node: ov.Node, function: StoredFunction) -> Constants:
    """The function's weights by their argument. An op that keeps caches has them in chunks, its last inputs."""
    if (kept := function.kept) is None:
        return {n: raw_bytes(constant) for n, constant in weights_of(node, function.interface).items()}
    arguments, first = function.interface.inputs, len(kept.inputs) + 1
    chunks = {n - first: raw_bytes(constant) for n, constant in constant_inputs(node).items() if n >= first}
    if len(chunks) != node.get_input_size() - first:
        raise CompileError("the weights of an MLIROp that keeps caches must be constants")
    return {
        n: chunks[chunk][offset:][: arguments[n].dtype.bytes_for(math.prod(static_shape(arguments[n])))]
        for n, chunk, offset in kept.weights
    }
