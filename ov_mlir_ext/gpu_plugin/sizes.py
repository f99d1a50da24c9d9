"""Expresses the size of every tensor in a model in terms of the few independent ones, its roots.

Ops with the same roots share one size layer, so a language model needs only a few, however deep it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base.errors import CompileError, InputError
from ov_mlir_ext.converters.survey import PortKey, survey
from ov_mlir_ext.gpu_plugin.capacity import Capacity
from ov_mlir_ext.gpu_plugin.config_file import LayerEntry
from ov_mlir_ext.gpu_plugin.dynamic_model import Failures
from ov_mlir_ext.gpu_plugin.size_layer import SHAPES_AGREE, SizeLayer, SizeQueries, integers
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Check, Interface
from ov_mlir_ext.program.shapes import Shape, broadcasts_to
from ov_mlir_ext.program.symbolic import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Atom,
    Expr,
    Symbol,
    broadcast,
    call,
    equal,
    from_atom,
    product,
    total,
    variable,
)


def _binding(interface: Interface, shapes: Sequence[Shape]) -> dict[Symbol, Expr]:
    return {source.symbol: shapes[source.input][source.axis] for source in interface.sizes}


def _with_broadcasts(value: Expr, checks: list[Expr]) -> Expr:
    """The size with its selects turned into broadcasts.

    MLIR spells a broadcast size as a select, and nested ones would grow with each op of the model.

    The two agree only for sizes that do broadcast, so `checks` gets that condition.
    """

    def restored(atom: Atom) -> Expr:
        if isinstance(atom, Symbol):
            return from_atom(atom)
        arguments = [_with_broadcasts(argument, checks) for argument in atom.arguments]
        if atom.function != "select" or atom.arguments[0] is not equal(atom.arguments[2], 1):
            return call(atom.function, *arguments)
        whole = broadcast(*arguments[1:])
        checks.extend(broadcasts_to(part, whole) for part in arguments[1:])
        return whole

    return total(product(map(restored, atoms)) * k for atoms, k in value.terms)


def _output_shapes(node: ov.Node, shapes: list[Shape]) -> list[Shape] | None:
    if not isinstance(node, MLIROp):
        return None
    interface = node.interface
    values = _binding(interface, shapes)
    return [
        tuple(_with_broadcasts(extent, []).substitute(values) for extent in port.shape) for port in interface.outputs
    ]


class ModelSizes:
    def __init__(self, model: ov.Model, largest_buffer: int) -> None:
        self.survey, self.largest_buffer, self.failures = survey(model, _output_shapes), largest_buffer, Failures()
        self._parameters = {node.get_instance_id(): n for n, node in enumerate(model.get_parameters())}
        self.replaced: dict[PortKey, ov.Output] = {}
        self.capacities: dict[tuple[Expr, bool], Capacity] = {}
        self.checks: dict[Expr, str] = {}
        self._converted: dict[PortKey, ov.Output] = {}
        self._size_layers: dict[frozenset[PortKey], SizeLayer] = {}
        self._bounds = {SHAPES_AGREE.symbol: SHAPES_AGREE}
        for symbol, port in self.survey.size_origins.items():
            declared = self.survey.output(port).get_partial_shape()
            for extent, dimension in zip(self.survey.values[port].shape, declared, strict=False):
                if extent.atom is symbol and dimension.get_max_length() >= 0:
                    self._bounds[symbol] = variable(symbol.name, dimension.get_max_length() + 1)
        self._roots = self._find_roots()

    def _find_roots(self) -> list[frozenset[PortKey]]:
        """For each node, the tensors whose sizes determine its sizes, and those of the MLIROps before it.

        An op thus repeats the checks of earlier ops. If one of those failed, its inputs aren't of the size that we
        inferred.
        """
        found, survey_ = list[frozenset[PortKey]](), self.survey
        for node, sources in zip(survey_.nodes, survey_.sources, strict=True):
            roots: set[PortKey] = set()
            for port in (port for port in sources if port in survey_.values):
                origins = self.origins(port)
                roots.update(origins if isinstance(node, MLIROp) else (), () if origins <= {port} else found[port[0]])
            found.append(frozenset(roots))
        return found

    def origins(self, port: PortKey) -> set[PortKey]:
        """The tensors whose sizes this one's follow from."""
        return {self.survey.size_origins[s] for extent in self.survey.values[port].shape for s in extent.symbols}

    def roots(self, position: int) -> frozenset[PortKey]:
        return self._roots[position]

    def largest(self, value: Expr) -> int | None:
        """An upper bound of `value`, if the model bounds every dimension in it."""
        return int(value.substitute(self._bounds).bounds[1]) if value.symbols <= self._bounds.keys() else None

    def in_32_bits(self, port: PortKey) -> ov.Output:
        """One shared Convert of an i64 tensor to i32. The plugin would insert another for each reader that has none."""
        value = self.replaced.get(port) or self.survey.output(port)
        if value.get_element_type() == ov.Type.i64 and port not in self._converted:
            self._converted[port] = ops.convert(value, ov.Type.i32).output(0)
        return self._converted.get(port) or value

    def size_layer(self, roots: frozenset[PortKey]) -> SizeLayer:
        if roots not in self._size_layers:
            ports, origins = sorted(roots), self.survey.size_origins
            sources = {
                extent.symbol: (n, axis)
                for n, port in enumerate(ports)
                for axis, extent in enumerate(self.survey.values[port].shape)
                if isinstance(extent.atom, Symbol) and origins[extent.atom] == port
            }
            parameters = [self._parameters.get(self.survey.nodes[port[0]].get_instance_id()) for port in ports]
            queries = SizeQueries(sources, parameters, self.failures)
            self._size_layers[roots] = SizeLayer(list(map(self.in_32_bits, ports)), queries)
        return self._size_layers[roots]

    def finish(self) -> list[LayerEntry]:
        for size_layer in self._size_layers.values():
            queries = size_layer.queries
            queries.checks = {
                holds: queries.checks.get(holds, "") for holds in self.checks if holds.symbols <= queries.sources.keys()
            }
        return [
            d for n, size_layer in enumerate(self._size_layers.values()) for d in size_layer.finish(f"mlir_sizes_{n}")
        ]


