"""The GEMM for Intel GPUs with 2D block loads. Each sub-group reads its operands from global memory straight into the
registers that dpas takes, so there is no local memory and no barrier. The cache shares them within the work-group.

Compressed weights are dequantised in registers, by sub-groups with many rows to repay that.

Unlike in `units/xmx.py`, a lane holds columns of the result, which is how a 2D store takes them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.kernels import ColumnRange, Contraction, Store, substituted
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.epilogue import relaxed, store_epilogue
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, store_at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import columns_of, round_up, tiles_over
from ov_mlir_ext.compiler.schedules.operands.byte_pairs import in_byte_pairs
from ov_mlir_ext.compiler.schedules.operands.surfaces import BLOCK_WIDTH, Matrix, matrix_at, operand_matrix
from ov_mlir_ext.compiler.schedules.operands.tiles import Operand
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, product

_LANES, _ROWS = 16, 8  # of one dpas
_STEP = BLOCK_WIDTH
_STEPS_AHEAD = 3
_SHORTEST_BAND = 5  # below that, most of a dpas's rows would be padding


@dataclass(frozen=True)
class _Operands:
    left: Matrix
    rights: tuple[Matrix | Operand, ...]  # compressed weights remain formulas
    are_rights_by_depth: bool  # whether a line of them is one depth, and not one column
    depth: Expr
    instruction: str

    @property
    def rows_at_once(self) -> int:
        """The height of the left operand's blocks. None may straddle two bands."""
        height = self.left.height
        if self.left.band is ZERO or height.factor % 32 == 0:
            return 32
        return next(n for n in (32, 16, 8) if n == 8 or round_up(height.constant or 1, _ROWS) % n == 0)


def _operands(b: KernelBuilder, kernel: Contraction) -> _Operands | None:
    dtype, instruction = kernel.operand_type, kernel.operand_type.value
    if dtype is DType.I8:
        (kernel, left_type), dtype = in_byte_pairs(b, kernel), DType.F16
        instruction = {"s8": "s8", "u8": "u8_s8"}[left_type]
    left, *rights = [
        Operand(kernel.left, kernel.row, kernel.depth),
        *(Operand(right, kernel.column, kernel.depth) for right in kernel.rights),
    ]
    if left.lies_along_outer or len({right.lies_along_outer for right in rights}) > 1:
        return None
    matrix, may_unpack = operand_matrix(b, left, dtype, in_bands=True), dtype is kernel.operand_type
    others = [x if may_unpack and _is_compressed(x) else operand_matrix(b, x, dtype) for x in rights]
    if not matrix or not all(others) or (matrix.band is not ZERO and matrix.height.bounds[1] < _SHORTEST_BAND):
        return None
    return _Operands(matrix, tuple(filter(None, others)), rights[0].lies_along_outer, kernel.depth.extent, instruction)


def _is_compressed(right: Operand) -> bool:
    """Whether each lane can unpack whole steps of its column from vectors of integers."""
    codes = [load for load in right.value.find("load") if not load.dtype.is_float and load.depends_on(right.depth)]
    is_plain = not (right.lies_along_outer or right.lookup or right.value.find("choose"))
    return bool(codes) and is_plain and right.depth.extent.factor % _STEP == 0


def can_build_gemm(b: KernelBuilder, kernel: Contraction, tiling: Tiling) -> bool:
    operands, columns = _operands(b, kernel), columns_of(kernel, tiling) // tiling.workers[1]
    if operands is None or any(isinstance(right, Operand) != tiling.unpacks for right in operands.rights):
        return False
    return columns > 0 and columns % (BLOCK_WIDTH if operands.are_rights_by_depth else _LANES) == 0


