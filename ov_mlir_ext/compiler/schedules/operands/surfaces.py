"""Describes matrices in global memory as Intel's 2D block loads and stores take them.

Such an instruction moves a block between registers and a surface: lines of equal width, a constant pitch apart. Past
the surface's edges it reads zeros and writes nothing. It gives wrong data, silently, for a surface that breaks the
rules in targets/primitives/intel_2d_twin.cl, so a matrix qualifies only if its formula proves that they hold.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.views import guarded_load
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.ops import Memory
from ov_mlir_ext.compiler.schedules.operands.tiles import Operand
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import (
    ONE,
    ZERO,
    Call,
    Expr,
    ceil_divide,
    from_atom,
    less,
    maximum,
    minimum,
    select,
    variable,
)

BLOCK_WIDTH = 32  # halves in a cache line, which is as wide as a block gets
_CACHE_LINE, _PITCH_UNIT, _WORD = 64, 16, 4  # bytes
_LARGEST = 2**24  # a surface's width and pitch in bytes, and its height


@dataclass(frozen=True)
class Matrix:
    """A grid of surfaces: its lines fall into bands of `height`, and each line into panels of `width`.

    Most matrices are one surface. In a convolution's input, a band is a line of the image, and a panel is one tap of
    the filter. `start` and the lines that aren't padding, from `first` up to `end`, depend on `band` and `panel`.
    """

    memory: Memory
    band: Expr
    panel: Expr
    height: Expr
    width: Expr
    start: Expr
    pitch: Expr
    first: Expr
    end: Expr

    @property
    def _common_run(self) -> int:
        return math.gcd(self.pitch.factor, _elements(self.memory.dtype, _CACHE_LINE))

    @property
    def starts_lines_earlier(self) -> bool:
        """Whether a surface begins at the last of the buffer's lines that begins a cache line.

        That is for lines with no gap between them, as in a batch of heads of 80. No block lies above an unpadded one.
        """
        is_aligned = self.start.factor % _elements(self.memory.dtype, _CACHE_LINE) == 0
        return not is_aligned and self.pitch is self.width and self.first is ZERO and self.start % self.pitch is ZERO

    def block_at(self, line: Expr, position: Expr, band: Expr = ZERO, down: Expr | int = 0) -> list[Memory | Expr]:
        """The arguments of a 2D primitive, for the block that lies `down` from `line`. That is a multiple of 8, and
        counts from the top of its band.

        If the band may be taller than any surface, the surface begins at `line`. That costs instructions in a loop.
        """
        panel = ZERO
        if self.panel is not ZERO:  # a block past the last panel lies beside it, and so is zeros
            panel = minimum(position // self.width, self.panel.extent - 1)
        values = binding([self.band, self.panel], [band, panel])
        start, first, end = (x.substitute(values) for x in (self.start, self.first, self.end))
        top = first if self.height.bounds[1] <= _LARGEST else maximum(first, line)
        count, start = end - top, start + top * self.pitch
        if self.starts_lines_earlier:
            back = start // self.pitch % (_elements(self.memory.dtype, _CACHE_LINE) // self._common_run)
            start, count, top = start - back * self.pitch, count + back * less(0, count), top - back
        shift = ZERO if self.starts_lines_earlier else start % _elements(self.memory.dtype, _CACHE_LINE)
        # A surface can't be empty, so a block of padding alone is read from below a surface of one line.
        height, y = maximum(minimum(count, _LARGEST), 1), select(less(0, count), line - top, 1)
        x = shift + position - panel * self.width
        return [self.memory, start - shift, shift + self.width, height, self.pitch, x, y + down]


def _elements(dtype: DType, count: int) -> int:
    return count * 8 // dtype.bits


def operand_matrix(b: KernelBuilder, operand: Operand, dtype: DType, in_bands: bool = False) -> Matrix | None:
    """The operand as a matrix for 2D block loads, if it qualifies.

    Its lines run as in memory: along the depth, unless the operand `lies_along_outer`.
    """
    found = guarded_load(operand.value)
    if found is None or found[1].dtype is not dtype or operand.lookup:
        return None
    guard, load = found
    line, position = (operand.depth, operand.outer) if operand.lies_along_outer else (operand.outer, operand.depth)
    heights = list(_periods(load.indices[0] + guard, line)) if in_bands else [line.extent]
    matrices = (matrix_at(b.inputs[load.detail.position], load.indices[0], line, position, h, guard) for h in heights)
    return next(filter(None, matrices), None)


def matrix_at(
    memory: Memory, offset: Expr, line: Expr, position: Expr, height: Expr, guard: Expr = ONE
) -> Matrix | None:
    """The matrix whose element (`line`, `position`) lies at `offset` where `guard` holds, in bands of `height`."""
    if line is ZERO or position is ZERO or height is ONE or not _divides(height, line):
        return None
    for width in (period for period in _periods(offset + guard, position) if _divides(period, position)):
        band, panel = variable("band", _count(line, height)), variable("panel", _count(position, width))
        y, x = variable("y", height), variable("x", width)
        split = binding([line, position], [band * height + y, panel * width + x])
        address, limits = offset.substitute(split) - x, _limits(guard.substitute(split), y, x)
        start, pitch = _linear(address, y)
        if limits and not (address + pitch).depends_on(x) and not pitch.depends_on(y + band + panel):
            matrix = Matrix(memory, band, panel, height, width, start, pitch, *limits)
            if _keeps_the_rules(matrix):
                return matrix
    return None


def _divides(period: Expr, index: Expr) -> bool:
    """Whether the period divides the index's extent. Otherwise the last surface would reach past the matrix."""
    return _count(index, period) * period is index.extent


