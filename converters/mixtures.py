"""Finds mixtures of experts. Exporters run every expert on every token, and weight the unchosen ones with 0:

    results = experts(Tile(tokens))                  [expert, token, channel]
    gates = Scatter(zeros, choices, weights)         [token, expert]
    ReduceSum(results * gatesᵀ, axis 0)

`experts.py` converts the sum so that only the chosen experts run.
"""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.converters.registry import attribute, mode_of
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import ONE

_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")
_ELEMENTWISE = ("Add", "Clamp", "Convert", "Gelu", "Minimum", "Multiply", "Relu", "Sigmoid", "Swish", "Tanh")
_MOST_NODES = 64
FEW_CHOICES = 8  # for a token, which can be spelled out


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts in the graph.

    `body` are the experts' nodes, in order. They start from `copies`: the `tokens`, once for each expert. The `choices`
    `are_distinct`, and in range, if a TopK made them.
    """

    tokens: PortKey
    copies: PortKey
    body: tuple[int, ...]
    result: PortKey
    choices: PortKey
    weights: PortKey
    are_distinct: bool


def mixture_summed_by(survey: Survey, position: int) -> Mixture | None:
    if survey.nodes[position].get_type_name() != "ReduceSum":
        return None
    graph, (product, axes) = _Graph(survey), survey.sources[position]
    if graph.type(product) != "Multiply" or graph.known(axes) != [0]:
        return None
    operands = graph.sources(product)
    return graph.mixture(*operands) or graph.mixture(*reversed(operands))


class _Graph:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def type(self, port: PortKey) -> str:
        """The op type of the port's node, or "" if that node stays native."""
        return "" if port[0] in self._survey.refusals else str(self._survey.nodes[port[0]].get_type_name())

    def sources(self, port: PortKey) -> list[PortKey]:
        return self._survey.sources[port[0]]

    def shape(self, port: PortKey) -> Shape:
        return self._survey.values[port].shape

    def known(self, port: PortKey) -> list[object] | None:
        known = self._survey.values[port].known
        return None if known is None else list(known.ravel().tolist())

    def before(self, port: PortKey, *types: str) -> PortKey:
        while self.type(port) in types:
            port = self.sources(port)[0]
        return port

    def mixture(self, results: PortKey, gates: PortKey) -> Mixture | None:
        result, turned = self.before(results, *_RESHAPES), self.before(gates, *_RESHAPES)
        if self.type(turned) != "Transpose" or self.known(self.sources(turned)[1]) != [1, 0]:
            return None
        (experts, count), shape = self.shape(turned), self.shape(results)
        fits = self.shape(gates) == (*shape[:-1], ONE) and self.shape(result) == (experts, count, *shape[-1:])
        scatter = self.sources(turned)[0]
        if not fits or shape[0] is not experts or experts.constant is None or not self._is_routing(scatter):
            return None
        body, starts = self._body(result, (experts, count))
        if len(starts) != 1 or (tokens := self._tiled(starts[0], (experts, count))) is None:
            return None
        _, choices, weights, _ = self.sources(scatter)
        return Mixture(tokens, starts[0], body, result, choices, weights, self._has_top_choices(scatter))

    def _is_routing(self, scatter: PortKey) -> bool:
        """Whether the scatter puts weights into zeros, at some places in each row."""
        if self.type(scatter) != "ScatterElementsUpdate":
            return False
        zeros, choices, _, axis = self.sources(scatter)
        filler, (rows, each) = self.known(self.before(zeros, "Broadcast")), self.shape(choices)
        are_few = rows is self.shape(scatter)[0] and each.bounds[1] <= FEW_CHOICES
        return (
            mode_of(self._survey.nodes[scatter[0]], "reduction") in ("", "none")
            and self.known(axis) in ([1], [-1])
            and filler is not None
            and all(value == 0 for value in filler)
            and each.constant not in (None, 0)
            and self._survey.values[choices].element.dtype.bits >= 32
            and (are_few or self._has_top_choices(scatter))
        )

    def _has_top_choices(self, scatter: PortKey) -> bool:
        top = self.before(self.sources(scatter)[1], "Convert")
        return (
            (self.type(top), top[1]) == ("TopK", 1)
            and attribute(self._survey.nodes[top[0]], "axis") in (1, -1)
            and self.shape(self.sources(top)[0]) == self.shape(scatter)
        )

    def _body(self, result: PortKey, leading: Shape) -> tuple[tuple[int, ...], list[PortKey]]:
        """The nodes behind `result` that treat each expert and token alone, and the other data that they read."""
        body, starts, waiting = set[int](), dict[PortKey, None](), [result]
        while waiting:
            port = waiting.pop()
            if len(body) >= _MOST_NODES or not self._is_tokenwise(port, leading):
                starts[port] = None
            elif port[0] not in body:
                body.add(port[0])
                waiting += self._survey.data_ports(port[0])
        return tuple(sorted(body)), list(starts)

    def _is_tokenwise(self, port: PortKey, leading: Shape) -> bool:
        if self._survey.roles[port[0]] is not Role.COMPUTES or self.shape(port)[:-1] != leading:
            return False
        type_, (first, *others), data = self.type(port), self.sources(port), self._survey.data_ports(port[0])
        if type_ == "MatMul":
            return (
                data == [first]
                and len(self.shape(others[0])) > 1
                and not attribute(self._survey.nodes[port[0]], "transpose_a")
            )
        if type_ in ("Slice", "Split", "VariadicSplit"):
            axes = others[3:] if type_ == "Slice" else others[:1]
            return data == [first] and [*map(self.known, axes)] in ([[2]], [[-1]])
        weights = (self.shape(source) for source in (first, *others) if source not in data)
        return type_ in _ELEMENTWISE and all(len(shape) < 2 or shape[-2] is ONE for shape in weights)

    def _tiled(self, copies: PortKey, leading: Shape) -> PortKey | None:
        tile = self.before(copies, *_RESHAPES)
        if self.type(tile) != "Tile" or self.known(self.sources(tile)[1]) != [leading[0].constant, 1]:
            return None
        tokens = self.sources(tile)[0]
        return (
            tokens
            if self.shape(copies) == (leading[0], *self.shape(tokens)) and self.shape(copies)[:-1] == leading
            else None
        )
