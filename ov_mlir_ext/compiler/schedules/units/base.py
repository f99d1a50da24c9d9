"""What the attention and contraction schedules ask of a way to multiply tiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._symbolic import Expr
from ov_mlir_ext.compiler.schedules.builder import Builder, Registers, Val
from ov_mlir_ext.compiler.schedules.tiles import Pipeline, Tile, TileLayout
from ov_mlir_ext.compiler.targets import Tiling


@dataclass(frozen=True)
class Accumulator:
    """A work-item's part of a tile of `shape`. `values[r, c]` is at `row(r)`, `column(c)`, in runs of `run` columns."""

    values: Registers
    shape: tuple[int, int]
    row: Callable[[Expr], Expr]
    column: Callable[[Expr], Expr]
    run: int
    vector: int = 1  # how many columns its arithmetic takes at once

    def rows(self) -> Iterator[Expr]:
        return self.values.memory.builder.unrolled(self.values.shape[0])

    def columns(self, width: int = 1) -> Iterator[Expr]:
        return (n * width for n in self.values.memory.builder.unrolled(self.values.shape[1] // width))

    def read(self, r: Expr, c: Expr, width: int) -> Val:
        return self.values.memory.builder.vector([self.values[r, c + n] for n in range(width)])

    def write(self, r: Expr, c: Expr, run: Val) -> None:
        for n in range(run.width):
            self.values[r, c + n] = run[n]

    def scale_row(self, r: Expr, factor: Val) -> None:
        for c in self.columns(self.vector):
            self.write(r, c, self.read(r, c, self.vector) * factor)


class Unit(ABC):
    """A left operand is a tile, or registers that `hold` or `as_operand` gave."""

    def __init__(self, b: Builder, dtype: DType, tiling: Tiling) -> None:
        self.b, self.dtype, self.workers = b, dtype, tiling.workers
        self.live_rows: Expr | None = None  # how many of the tile's rows exist; a unit may skip the others

    def layout(self, outer: int, depth: int, lies_along_outer: bool, is_right: bool) -> TileLayout:
        return TileLayout(self.dtype, outer, depth, lies_along_outer)

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @abstractmethod
    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        """The least sizes at which it can multiply."""

    @abstractmethod
    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        """Zeros, laid out for a product of such tiles."""

    @abstractmethod
    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None: ...

    @abstractmethod
    def as_operand(self, values: Accumulator) -> Tile | Registers: ...

    @abstractmethod
    def operand_bytes(self, rows: int, columns: int) -> int:
        """The local memory that `as_operand` and two `combine_rows` take."""

    @abstractmethod
    def combine_rows(self, values: Registers, combiner: str) -> None:
        """Combines one value a row across the work-items that share the row."""

    @abstractmethod
    def results(self, values: Accumulator, widest: int) -> Iterator[tuple[Expr, Expr, Val]]:
        """Every run of the tile once in the work-group, with its row and column. Local memory is free for this."""

    def multiply_all(self, into: Accumulator, left: Tile, right: Tile, pipeline: Pipeline) -> None:
        """Multiplies the tiles of every step."""
        for step in self.b.loop(pipeline.steps, unroll=1):
            pipeline.arrive(step)
            pipeline.start_ahead(step)
            stage = pipeline.stage(step)
            self.multiply(into, left.at_stage(stage), right.at_stage(stage))
            pipeline.finish_ahead(step)

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def hold(self, left: Tile) -> Tile | Registers:
        return left