def _count(index: Expr, period: Expr) -> Expr:
    return ONE if period is index.extent else index.extent // period


def _periods(value: Expr, index: Expr) -> Iterator[Expr]:
    """The index's extent, and then whatever the value divides the index by."""
    yield index.extent
    calls = [atom for atoms, _ in value.terms for atom in atoms if isinstance(atom, Call)]
    for call in dict.fromkeys(calls):
        if call.function == "floordiv" and call.arguments[0] is index:
            yield call.arguments[1]
        else:
            yield from (x for argument in call.arguments for x in _periods(argument, index) if x is not index.extent)


def _linear(value: Expr, index: Expr) -> tuple[Expr, Expr]:
    """The value at 0 and its slope, which depends on the index unless the value is linear in it."""
    start = value.substitute(binding([index], [ZERO]))
    slope = value.substitute(binding([index], [ONE])) - start
    return start, slope if start + slope * index is value else index


def _limits(guard: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr] | None:
    """The range of lines where the guard holds, if it is one."""
    first, end = ZERO, y.extent
    if guard.depends_on(x) or len(guard.terms) != 1:
        return None
    for atom in guard.terms[0][0]:
        if y.symbols.isdisjoint(atom.symbols):
            end = end * from_atom(atom)
            continue
        if not isinstance(atom, Call) or atom.function != "nonnegative":
            return None
        start, slope = _linear(atom.arguments[0], y)
        if slope.constant is None:
            return None
        if slope.constant > 0:
            first = maximum(first, ceil_divide(-start, slope))
        else:
            end = minimum(end, start // -slope + 1)
    return first, end


def _keeps_the_rules(matrix: Matrix) -> bool:
    dtype, width, pitch = matrix.memory.dtype, matrix.width, matrix.pitch
    line, unit, word = (_elements(dtype, count) for count in (_CACHE_LINE, _PITCH_UNIT, _WORD))
    if width.constant is None or pitch.constant is None or dtype.bits not in (16, 32):
        return False
    # A start within a cache line moves back to its beginning, and the surface grows by as much.
    start = matrix.start + matrix.first * pitch
    widest = width.constant + (0 if start.factor % line == 0 or matrix.starts_lines_earlier else line - word)
    is_aligned = pitch.constant % unit == 0 and start.factor % word == 0 and width.constant % word == 0
    is_whole = matrix.panel is ZERO or width.constant % BLOCK_WIDTH == 0
    fits = line <= width.constant and widest <= pitch.constant <= _elements(dtype, _LARGEST)
    return is_aligned and is_whole and fits
