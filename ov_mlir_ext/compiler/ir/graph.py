"""The tensor graph. Each tensor is defined by a formula for one of its elements, which may load from other tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ov_mlir_ext.compiler.ir.scalar import LINE_OPS, Scalar, constant, node
from ov_mlir_ext.compiler.ir.sequences import Lookup, Sequences
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, Shape, axes, binding
from ov_mlir_ext.program.symbolic import ZERO, Expr, product, variable

# Bodies that are a whole kernel, so no other formula can take them in.
OPAQUE = ("attention", "recurrence", *LINE_OPS)
ANCHORS = ("reduce", *OPAQUE)
_PLAIN_VARIABLES = 4  # of attention: row, column, depth and key


@dataclass(eq=False)
class Tensor:
    """A node of the tensor graph.

    `body` computes the element at `axes`. A tensor with none is an input, or a constant that holds `data`.

    One that `is_kept` must reach memory. One that `is_image` is a feature map whose channels lie innermost.
    One that `is_dequantised` is computed by its readers, which so read fewer bytes.
    """

    shape: Shape
    dtype: DType
    body: Scalar | None = field(default=None, repr=False)
    origin: str = ""
    data: bytes | None = field(default=None, repr=False)
    softmax_of: tuple[Tensor, int] | None = field(default=None, repr=False)
    concat_of: tuple[tuple[Tensor, ...], int] | None = field(default=None, repr=False)
    rows_of: tuple[Tensor, Tensor, Tensor] | None = field(default=None, repr=False)  # a pool, new rows and their slots
    used: Shape | None = None  # the part that holds data, if the rest is padding
    is_kept: bool = False
    is_image: bool = False
    is_dequantised: bool = False

    @property
    def axes(self) -> Indices:
        return axes(self.shape)

    @property
    def elements(self) -> Expr:
        return product(self.shape)

    @cached_property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(load.detail for load in self.body.find("load"))) if self.body else []

    @property
    def is_view(self) -> bool:
        """Whether it only moves or widens the elements of another tensor."""
        return self.body is not None and self.body.unwidened.op == "load"

    def load(self, indices: Sequence[Expr]) -> Scalar:
        if ZERO in self.shape:
            return constant(0, self.dtype)
        return node("load", self.dtype, indices=indices, detail=self)

    def element(self, indices: Sequence[Expr]) -> Scalar:
        """The formula for the element at `indices`. Unlike `load`, it doesn't need this tensor in memory."""
        assert self.body is not None
        variables = self.axes
        return self.body if tuple(indices) == variables else self.body.substitute(binding(variables, indices))

    def redefine(self, body: Scalar) -> None:
        self.body = body
        self.__dict__.pop("sources", None)

    def copy(self) -> Tensor:
        shape = self.used or self.shape
        return Tensor(shape, self.dtype, self.load(axes(shape)), self.origin)


def attention(
    operands: tuple[Scalar, Scalar, Scalar],
    score: Scalar,
    sink: Scalar,
    *,
    row: Expr,
    column: Expr,
    depth: Expr,
    key: Expr,
    causal: bool,
    sequences: Sequences | None = None,
) -> Scalar:
    """The sum over `key` of softmax(score) * value, where `operands` are the query, key and value elements.

    `score` is a function of `PRODUCT`, the sum over `depth` of query * key. `sink` is one more score, whose value
    is zero. `row` and `column` are the result's axes that only the query, and only the value, depend on.
    With `sequences`, the rows are tokens, and each attends to the keys of its own sequence.
    """
    parts, variables = [*operands, score, sink], [row, column, depth, key]
    if sequences is not None:
        parts += [lookup.value for lookup in sequences.lookups]
        variables += sequences.variables
    return node("attention", operands[2].dtype, parts, variables, (causal, sequences.window if sequences else 0))


def sequences_of(body: Scalar) -> Sequences | None:
    """The `sequences` that `attention` was given."""
    if len(body.indices) == _PLAIN_VARIABLES:
        return None
    sequence, *indices = body.indices[_PLAIN_VARIABLES:]
    start, end, past, first_block, block = map(Lookup, indices, body.operands[-len(indices) :])
    return Sequences(sequence, start, end, past, first_block, block, window=body.detail[1])


def rows_placed(value: Scalar, shape: Shape, slot: Scalar, slots: Expr) -> Scalar:
    """The body of a tensor whose rows each go to their `slot` in a larger buffer."""
    index = variable("slot", slots)
    return node("placed", value.dtype, [slot, value], [index, (index - axes(shape)[0]) * product(shape[1:])])


def in_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """All tensors that the outputs need, sources first."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, sources_done = stack.pop()
        if sources_done:
            order[tensor] = None
        elif tensor not in order:
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.sources))
    return list(order)


def fixed_among(order: Sequence[Tensor], constants: Iterable[Tensor]) -> set[Tensor]:
    """The constants, and what is computed from them alone."""
    fixed = set(constants)
    for tensor in order:
        if tensor.body is not None and fixed.issuperset(tensor.sources):
            fixed.add(tensor)
    return fixed


def nearby_sources(tensor: Tensor, steps: int, is_wanted: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """The tensors that a path of at most this many wanted tensors leads to."""
    for source in filter(is_wanted, tensor.sources if steps else ()):
        yield source
        yield from nearby_sources(source, steps - 1, is_wanted)


def users_of(order: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    users: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in order}
    for tensor in order:
        for source in tensor.sources:
            users[source].append(tensor)
    return users