class OpSizes:
    """The sizes of one op. Calling it rewrites an expression from the op's symbols to the model's."""

    def __init__(self, model: ModelSizes, position: int, interface: Interface) -> None:
        self._model = model
        sources = model.survey.sources[position]
        if any(port not in model.survey.values for port in sources):
            raise CompileError(f"{interface.name}: inside the GPU plugin, each input must have a static rank")
        self._values = _binding(interface, [model.survey.values[port].shape for port in sources])
        self.size_layer = model.size_layer(model.roots(position))
        self.shapes_agree = SHAPES_AGREE if model.roots(position) else ONE
        checks, implied = list(interface.checks), list[Expr]()
        for extent in (extent for port in interface.outputs for extent in port.shape):
            _with_broadcasts(extent, implied)
        for check in checks + [Check(holds, "the shapes of its inputs don't broadcast") for holds in implied]:
            if (holds := self(check.holds)) is ZERO:
                raise InputError(f"{interface.name}: {check.message}")
            if holds is not ONE:
                message = model.checks.setdefault(holds, f"{interface.name}: {check.message}")
                self.size_layer.queries.checks[holds] = message

    def __call__(self, value: Expr) -> Expr:
        return value.substitute(self._values)

    def define(self, symbol: Symbol, value: Expr) -> None:
        self._values[symbol] = value

    def largest(self, value: Expr) -> int | None:
        return self._model.largest(value)

    def vector(self, values: Iterable[Expr]) -> ov.Node:
        """An i32 vector of 0 and then the values."""
        listed = list(values)
        if all(value.constant is not None for value in listed):
            return integers(0, *(value.constant or 0 for value in listed))
        limits = (self.largest(value) for value in listed)
        return self.size_layer.ask(listed, [LARGEST_SIZE if limit is None else limit for limit in limits])

    def flat_shape(self, elements: Expr) -> ov.Node:
        return (
            self.size_layer.flat_shape(elements) if elements.constant is None else integers(1, 1, 1, elements.constant)
        )

    def room(self, positions: Expr, factor: int, element_bytes: int, is_padded: bool) -> Capacity | int:
        """How many positions to allocate, at `factor` elements each. It is a fixed number if the model's bounds allow
        that.
        """
        largest = self.largest(positions)
        if largest is not None and (positions.constant is not None or largest * factor <= NARROW_INDEX_LIMIT):
            return max(largest, 1)
        known = self._model.capacities
        fresh = Capacity(positions, is_padded, f"capacity{len(known)}", self._model.largest_buffer)
        capacity = known.setdefault((positions, is_padded), fresh)
        capacity.hold(factor, element_bytes)
        self.size_layer.queries.capacities[capacity] = None
        return capacity
