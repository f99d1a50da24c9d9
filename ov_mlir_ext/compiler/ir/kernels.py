"""The kinds of kernel. They say what is computed, and a schedule says how.

They are hashable. Once their loads name buffers instead of tensors, equal layers give equal objects.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.ir.sequences import Sequences
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Shape, binding, flatten
from ov_mlir_ext.program.symbolic import ONE, Expr, Symbol, expr, variable

MOST_GEMV_ROWS = 8  # up to this many rows, reading the weights bounds a GEMM
FEW_QUERIES = 8  # up to this many, attention is split along its keys
MOST_STAGED = 32 * 1024  # elements of a GEMV's rows that tensor cores take from shared memory
MASK_BLOCK = 16
_LEAST_NARROW_DEPTH = 16  # of one matrix instruction


@dataclass(frozen=True)
class Store:
    """Writes `value` at `offset` of the output. Both are functions of the kernel's variables."""

    value: Scalar
    offset: Expr


@dataclass(frozen=True)
class Map:
    """Elementwise work and data movement. The store's variables are `axes(shape)`."""

    shape: Shape
    store: Store


@dataclass(frozen=True)
class RowReduction:
    """A map whose formula holds reductions, such as a softmax or a norm. Those depend on `row`, but not on `column`."""

    row: Expr
    column: Expr
    store: Store


@dataclass(frozen=True)
class Window:
    """A map whose reductions read vectors along `channel`, as pooling does on an image whose channels lie innermost.

    The reductions are equally long, and none holds another. They depend on `row`, `pixel` and `channel`, but not on
    `column`, which counts a few results.
    """

    row: Expr
    pixel: Expr
    channel: Expr
    column: Expr
    store: Store


@dataclass(frozen=True)
class Lines:
    """An `op` that makes each `line` of the result, of this `length`, from the operands' elements at every `position`.

    A scan gives the running sums, and a sort the elements in falling order. A scatter's operands are targets and
    values. At each place it combines the values whose target that is. A sort's operand may hold reductions over a line.
    """

    op: str
    line: Expr
    position: Expr
    length: Expr
    operands: tuple[Scalar, ...]
    combiner: str


@dataclass(frozen=True)
class ColumnRange:
    """The epilogue for a GEMM's columns from `first` on. Its stores count those columns from 0, as `column`."""

    first: int
    column: Expr
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Contraction:
    """A batched GEMM. In the epilogue, `PRODUCTS[n]` stands for the sum over `depth` of `left * rights[n]`.

    Operands are formulas, so a convolution's windows and a weight's dequantisation are part of them. An `operand_type`
    of f32 means that no matrix unit is used. In a GEMV, `left` may hold reductions over a row, as a norm does. One that
    `is_tiled` never runs with few enough rows for a GEMV.
    """

    batch: Expr
    row: Expr
    column: Expr
    depth: Expr
    left: Scalar
    rights: tuple[Scalar, ...]
    ranges: tuple[ColumnRange, ...]
    operand_type: DType = DType.F32
    is_tiled: bool = False

    @property
    def is_gemv(self) -> bool:
        return self.row.extent.bounds[1] <= MOST_GEMV_ROWS

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.left, *self.rights

    @property
    def is_shallow(self) -> bool:
        """Whether the depth is so small that memory bounds the product even in f32.

        Such a product often transforms coordinates.
        """
        return self.depth.extent.bounds[1] < _LEAST_NARROW_DEPTH

    def lookup_in(self, right: Scalar) -> Scalar | None:
        """The `let` by which data chooses this operand's whole matrix for a batch, as in a mixture of experts."""
        let = right.unwidened
        return let if let.op == "let" and not let.operands[0].depends_on(self.column + self.depth) else None


@dataclass(frozen=True)
class KeySplit:
    """Split-KV: attention over one `part` of the keys, whose result isn't yet divided by the sum of the weights.

    The row's maximum score goes to `offset` of the output, and the sum of its weights right after that. Each part has
    so many `keys`, or if that is 0, an equal share.
    """

    part: Expr
    offset: Expr
    keys: int = 0


@dataclass(frozen=True)
class FreshKeys:
    """The keys from the position `first` on, which aren't in memory yet. `key` is a formula of their `number`."""

    first: Expr
    number: Expr
    key: Scalar


@dataclass(frozen=True)
class VisibleKeys:
    """What attention's mask shows to one `block` of `MASK_BLOCK` queries. The limits are i32 formulas.

    None of those queries sees a key before `first`, or from `end` on. From `clear_first` up to `clear_end` the mask is
    0 for all of them, so there the score is `clear_score`.
    """

    block: Expr
    first: Scalar
    end: Scalar
    clear_first: Scalar
    clear_end: Scalar
    clear_score: Scalar

    @property
    def limits(self) -> tuple[Scalar, ...]:
        return self.first, self.end, self.clear_first, self.clear_end


