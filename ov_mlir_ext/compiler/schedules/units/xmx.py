"""Intel's XMX instruction, dpas, which targets/primitives/intel_matrix_twin.cl describes.

It gives each lane of a sub-group one column of the result. So we compute the transposed product, which gives each lane
whole rows of ours. Softmax then needs no shuffles, and its weights are already laid out as the next product's operand.
"""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import round_up
from ov_mlir_ext.compiler.schedules.operands.tiles import Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator, Unit
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr


@dataclass(frozen=True)
class _Slabs(TileLayout):
    """A tile's layout as [depth / 16][outer][16], so that 8 neighbouring rows of a slab are one block read."""

    @property
    def lines_at_once(self) -> int:
        return 4 if self.transposed else 1

    def offset(self, line: Expr, position: Expr) -> Expr:
        outer, depth = (position, line) if self.transposed else (line, position)
        return (depth // 16 * self.outer + outer) * 16 + depth % 16


class _Sums(Accumulator):
    def scale_row(self, r: Expr, factor: Val) -> None:
        self.update(r, 8, lambda _, run: self.builder.primitive("scale_in_place", [run, factor], DType.F32, 8))


class Xmx(Unit):
    least_columns = 8
    branches_copy_scores = True

    @property
    def _lanes(self) -> int:
        return self.b.target.exchange_width

    @property
    def group_size(self) -> int:
        return self._lanes * self.workers[0] * self.workers[1]

    def layout(self, outer: int, depth: int, lies_along_outer: bool, is_right: bool) -> TileLayout:
        # Larger pieces need fewer addresses.
        has_plenty = not lies_along_outer and outer * depth >= 16 * self.group_size
        return _Slabs(self.dtype, outer, depth, lies_along_outer, piece_bytes=32 if has_plenty else 16)

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        return round_up(depth, 16), round_up(columns, 8)

    def _row(self, rows: int, r: Expr) -> Expr:
        worker, lane = self.b.thread // self._lanes, self.b.thread % self._lanes
        return worker // self.workers[1] * (rows // self.workers[0]) + r * self._lanes + lane

    def _first_column(self, right: TileLayout, worker: Expr) -> Expr:
        return worker % self.workers[1] * (right.outer // self.workers[1])

    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        rows, columns = left.outer // self.workers[0] // self._lanes, right.outer // self.workers[1]
        width = 8  # Intel's compiler keeps sums in place only if they are whole vectors
        first = self._first_column(right, self.b.sub_group())
        values = self.b.registers(rows, columns // width, dtype=self.sum_type, width=width).fill(0)
        return _Sums(
            values, (left.outer, right.outer), lambda r: self._row(left.outer, r), first.__add__, run=8, vector=width
        )

    def _left_rows(self, left: Tile, first: Expr, steps: int) -> Registers:
        """Loads this lane's rows of the left operand, 16 elements at a time as 8 words."""
        b, rows = self.b, left.layout.outer
        held = b.registers(rows // self.workers[0] // self._lanes, steps, dtype=DType.I32, width=8)
        for r in b.unrolled(held.shape[0]):
            for k in b.unrolled(steps):
                words = left.memory.load(left.offset(self._row(rows, r), (first + k) * 16), 16)
                held[r, k] = b.op("vector.bitcast", [words], DType.I32, 8)
        return held

    def hold(self, left: Tile) -> Registers:
        return self._left_rows(left, ZERO, left.layout.depth // 16)

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        b, first = self.b, right.offset(self._first_column(right.layout, self.b.sub_group()), ZERO)
        for k in b.unrolled(right.layout.depth // 16):
            held, slot = (self._left_rows(left, k, 1), ZERO) if isinstance(left, Tile) else (left, k)
            for c in into.columns(8):
                place = (
                    right.memory,
                    first,
                    right.layout.offset(*(c, k * 16)[:: -1 if right.layout.transposed else 1]),
                )
                block = b.primitive("read_block", place, DType.I16 if self._lanes == 16 else DType.I32, 8)
                self._add_block(into, c, block, held, slot)

    def _add_block(self, into: Accumulator, column: Expr, block: Val, left: Registers, slot: Expr) -> None:
        for r in into.rows():
            operands = [block, left[r, slot], into.read(r, column, 8)]
            into.write(r, column, self.b.primitive(f"mma_{self.instruction}", operands, self.sum_type, 8))

    def as_operand(self, values: Accumulator) -> Registers:
        b, (rows, columns) = self.b, (values.values.shape[0], values.values.shape[1] * values.vector)
        held = b.registers(rows, columns // 16, dtype=DType.I32, width=8)
        for r in values.rows():
            for k in b.unrolled(columns // 16):
                narrow = b.convert_float(values.read(r, k * 16, 16), self.dtype)
                held[r, k] = b.op("vector.bitcast", [narrow], DType.I32, 8)
        return held

    def in_any_lane(self, condition: Val) -> Val:
        found: Val = self.b.primitive("in_any_lane", [condition], DType.BOOL)
        return found

    def operand_bytes(self, rows: int, columns: int) -> int:
        return 0

    def combine_rows(self, values: Registers, combiner: str) -> None:
        assert self.workers[1] == 1