def build_gemm(b: KernelBuilder, kernel: Contraction, tiling: Tiling) -> None:
    whole, (down, across), columns = _operands(b, kernel), tiling.workers, columns_of(kernel, tiling)
    assert whole is not None
    height = min(whole.rows_at_once, tiling.rows // down)
    blocks = whole.left.band.extent * ceil_divide(whole.left.height, height)
    grid = [kernel.batch.extent, ceil_divide(blocks, tiling.rows // height), ceil_divide(kernel.column.extent, columns)]
    for group in b.work_groups(product(grid), _LANES * down * across):
        batch, row_tile, column_tile = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        own, worker = substituted(kernel, binding([kernel.batch], [batch])), b.sub_group()
        operands = _operands(b, own)
        assert operands is not None
        first_block = (row_tile * down + worker // across) * (tiling.rows // down // height)
        share = _Share(b, operands, tiling, height, first_block, column_tile * columns, columns // across)
        sums = share.multiply()
        for band, line, column, values in share.results(sums):
            _store(b, own, operands.left.height, (band, line, column), values)


class _Share:
    """One sub-group's part of a tile: a few blocks of rows, each `height` tall, by `columns`."""

    def __init__(
        self,
        b: KernelBuilder,
        operands: _Operands,
        tiling: Tiling,
        height: int,
        first_block: Expr,
        first_column: Expr,
        columns: int,
    ) -> None:
        self.b, self.operands, self.workers, self.height, self.columns = b, operands, tiling.workers, height, columns
        self.rows, worker = tiling.rows // tiling.workers[0], b.sub_group()
        self.first_block, self.place = first_block, (worker // self.workers[1], worker % self.workers[1])
        self.first_column = first_column + self.place[1] * columns
        self.is_integer = operands.instruction.endswith("s8")

    def _rows_from(self, row: Expr) -> tuple[Expr, Expr]:
        """The band and the line of this row of the share. Past the last band, the line is past its end."""
        b, left = self.b, self.operands.left
        block, within = self.first_block + row // self.height, row % self.height
        if left.band is ZERO:
            return ZERO, block * self.height + within
        in_a_band, bands = ceil_divide(left.height, self.height), left.band.extent
        band = b.pin(minimum(block // in_a_band, bands - 1), bands)
        return band, b.pin(block - band * in_a_band, in_a_band + 64) * self.height + within

    def multiply(self) -> Registers:
        b, operands, left = self.b, self.operands, self.operands.left
        shape = (len(operands.rights), self.rows // _ROWS, self.columns // _LANES)
        sums = b.registers(*shape, dtype=DType.I32 if self.is_integer else DType.F32, width=_ROWS).fill(0)
        taps, steps = left.panel.extent, ceil_divide(left.width, _STEP)
        for tap in b.loop(taps, unroll=1):
            for step in b.loop(steps, unroll=1):
                if left.panel is ZERO:
                    self._prefetch((step + _STEPS_AHEAD) * _STEP)
                else:
                    self._prefetch(b.pin(minimum(tap + 1, taps - 1), taps) * left.width + step * _STEP)
                self._step(sums, tap * left.width + step * _STEP)
        return sums

    def _prefetch(self, depth: Expr) -> None:
        """The sub-groups that will read the same blocks each prefetch a part."""
        b, operands, (down, across) = self.b, self.operands, self.workers
        for part in self._parts(self.rows // _ROWS, self.place[1], across):
            band, line = self._rows_from(part * _ROWS)
            b.primitive("prefetch_rows_8", operands.left.block_at(line, depth, band))
        for right in (right for right in operands.rights if isinstance(right, Matrix)):
            for part in self._parts(self.columns // _ROWS, self.place[0], down):
                if operands.are_rights_by_depth:
                    corner = depth + part % 4 * _ROWS, self.first_column + part // 4 * BLOCK_WIDTH
                else:
                    corner = self.first_column + part * _ROWS, depth
                if right.panel is ZERO:
                    b.primitive("prefetch_rows_8", right.block_at(*corner))

    def _parts(self, count: int, sharer: Expr, sharers: int) -> list[Expr]:
        return [(sharer + n * sharers) % count for n in range(tiles_over(count, sharers))]

    def _step(self, sums: Registers, depth: Expr) -> None:
        b, rights, blocks = self.b, self.operands.rights, self.rows // self.height
        lefts = b.registers(self.rows // _ROWS, 2, dtype=DType.I16, width=8)
        formulas = [(which, right) for which, right in enumerate(rights) if isinstance(right, Operand)]
        unpacked = [(which, *block) for which, right in formulas for block in self._unpacked(right, depth)]
        for n in range(blocks):  # with so many rows, registers hold only one block of them at a time
            rows = self._read_rows(lefts, n, depth)
            for which, column, k, words in unpacked:
                self._add_products(sums, which, column, [(r, lefts[r, k]) for r in rows], words)
        for which, right in enumerate(rights):
            for column, k, words in self._right_blocks(right, depth) if isinstance(right, Matrix) else ():
                self._add_products(sums, which, column, [(r, lefts[r, k]) for r in range(self.rows // _ROWS)], words)

    def _read_rows(self, lefts: Registers, number: int, depth: Expr) -> range:
        """Reads one block of the left operand, and gives its places in `lefts`."""
        b, each, (band, line) = self.b, self.height // _ROWS, self._rows_from(expr(number * self.height))
        block = b.registers(2, each, dtype=DType.I16, width=8)
        b.primitive(f"read_rows_{self.height}", [*self.operands.left.block_at(line, depth, band), block])
        for part in range(2 * each):
            lefts[number * each + part % each, part // each] = block.flat[part]
        return range(number * each, (number + 1) * each)

    def _add_products(
        self, sums: Registers, which: int, column: Expr, lefts: list[tuple[int, Val]], words: Val
    ) -> None:
        for r, left in lefts:
            arguments = [left, words, sums[which, r, column]]
            sums[which, r, column] = self.b.primitive(
                f"mma_{self.operands.instruction}", arguments, sums.memory.dtype, 8
            )

    def _right_blocks(self, right: Matrix, depth: Expr) -> Iterator[tuple[Expr, Expr, Val]]:
        """Each 16 columns by 16 depths of this step, with their numbers."""
        b = self.b
        if self.operands.are_rights_by_depth:
            for pair in b.unrolled(self.columns // BLOCK_WIDTH):
                packed = b.registers(2, 2, dtype=DType.I32, width=8)
                b.primitive("read_packed", [*right.block_at(depth, self.first_column + pair * BLOCK_WIDTH), packed])
                yield from ((2 * pair + n, k, packed[n, k]) for k in b.unrolled(2) for n in b.unrolled(2))
            return
        for k in b.unrolled(2):
            for n in b.unrolled(self.columns // _LANES):
                words = b.registers(1, dtype=DType.I32, width=8)
                b.primitive(
                    "read_transposed", [*right.block_at(self.first_column, depth + 16 * k, down=n * _LANES), words]
                )
                yield n, k, words[0]

    def _unpacked(self, right: Operand, depth: Expr) -> Iterator[tuple[Expr, Expr, Val]]:
        """As `_right_blocks`. A lane holds one column, so it reads that column's codes and dequantises them."""
        b, columns, steps = self.b, right.outer.extent, right.depth.extent // _STEP
        first = b.pin(depth // _STEP, steps) * _STEP
        for n in map(expr, range(self.columns // _LANES)):
            column = b.pin(minimum(self.first_column + n * _LANES + b.thread % _LANES, columns - 1), columns)
            for k in (ZERO, ONE):
                run = b.evaluate(
                    at(right.value, [right.outer, right.depth], [column, first + 16 * k + lane_of(16)]), 16
                )
                b.watch_operand(right.value, right.value, run)
                yield n, k, b.in_words(b.convert_float(run, DType(self.operands.instruction)))

    def results(self, sums: Registers) -> Iterator[tuple[Expr, Expr, Expr, list[Val]]]:
        """Each block of 8 by 16 sums of every right operand, with its band, its first line and its first column."""
        b, (count, down, across) = self.b, sums.shape
        for r in b.unrolled(down):
            band, line = self._rows_from(r * _ROWS)
            for c in b.unrolled(across):
                blocks = [sums[n, r, c] for n in range(count)]
                floats = [b.arithmetic("arith.sitofp", x, dtype=DType.F32) if self.is_integer else x for x in blocks]
                yield band, line, self.first_column + c * _LANES, floats


def _store(b: KernelBuilder, kernel: Contraction, height: Expr, corner: tuple[Expr, ...], sums: Sequence[Val]) -> None:
    (band, line, column), lane = corner, b.thread % _LANES
    for part in kernel.ranges:
        first, extent = column - part.first, part.column.extent
        for _ in b.when(less(-_LANES, first) * less(first, extent) * less(line, height)):
            matrices = [_target(b, kernel, part, store, height) for store in part.stores]
            if not all(matrices):
                _store_singly(b, replace(kernel, ranges=(part,)), height, corner, sums)
                continue
            # Elements past an edge are computed like the last one, and the store drops them.
            own = b.pin(minimum(first + lane, extent - 1), extent)
            rows = [band * height + b.pin(minimum(line + n, height - 1), height) for n in range(_ROWS)]
            for store, matrix in zip(part.stores, filter(None, matrices), strict=True):
                with relaxed(b, kernel):
                    values = [
                        b.stored_value(store_at(store, [kernel.row, part.column], [row, own], [x[n] for x in sums]), 1)
                        for n, row in enumerate(rows)
                    ]
                place = matrix.block_at(line, b.pin(first // _LANES, ceil_divide(extent, _LANES)) * _LANES, band)
                bits = b.op("vector.bitcast", [b.vector(values)], DType(f"i{b.output.dtype.bits}"), _ROWS)
                b.primitive(f"write_block_{b.output.dtype.value}", [*place, bits])


def _store_singly(
    b: KernelBuilder, kernel: Contraction, height: Expr, corner: tuple[Expr, ...], sums: Sequence[Val]
) -> None:
    """A loop over the rows, since spelling out each one's epilogue takes the driver seconds to build."""
    (band, line, column), rest = corner, b.registers(len(sums), width=_ROWS)
    for which, block in enumerate(sums):
        rest[which] = block
    for n in b.loop(minimum(height - line, _ROWS), unroll=1):
        products = [rest[which][0] for which in range(len(sums))]
        store_epilogue(b, kernel, kernel.batch, band * height + line + n, column + b.thread % _LANES, products)
        for which in range(len(sums)):
            first, *others = rest[which].split(1)
            rest[which] = b.vector([*others, first])


def _target(b: KernelBuilder, kernel: Contraction, part: ColumnRange, store: Store, height: Expr) -> Matrix | None:
    is_aligned = part.first % _LANES == 0 and len(b.outputs) == 1 and store.value.op != "placed"
    return matrix_at(b.output, store.offset, kernel.row, part.column, height) if is_aligned else None
