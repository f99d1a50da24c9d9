"""What a mixture of experts consists of, and the questions about a graph that find one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ov_mlir_ext.converters.registry import attribute
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import ONE, Expr

RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")
FEW_CHOICES = 8  # for a token, which can be spelled out
_ELEMENTWISE = ("Add", "Clamp", "Convert", "Gelu", "Minimum", "Multiply", "Relu", "Sigmoid", "Swish", "Tanh")
_MOST_NODES = 64


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts in the graph.

    `body` are the experts' nodes, in order. They start from `copies`: the `tokens`, once for each expert, or once for
    each choice if the mixture `is_grouped`. The `choices` `are_plain` if each is in range and counts.
    """

    experts: Expr
    tokens: PortKey
    copies: PortKey
    body: tuple[int, ...]
    result: PortKey
    choices: PortKey
    weights: PortKey
    are_plain: bool = True
    is_grouped: bool = False


class Graph:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    def type(self, port: PortKey) -> str:
        """The op type of the port's node, or "" if that node stays native."""
        return "" if port[0] in self.survey.refusals else str(self.survey.nodes[port[0]].get_type_name())

    def attribute(self, port: PortKey, name: str) -> Any:
        return attribute(self.survey.nodes[port[0]], name)

    def sources(self, port: PortKey) -> list[PortKey]:
        return self.survey.sources[port[0]]

    def shape(self, port: PortKey) -> Shape:
        return self.survey.values[port].shape

    def known(self, port: PortKey) -> list[object] | None:
        known = self.survey.values[port].known
        return None if known is None else list(known.ravel().tolist())

    def before(self, port: PortKey, *types: str) -> PortKey:
        """The port behind all nodes of these types. A Convert counts only if it keeps an index whole."""
        while self.type(port) in types and (self.type(port) != "Convert" or self._holds_indices(port)):
            port = self.sources(port)[0]
        return port

    def _holds_indices(self, port: PortKey) -> bool:
        element = self.survey.values[port].element
        return not element.is_float and element.dtype.bits >= 32

    def is_all(self, port: PortKey, value: int) -> bool:
        if self.type(port := self.before(port, "Broadcast", "Slice")) == "Constant":
            return bool((self.survey.constant(port).get_data() == value).all())
        known = self.known(port)
        return known is not None and all(own == value for own in known)

    def is_top_of_rows(self, choices: PortKey, shape: Shape) -> bool:
        """Whether the choices are a TopK's indices into the rows of such a matrix, and so are distinct and in range."""
        top = self.before(choices, "Convert")
        is_top = (self.type(top), top[1]) == ("TopK", 1) and self.attribute(top, "axis") in (1, -1)
        return is_top and self.shape(self.sources(top)[0]) == shape

    def body(
        self, result: PortKey, reads: Callable[[PortKey], list[PortKey] | None]
    ) -> tuple[tuple[int, ...], list[PortKey]]:
        """The experts' nodes behind `result`, and the other data that they read.

        `reads` gives the rows that a node of the experts reads, or None for any other node.
        """
        body, starts, waiting = set[int](), dict[PortKey, None](), [result]
        while waiting:
            port = waiting.pop()
            may_join = len(body) < _MOST_NODES and self.survey.roles[port[0]] is Role.COMPUTES
            if not may_join or self.shape(port)[:-1] != self.shape(result)[:-1] or (rows := reads(port)) is None:
                starts[port] = None
            elif port[0] not in body:
                body.add(port[0])
                waiting += rows
        return tuple(sorted(body)), list(starts)

    def read_by_channel(self, port: PortKey) -> list[PortKey] | None:
        """The node's data, if it is elementwise or cuts the channels, and treats all rows alike."""
        type_, (first, *others), data = self.type(port), self.sources(port), self.survey.data_ports(port[0])
        if type_ in ("Slice", "Split", "VariadicSplit"):
            axes, last = others[3:] if type_ == "Slice" else others[:1], len(self.shape(port)) - 1
            return data if data == [first] and [*map(self.known, axes)] in ([[last]], [[-1]]) else None
        weights = (self.shape(source) for source in (first, *others) if source not in data)
        return data if type_ in _ELEMENTWISE and all(len(x) < 2 or x[-2] is ONE for x in weights) else None
