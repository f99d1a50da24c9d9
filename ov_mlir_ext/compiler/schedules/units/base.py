"""The interface between the GEMM and attention schedules and the hardware that multiplies tiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.schedules.building.builder import Builder, Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.operands.tiles import Copy, Operand, Pipeline, Tile, TileCopy, TileLayout
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr


@dataclass(frozen=True)
class Accumulator:
    """One thread's fragment of a result tile of `shape`.

    Its element (r, c) is the tile's element (`row(r)`, `column(c)`). Each `run` columns are neighbours in the tile.
    """

    values: Registers
    shape: tuple[int, int]
    row: Callable[[Expr], Expr]
    column: Callable[[Expr], Expr]
    run: int
    vector: int = 1  # how many columns its arithmetic takes at once

    @property
    def builder(self) -> Builder:
        return self.values.builder

    @property
    def statistics_width(self) -> int:
        """The vector width of a value that a thread keeps for each row, such as the softmax's maximum."""
        return 1

    def rows(self) -> Iterator[Expr]:
        return self.builder.unrolled(self.values.shape[0])

    def columns(self, width: int = 1) -> Iterator[Expr]:
        return (n * width for n in self.builder.unrolled(self.values.shape[1] * self.values.width // width))

    def read(self, r: Expr, c: Expr, width: int) -> Val:
        """Reads `width` columns of row `r`. `width` is a multiple of `vector`."""
        if self.values.width == width:
            return self.values[r, c // width]
        return self.builder.joined([self.values[r, c // self.vector + n] for n in range(width // self.vector)])

    def write(self, r: Expr, c: Expr, run: Val) -> None:
        for n, part in enumerate(run.split(self.vector)):
            self.values[r, c // self.vector + n] = part

    def update(self, r: Expr, width: int, change: Callable[[Expr, Val], Val]) -> None:
        """Replaces each vector of row `r` with `change(its column in the tile, its value)`."""
        for c in self.columns(max(width, self.vector)):
            parts = self.read(r, c, max(width, self.vector)).split(width)
            self.write(r, c, self.builder.joined([change(self.column(c + n * width), p) for n, p in enumerate(parts)]))

    def scale_row(self, r: Expr, factor: Val) -> None:
        self.update(r, self.vector, lambda _, run: run * factor)

    def fold(self, total: Val, run: Val, combiner: str) -> Val:
        for part in run.split(total.width):
            total = self.builder.arithmetic(combiner, total, part)
        return total


class Unit(ABC):
    """A way to multiply tiles.

    A right operand is a tile in shared memory. A left one is that too, or registers from `hold` or `as_operand`.
    """

    least_columns = 1  # that one worker, a warp or a thread, can take
    stages_operands = True  # whether the right operand goes through shared memory
    has_spare_registers = True  # to convert operands on their way there
    pipeline: type[Pipeline] = Pipeline
    branches_copy_scores = False  # whether its compiler copies sums whose elements are read on both sides of a branch

    def __init__(self, b: KernelBuilder, dtype: DType, tiling: Tiling) -> None:
        self.b, self.tiling, self.workers = b, tiling, tiling.workers
        self.dtype = DType.F16 if dtype is DType.I8 else dtype  # bytes lie in tiles as pairs; see `byte_pairs.py`
        self.instruction = dtype.value  # the operands' type, in the primitives' names
        self.live_rows: Expr | None = None  # how many of the tile's rows exist; a unit may skip the others

    @property
    def sum_type(self) -> DType:
        return DType.I32 if self.instruction in ("s8", "u8") else DType.F32

    @property
    def can_multiply_fp8(self) -> bool:
        """Whether this tiling can multiply fp8, on a target that has such products."""
        return True

    def can_read(self, operand: Operand) -> bool:
        """Whether this unit can take the operand as a right one."""
        return True

    def copy(self, operand: Operand, layout: TileLayout, origin: tuple[Expr, Expr], advance: tuple[int, int]) -> Copy:
        """What brings the operand's tiles to the unit. They start at `origin`, and move by `advance` in each step."""
        tile = Tile.allocate(self.b, layout, self.tiling.stages if any(advance) else 1)
        return TileCopy(self.b, operand, tile, origin, advance)

    def can_build_gemm(self, kernel: Contraction) -> bool:
        return True

    def build_gemm(self, kernel: Contraction) -> bool:
        """Builds the whole GEMM, and returns True, if the unit has no use for the schedule that stages operands."""
        return False

    def begin(self) -> None:  # noqa: B027
        """A hook that is called once a work-group has its tile."""

    def layout(self, outer: int, depth: int, lies_along_outer: bool, is_right: bool) -> TileLayout:
        return TileLayout(self.dtype, outer, depth, lies_along_outer)

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @abstractmethod
    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        """A head's sizes, rounded up to what the instruction can multiply."""

    @abstractmethod
    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        """Zeros, laid out for a product of such tiles."""

    @abstractmethod
    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None: ...

    @abstractmethod
    def as_operand(self, values: Accumulator) -> Tile | Registers: ...

    @abstractmethod
    def operand_bytes(self, rows: int, columns: int) -> int:
        """The shared memory that `as_operand` and two calls of `combine_rows` take."""

    @abstractmethod
    def combine_rows(self, values: Registers, combiner: str) -> None:
        """Combines one value a row across the work-items that share the row."""

    def results(self, sums: Sequence[Accumulator], widest: int) -> Iterator[tuple[Expr, Expr, list[Val]]]:
        """Hands each vector of the result tiles to exactly one thread for the epilogue, with its row and column.

        It may reuse all shared memory to get there.
        """
        first, width = sums[0], min(widest, sums[0].run)
        whole = max(width, first.vector)
        for r in first.rows():
            for c in first.columns(whole):
                parts = zip(*(values.read(r, c, whole).split(width) for values in sums), strict=True)
                for n, runs in enumerate(parts):
                    yield first.row(r), first.column(c + n * width), [*map(self._as_floats, runs)]

    def _as_floats(self, sums: Val) -> Val:
        return sums if sums.dtype is DType.F32 else self.b.arithmetic("arith.sitofp", sums, dtype=DType.F32)

    def multiply_all(self, sums: Sequence[Accumulator], left: Tile, rights: Sequence[Tile], pipeline: Pipeline) -> None:
        """Builds a GEMM's main loop."""
        for step in self.b.loop(pipeline.steps, unroll=1):
            pipeline.arrive(step)
            pipeline.start_ahead(step)
            stage = pipeline.stage(step)
            for into, right in zip(sums, rights, strict=True):
                self.multiply(into, left.at_stage(stage), right.at_stage(stage))
            pipeline.finish_ahead(step)

    @property
    def gives_only_live_rows(self) -> bool:
        """Whether `results` repeats the last row in place of rows past the end, so the epilogue needs no
        bounds check.
        """
        return False

    def product(self, shape: TileLayout, left: Tile | Registers, right: Tile) -> Accumulator:
        """A new accumulator that holds left times right. `shape` is the left operand's layout."""
        sums = self.accumulator(shape, right.layout)
        self.multiply(sums, left, right)
        return sums

    def in_any_lane(self, condition: Val) -> Val:
        """The condition, which a unit may widen to the whole sub-group.

        It is for a branch that does no harm where the condition is false.
        """
        return condition

    def settle(self, *registers: Registers | Tile) -> None:  # noqa: B027
        """For an asynchronous unit: makes the compiler write these registers before any later instruction."""

    def wait_for(self, sums: Accumulator, later: int = 0, after: Registers | None = None) -> None:  # noqa: B027
        """For an asynchronous unit: waits until `sums` are complete, while the `later` newest products may still run.

        The computation of `after`, whose values mustn't be negative, is placed before the wait, and so overlaps the
        product.
        """

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def hold(self, left: Tile) -> Tile | Registers:
        """Loads a left operand into registers once, for a loop that multiplies by it again and again."""
        return left
