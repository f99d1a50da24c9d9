"""Replaces each MLIROp in a model with the custom layers that run its kernels."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl

from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.converters.elements import raw_bytes, type_name
from ov_mlir_ext.converters.survey import PortKey
from ov_mlir_ext.engine.launching.weights import on_device, weights_in_turn
from ov_mlir_ext.engine.loaded import Vouch
from ov_mlir_ext.engine.self_check import with_best_target
from ov_mlir_ext.engine.tuning_records import tuned_program
from ov_mlir_ext.gpu_plugin import edges, readers
from ov_mlir_ext.gpu_plugin.capacity import Capacity
from ov_mlir_ext.gpu_plugin.config_file import LayerEntry
from ov_mlir_ext.gpu_plugin.custom_op import is_dynamic_layer, op_class
from ov_mlir_ext.gpu_plugin.layer import Layer, OutputRule
from ov_mlir_ext.gpu_plugin.options import plugin_options
from ov_mlir_ext.gpu_plugin.precompiled import prebuild
from ov_mlir_ext.gpu_plugin.sizes import ModelSizes, OpSizes
from ov_mlir_ext.op.builds import build_each
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.ports import plugin_type
from ov_mlir_ext.op.spec import constant_inputs, hosted_types
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.mlir_text import identifier
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Launch, Program, pitch_of
from ov_mlir_ext.program.shapes import Shape, SizeValues
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, product
from ov_mlir_ext.rewrite.matching import PLUMBING
from ov_mlir_ext.rewrite.replacing import replace_output
from ov_mlir_ext.rewrite.transform import words_constant
from ov_mlir_ext.runtime.device import Device

_LARGE_SIZE = 4096  # for estimating how many elements a work-group writes
# The least and most work-groups that a dynamic layer launches for each compute unit. They loop over the work.
_GROUPS_A_UNIT = (4, 16)


class Lowering:
    """Lowers a whole model. Its ops share sizes, weights and builds, and hand buffers to one another still padded."""

    def __init__(self, model: ov.Model, device: Device, runs_in_f16: bool) -> None:
        self.model, self.device, self.runs_in_f16 = model, device, runs_in_f16
        self.sizes = ModelSizes(model, device.largest_buffer)
        self.survey = self.sizes.survey
        # The plugin pads a static layer's shape to rank 4, and restores it only in a static graph with no native ops.
        others = {node.get_type_name() for node in self.survey.nodes if not isinstance(node, MLIROp)}
        self.exact_ranks = range(1 if not model.is_dynamic() and others <= {*PLUMBING, "Convert"} else 4, 5)
        self.ops = with_best_target(device, self._compiled_ops)
        self.last_ports, self.natively_read = readers.may_come_last(self.survey), readers.natively_read(self.survey)
        self.inputs: dict[PortKey, ov.Output] = {}
        self.origins: dict[str, str] = {}  # for each layer's name, that of the last node whose work it does
        self._uses = Counter[Kernel]()
        self._made = Counter[str]()
        self._described: list[tuple[Layer, LayerEntry, bool]] = []

    def _compiled_ops(self, target: Target, vouch: Vouch) -> dict[int, _OpLowering]:
        self.options = plugin_options(self.model, target, self.runs_in_f16)
        ops = {n: _OpLowering(self, n) for n, node in enumerate(self.survey.nodes) if isinstance(node, MLIROp)}
        by_node = {op.node.get_instance_id(): op for op in ops.values()}
        programs = build_each((op.node for op in ops.values()), lambda node: by_node[node.get_instance_id()].program)
        vouch([launch.kernel for program in programs for launch in (*program.setup, *program.launches)], False)
        return ops

    @property
    def reorders_a_cache(self) -> bool:
        return any(self.survey.nodes[n].get_type_name() == "Gather" for n in self.survey.caches)

    def check_builds(self) -> None:
        lowerings = {op.node.get_instance_id(): op for op in self.ops.values()}

        def build(op: MLIROp) -> None:
            program = lowerings[op.get_instance_id()].program
            self.device.build((launch.kernel for launch in (*program.setup, *program.launches)), wide_index=False)

        build_each((op.node for op in self.ops.values()), build)

    def run(self) -> list[LayerEntry]:
        """Changes the model, and returns the layers that the plugin must be told about."""
        self._uses.update(launch.kernel for op in self.ops.values() for launch in op.program.launches)
        for position, op in self.ops.items():
            for port in self.sizes.roots(position):
                self.exact(port)
            op.run()
            for n, output in enumerate(op.node.outputs()):
                if not all(isinstance(reader.get_node(), MLIROp) for reader in output.get_target_inputs()):
                    self.exact((position, n))
        edges.fold_empty_outputs(self.model)
        is_nvidia = bool(self.device.info.nvidia_capability)
        rebuilt = (layer for layer, _, is_dynamic in self._described if is_dynamic or is_nvidia)
        sources = prebuild(rebuilt, self.device, floats_are_f32=not self.runs_in_f16)
        descriptions = [
            replace(described, source=sources.get(layer, described.source)) for layer, described, _ in self._described
        ]
        descriptions += self.sizes.finish()
        for op in self.ops.values():
            op.node.set_arguments([])  # so that its weights are gone before the plugin copies their new form
        for node in self.model.get_ops():
            # A layer may inherit the name of a node that the plugin removes, and that name goes into a C comment.
            if not (name := node.get_friendly_name()).isprintable():
                node.set_friendly_name(repr(name))
        self.model.validate_nodes_and_infer_types()
        return descriptions

    def exact(self, port: PortKey) -> ov.Output:
        """A tensor in its true shape, as a native node needs it. For an op's result, this adds the cropping nodes."""
        if port[0] in self.ops and port not in self.sizes.replaced:
            self.sizes.replaced[port] = self.ops[port[0]].result(port[1])
            replace_output(self.survey.output(port), self.sizes.replaced[port])
        return self.sizes.replaced.get(port) or self.survey.output(port)

    def node(self, layer: Layer, inputs: Sequence[ov.Output], rule: OutputRule, name_if_unique: str) -> ov.Node:
        copies = self._uses[layer.kernel]
        name, description = layer.copy(self._made[layer.name], copies)
        self._made[layer.name] += 1
        node = op_class(description.type_name)(inputs, rule)
        self._described.append((layer, description, is_dynamic_layer(node)))
        node.set_friendly_name(name if copies > 1 else name_if_unique)
        return node