@dataclass(frozen=True)
class Attention:
    """Flash attention, as `graph.attention` defines it. `position` counts the keys.

    `PRODUCT` stands for query times key in `score`, and for attention's result in the store. The values are zeros
    from the last position up to a multiple of `value_padding`.
    """

    batch: Expr
    row: Expr
    column: Expr
    depth: Expr
    position: Expr
    query: Scalar
    key: Scalar
    value: Scalar
    score: Scalar
    sink: Scalar
    causal: bool
    store: Store
    operand_type: DType = DType.F32
    split: KeySplit | None = None
    visible: VisibleKeys | None = None
    value_padding: int = 1
    sequences: Sequences | None = None
    fresh: FreshKeys | None = None

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.query, self.key, self.value

    @property
    def is_short(self) -> bool:
        """Whether a part's keys fit in registers. The query and the fresh keys may then hold reductions."""
        return self.split is not None and self.split.keys > 0


@dataclass(frozen=True)
class Choice:
    """Two ways to the same result in one kernel. The run-time sizes decide."""

    condition: Expr
    then: Computation
    otherwise: Computation


@dataclass(frozen=True)
class HorizontalFusion:
    """Independent kernels in one launch. Each has a range of the work-groups, and writes an output of its own."""

    parts: tuple[Computation, ...]


Computation = Map | RowReduction | Window | Lines | Recurrence | Contraction | Attention | Choice | HorizontalFusion
C = TypeVar("C")


@dataclass(frozen=True)
class Argument:
    """A kernel's input buffer, as the `detail` of a load with one flat index."""

    position: int
    dtype: DType


@dataclass(eq=False)
class Job:
    """One kernel launch: its computation, the tensor that it writes, and the source nodes whose work it does.

    It does nothing in a call whose sizes don't satisfy `only_if`. Another job then writes its result, or nothing reads
    that. One that `is_repeated` runs in each call although it reads only weights, so its result isn't kept.
    """

    computation: Computation
    result: Tensor
    origins: tuple[str, ...]
    only_if: Expr = ONE
    more_results: tuple[Tensor, ...] = ()  # of `HorizontalFusion`
    is_repeated: bool = False

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.result, *self.more_results

    @cached_property
    def sources(self) -> list[Tensor]:
        loads = (load for value in scalars_of(self.computation) for load in value.find("load"))
        return list(dict.fromkeys(load.detail for load in loads))

    @cached_property
    def depends_on_sizes(self) -> bool:
        parts = [scalar for value in scalars_of(self.computation) for scalar in value.walk()]
        mentioned = [index for part in parts for index in part.indices]
        mentioned += [extent for tensor in (*self.results, *self.sources) for extent in tensor.shape]
        mentioned += [self.only_if, *(field for field in vars(self.computation).values() if isinstance(field, Expr))]
        return any(s.extent is None or s.extent.constant is None for value in mentioned for s in value.symbols)


def plain_map(tensor: Tensor) -> Map:
    """The kernel that just evaluates a tensor's body."""
    assert tensor.body is not None
    return Map(tensor.shape, Store(tensor.body, flatten(tensor.axes, tensor.shape)))


def with_scalars(part: C, change: Callable[[Scalar], Scalar], others: Callable[[Expr], Expr] = expr) -> C:
    """A copy of a computation, or of a part of one, with `change` applied to each scalar.

    `others` is applied to the expressions outside of those.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, Scalar):
            return change(value)
        if isinstance(value, Expr):
            return others(value)
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if names := _fields_of(value.__class__):
            return type(value)(*[visit(getattr(value, name)) for name in names])
        return value

    changed: C = visit(part)
    return changed


@cache
def _fields_of(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def substituted(part: C, values: Mapping[Symbol, Expr]) -> C:
    return with_scalars(part, lambda value: value.substitute(values), lambda index: index.substitute(values))


def with_rows(kernel: Contraction, rows: Expr) -> Contraction:
    """The GEMM for the calls in which the number of rows equals `rows`, whose tighter bounds guide the schedule."""
    return substituted(kernel, binding([kernel.row], [variable("row", rows)]))


def products_in(computation: Computation) -> Iterator[Contraction | Attention]:
    """The parts of a kernel that multiply matrices."""
    if isinstance(computation, Contraction | Attention):
        yield computation
    elif isinstance(computation, HorizontalFusion):
        yield from (kernel for part in computation.parts for kernel in products_in(part))
    elif isinstance(computation, Choice):
        yield from (*products_in(computation.then), *products_in(computation.otherwise))


def scalars_of(computation: Computation) -> list[Scalar]:
    found, waiting = [], list[Any]([computation])
    while waiting:
        if isinstance(part := waiting.pop(), Scalar):
            found.append(part)
        elif isinstance(part, tuple):
            waiting += reversed(part)
        elif names := _fields_of(part.__class__):
            waiting += [getattr(part, name) for name in reversed(names)]
    return found
