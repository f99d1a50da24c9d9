"""Converts a partition, or a whole model, into the text of an MLIR function."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from ov_mlir_ext.converters.convert import with_static_sizes
from ov_mlir_ext.converters.elements import BOOL, I32, Element
from ov_mlir_ext.converters.mixtures import mixture_summed_by
from ov_mlir_ext.converters.mixtures.experts import summed_experts
from ov_mlir_ext.converters.states import StateNodes
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.converters.writing.linalg import reshape
from ov_mlir_ext.converters.writing.values import Value, known_value
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.mlir_text import quoted
from ov_mlir_ext.program.symbolic import Expr, Symbol, broadcast, call, equal, expr, from_atom, product, size, total


@dataclass(frozen=True)
class FunctionArgument:
    """The model's tensor behind an argument.

    A packed argument is a constant that enters as i32 words, so that no plugin changes its type.
    """

    port: PortKey
    is_constant: bool
    is_packed: bool


@dataclass(frozen=True)
class ConvertedFunction:
    """A function's MLIR text, with what it stands for in the model.

    Locations in the text are numbers into `nodes`, so that equal layers have equal text.
    """

    text: str
    arguments: list[FunctionArgument]
    nodes: list[int]


def location_label(number: int) -> str:
    return f"node {number}"


def _marks(element: Element, is_packed: bool = False) -> str:
    marks = ["ov_mlir_ext.packed"] * is_packed + ["ov_mlir_ext.unsigned"] * (element.unsigned and element is not BOOL)
    return f" {{{', '.join(marks)}}}" if marks else ""


def convert_partition(
    survey: Survey, name: str, members: Sequence[int], results: Sequence[PortKey]
) -> ConvertedFunction:
    conversion = _Conversion(survey)
    inside = set(members)
    ports = dict.fromkeys(port for member in members for port in survey.data_ports(member))
    conversion.declare([port for port in ports if port[0] not in inside])
    for member in members:
        conversion.convert(member)
    return _finished(conversion, name, results)


def convert_whole(
    survey: Survey, name: str, results: Sequence[PortKey], states: Sequence[StateNodes] = (), given: Container[int] = ()
) -> ConvertedFunction:
    """Converts all that `results` need.

    The arguments are the inputs, the states and the results of `given` nodes that it reaches, and the weights.
    """
    conversion, needed = _Conversion(survey, has_wide_inputs=True), survey.needed_for(results, given)
    members = {n for n in needed if survey.roles[n] is Role.COMPUTES and n not in given}
    read = survey.ports_behind([*results, *(port for n in members for port in survey.sources[n])])
    conversion.declare(sorted({port for port in read if port[0] not in members}))
    for position in sorted(members):
        conversion.convert(position)
    conversion.writer.location = ""
    _tie_lengths(conversion, states)
    return _finished(conversion, name, results)


def _tie_lengths(conversion: _Conversion, states: Sequence[StateNodes]) -> None:
    """Asserts that caches which grow by the same amount have one length, as all pools do.

    All layers can then share their kernels. Amounts also count as the same if one is a broadcast of the other, as that
    of tokens and their positions is.
    """
    families: list[tuple[Expr, Expr]] = []
    slots = [conversion.values[pool.read, 0].shape[0] for pool in states if pool.written]
    for count in slots[1:]:
        conversion.writer.require(equal(count, slots[0]), "the pools differ in length")
    for cache in states:
        if cache.concat is None or cache.is_window:
            continue
        past, added = (conversion.values[port].shape[cache.axis] for port in conversion.survey.sources[cache.concat])
        family = next((pair for pair in families if are_related(added, pair[1])), None)
        if family is None:
            families.append((past, added))
        for length, shared in zip((past, added), family or (), strict=False):
            conversion.writer.require(equal(length, shared), "states that grow together have incompatible lengths")


def are_related(a: Expr, b: Expr) -> bool:
    return a is b or (a.constant is None and b.constant is None and broadcast(a, b) in (a, b))


def _finished(conversion: _Conversion, name: str, results: Sequence[PortKey]) -> ConvertedFunction:
    outputs = [conversion.value(port) for port in results]
    writer = conversion.writer
    writer.location = ""
    writer.line(f"return {', '.join(v.name for v in outputs)} : {', '.join(v.type for v in outputs)}")
    # No plugin takes a u32 output, so those bits leave as i32, and a Convert follows.
    returned = ", ".join(value.type + _marks(value.element) * (value.element.name != "u32") for value in outputs)
    header = f"func.func @{quoted(name)}({', '.join(conversion.parameters)}) -> ({returned}) {{"
    return ConvertedFunction("\n".join([header, *writer.lines, "}", ""]), conversion.arguments, conversion.converted)


class _Conversion:
    """Converts one partition. The survey's sizes are in terms of the whole model, and here become sizes of the
    arguments.
    """

    def __init__(self, survey: Survey, has_wide_inputs: bool = False) -> None:
        self.survey, self.writer = survey, Writer(has_wide_inputs)
        self.values: dict[PortKey, Value] = {}
        self.arguments: list[FunctionArgument] = []
        self.parameters: list[str] = []
        self.converted: list[int] = []
        self._sizes: dict[Expr, Expr] = {}

    def _add_argument(self, argument: FunctionArgument) -> str:
        surveyed, name = self.survey.values[argument.port], f"%arg{len(self.arguments)}"
        self.arguments.append(argument)
        self.parameters.append(f"{name}: {surveyed.type}{_marks(surveyed.element, argument.is_packed)}")
        return name

    def declare(self, ports: Sequence[PortKey]) -> None:
        writer, fresh = self.writer, dict[Expr, Expr]()
        names = [self._add_argument(FunctionArgument(port, is_constant=False, is_packed=False)) for port in ports]
        values = [self.survey.values[port] for port in ports]
        for name, surveyed in zip(names, values, strict=True):
            for axis, extent in enumerate(surveyed.shape):
                if extent.constant is not None:
                    continue
                symbol = size(f"size{len(writer.dimensions)}")
                writer.dimensions[symbol.symbol] = (name, surveyed.type, axis)
                if (first := self._sizes.get(extent) or fresh.setdefault(extent, symbol)) is not symbol:
                    holds = writer.op(f"arith.cmpi eq, {writer(symbol)}, {writer(first)} : index")
                    writer.line(f'cf.assert {holds}, "two inputs differ in a dimension that they share"')
        for extent, symbol in fresh.items():
            # If one argument's size is known to be a broadcast of another's, broadcasting them again changes nothing.
            parts = [part for other, part in fresh.items() if broadcast(extent, other) is extent]
            self._sizes[extent] = broadcast(*parts)
            writer.known[self._sizes[extent]] = writer(symbol)
        for port, name, surveyed in zip(ports, names, values, strict=True):
            self.values[port] = Value.named(writer, name, surveyed.element, list(map(self._local, surveyed.shape)))

    def _local(self, extent: Expr) -> Expr:
        if extent.constant is not None:
            return extent
        if extent not in self._sizes:
            atom = extent.atom
            if isinstance(atom, Symbol):  # no argument has this size yet, so its first tensor becomes one
                self.declare([self.survey.size_origins[atom]])
            elif atom is not None:
                self._sizes[extent] = call(atom.function, *map(self._local, atom.arguments))
            else:
                terms = (product(self._local(from_atom(a)) for a in atoms) * k for atoms, k in extent.terms)
                self._sizes[extent] = total(terms)
        return self._sizes[extent]

    def value(self, port: PortKey) -> Value:
        if port in self.values:
            return self.values[port]
        surveyed, known = self.survey.values[port], self.survey.values[port].known
        if known is not None and known.dtype == object:
            local = np.array([self._local(expr(item)) for item in known.flat], dtype=object).reshape(known.shape)
            self.values[port] = known_value(self.writer, local, surveyed.element)
        elif known is not None and known.size <= 1:
            self.values[port] = known_value(self.writer, known, surveyed.element)
        elif known is not None or self.survey.nodes[port[0]].get_type_name() == "Constant":
            argument = FunctionArgument(port, is_constant=True, is_packed=self._would_be_changed(port))
            self.values[port] = Value(
                self.writer, surveyed.element, surveyed.shape, lambda: self._add_argument(argument), known
            )
        else:
            self.convert(port[0])
        return self.values[port]

    def _would_be_changed(self, port: PortKey) -> bool:
        """Whether a plugin would change this constant. Plugins widen narrow ones, and clamp wide integers to i32."""
        value = self.survey.values[port]
        if value.element.is_float or value.element.dtype.bits < 32 or value.element is I32:
            return value.element.dtype.bits < 32
        data = self.survey.nodes[port[0]].get_data() if value.known is None else value.known
        return bool(data.min(initial=0) < I32.limits[0] or data.max(initial=0) > I32.limits[1])

    def convert(self, position: int) -> None:
        inputs = [self.value(port) for port in self.survey.sources[position]]
        self.writer.location = f" loc({quoted(location_label(len(self.converted)))})"
        self.converted.append(position)
        results, mixture = self.survey.converted(position, inputs), mixture_summed_by(self.survey, position)
        if mixture and self.values.keys() >= {mixture.tokens, mixture.choices, mixture.weights}:
            results = [reshape(summed_experts(self.survey, mixture, self.value), results[0].shape)]
        for n, result in enumerate(results):
            surveyed = self.survey.values[position, n].shape
            self.values[position, n] = with_static_sizes(result, surveyed)
            for extent, local in zip(surveyed, self.values[position, n].shape, strict=True):
                self._sizes.setdefault(extent, local)