def _with_constant_results_folded(program: Program) -> Program:
    """The plugin can't build a layer that reads only constants, so such a result is computed with the weights."""
    fixed, folded = set(program.weights), []
    for launch in program.launches:
        if not launch.sizes and fixed.issuperset(launch.inputs):
            fixed.add(launch.output)
            folded.append(launch)
    others = tuple(launch for launch in program.launches if launch.output not in fixed)
    return replace(program, setup=(*program.setup, *folded), launches=others)


class _OpLowering:
    sizes: OpSizes

    def __init__(self, model: Lowering, position: int) -> None:
        self.model: Lowering = weakref.proxy(model)  # a cycle would keep the weights until the next collection
        self.position, self.node = position, model.survey.nodes[position]
        self.sources, self.constants = model.survey.sources[position], constant_inputs(self.node)
        interface, self.options = self.node.interface, model.options[self.node.get_instance_id()]
        self.output_types = hosted_types(self.node, interface, model.runs_in_f16)[len(interface.inputs) :]
        self.pitched = dict(self.options.pitched)
        self.buffers: dict[int, ov.Output] = {}
        self._rooms: dict[int, Expr] = {}  # the elements of the buffers that grow

    @cached_property
    def program(self) -> Program:
        return _with_constant_results_folded(tuned_program(self.model.device, self.node.function, self.options))

    def run(self) -> None:
        self.sizes = OpSizes(self.model.sizes, self.position, self.program.interface)
        for n, axis in self.pitched.items():
            self.buffers[n], pitch = edges.padded_along(self.sizes, self._converted(n), self._input_shape(n), axis)
            self.sizes.define(pitch_of(n).symbol, pitch)
        self._add_setup_results()
        for number, launch in enumerate(self.program.launches):
            self.buffers[launch.output] = self._layer(number, launch)

    def _add_setup_results(self) -> None:
        """What `setup` makes of the weights is computed here, once, and enters the model as constants."""
        program, device = self.program, self.model.device
        given = {n: raw_bytes(constant) for n, constant in self.constants.items()}
        wanted = program.weights | {launch.output for launch in program.setup if launch.output in program.outputs}
        prepared = {n: on_device(device, x) for n, x in weights_in_turn(program, device, given, wanted - given.keys())}
        for n in sorted(prepared):
            data = np.empty(program.byte_size(n, SizeValues({})), np.uint8)
            if data.size:
                cl.enqueue_copy(device.queue, data, prepared.pop(n))
            if n in program.outputs:
                self.buffers[n] = ops.constant(data.view(self._output_type(n).to_dtype())).output(0)
            else:
                self.buffers[n] = edges.flat(words_constant(data if data.size else np.zeros(4, np.uint8)).output(0))

    def _output_type(self, buffer: int) -> ov.Type:
        return self.output_types[self.program.outputs.index(buffer)]

    def _input_shape(self, number: int) -> Shape:
        return self.model.survey.values[self.sources[number]].shape

    def _converted(self, number: int) -> ov.Output:
        port, value = self.program.interface.inputs[number], self.model.exact(self.sources[number])
        value = self.model.sizes.in_32_bits(self.sources[number]) if value.get_element_type() == ov.Type.i64 else value
        value = value if self.sources[number][0] in self.model.ops else edges.with_true_type(value)
        is_fine = port.packed or value.get_element_type() in (plugin_type(port), ov.Type.f16)
        return value if is_fine else ops.convert(value, plugin_type(port)).output(0)

    def _buffer(self, number: int) -> ov.Output:
        if number not in self.buffers:
            self.buffers[number] = self._input(number)
        return self.buffers[number]

    def _input(self, number: int) -> ov.Output:
        source, shared = self.sources[number], self.model.inputs
        if constant := self.constants.get(number):
            if source not in shared:
                data = raw_bytes(constant) if constant.get_byte_size() else np.zeros(4, np.uint8)
                is_words = constant.get_element_type() == ov.Type.i32 and constant.get_byte_size()
                shared[source] = edges.flat((constant if is_words else words_constant(data)).output(0))
            return shared[source]
        with_room = self.model.ops[source[0]].with_padding(source[1]) if source[0] in self.model.ops else None
        if with_room and with_room.get_element_type() == plugin_type(self.program.interface.inputs[number]):
            return with_room
        return edges.padded(self.sizes, self._converted(number), self._input_shape(number))

    def with_padding(self, output: int) -> ov.Output | None:
        """A result as its layer wrote it, for the next op to read without cropping and padding it again.

        None unless that op shares our shape checks. It mustn't read a buffer that we skipped writing.
        """
        port = (self.position, output)
        origins = self.model.sizes.origins(port)
        return self.buffers[self.program.outputs[output]] if origins and port not in origins else None

    def result(self, output: int) -> ov.Output:
        shape = tuple(map(self.sizes, self.program.interface.outputs[output].shape))
        number = self.program.outputs[output]
        room = self._rooms.get(number) or expr(math.prod(self.buffers[number].get_shape()))
        value = edges.cut_to_size(self.sizes, self.buffers[number], room, shape)
        may_come_last = (self.position, output) in self.model.last_ports
        return edges.copied_for_output(self.sizes, value, shape) if may_come_last else value

    def _layer(self, number: int, launch: Launch) -> ov.Output:
        program, sizes, groups = self.program, self.sizes, self.sizes(launch.groups)
        type_ = self._output_type(launch.output) if launch.output in program.outputs else ov.Type.i32
        if groups is ZERO:
            return ops.constant(np.zeros((1, 1, 1, 1), np.float32 if type_.is_real() else type_.to_dtype())).output(0)
        inputs = [self._buffer(n) for n in launch.inputs]
        distinct = list(dict.fromkeys(map(sizes, launch.sizes)))  # a long vector would take more nodes
        places = tuple(2 + distinct.index(sizes(value)) for value in launch.sizes)
        if distinct:
            inputs.append(sizes.vector([sizes.shapes_agree, *distinct]).output(0))
        port_types = (*(type_name(value.get_element_type()) for value in inputs), type_name(type_))
        rule, capacity = self._rule(launch, type_)
        if capacity:
            inputs.append(sizes.size_layer.capacity_tensor(capacity))
            self._rooms[launch.output] = product(rule.layout(capacity.room))
        is_wide = any((sizes(extent).constant or 0) > NARROW_INDEX_LIMIT for extent in program.index_ranges)
        layer = Layer(launch.kernel, program.interface.name, port_types, groups.constant, is_wide, rule.grows, places)
        name_if_unique = f"{identifier(self.node.get_friendly_name())}_{self.position}_{number}_{launch.kernel.kind}"
        node = self.model.node(layer, inputs, rule, name_if_unique)
        origin = ", ".join(self.node.function.nodes_of(launch)[-1:]) or name_if_unique
        self.model.origins |= dict.fromkeys([node.get_friendly_name(), f"{name_if_unique}_result"], origin)
        # The plugin retypes what reads a float, but not our output, so it needs a Convert to work on.
        return (ops.convert(node, ov.Type.f32, name=f"{name_if_unique}_result") if type_.is_real() else node).output(0)

    def _rule(self, launch: Launch, type_: ov.Type) -> tuple[OutputRule, Capacity | None]:
        """The shape inference of the launch's output, and the capacity that it grows with, if any."""
        program, sizes, buffer = self.program, self.sizes, self.program.buffers[launch.output]
        positions, factor = edges.positions_of(sizes(buffer.elements))
        is_result = launch.output in program.outputs
        room = sizes.room(positions, factor, max(buffer.dtype.bits // 8, 1), is_padded=False)
        rule = OutputRule(
            type_name(type_),
            factor * (room if isinstance(room, int) else 1) * (2 if buffer.dtype is DType.I64 else 1),
            elements_an_item=1 if is_result else max(32 // buffer.dtype.bits, 1),
            grows=isinstance(room, Capacity),
        )
        if sizes(launch.groups).constant is None:
            least, most = (self.model.device.info.compute_units * n for n in _GROUPS_A_UNIT)
            rule = replace(rule, elements_a_group=self._elements_a_group(launch), groups=(least, most))
        elif is_result and sizes.shapes_agree is ONE and self._only_leaves_the_model(launch.output):
            port = program.interface.outputs[program.outputs.index(launch.output)]
            shape = tuple(sizes(extent).constant or 0 for extent in port.shape)
            rule = replace(rule, exact_shape=shape if len(shape) in self.model.exact_ranks else None)
        return rule, room if isinstance(room, Capacity) else None

    def _only_leaves_the_model(self, buffer: int) -> bool:
        """Such a result gets its true shape, since a Reshape before the model's output would cost a copy.

        Any other stays one flat row. For a native reader, such as a convolution, the plugin may pad the rows of the
        producer's buffer or give it a blocked layout. A Reshape in between takes that instead of our layer.
        """
        return (self.position, self.program.outputs.index(buffer)) not in self.model.natively_read

    def _elements_a_group(self, launch: Launch) -> int:
        elements: Expr = self.program.buffers[launch.output].elements
        large = SizeValues(dict.fromkeys(elements.symbols | launch.groups.symbols, _LARGE_SIZE))
        return max(large(elements) // max(large(launch.groups), 1), 1)
