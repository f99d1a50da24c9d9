"""Chooses how a GEMV on tensor cores divides its work. The rules were fitted to measurements on an H100."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.kernels import MOST_STAGED, Contraction, HorizontalFusion, products_in
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.sizing import power_of_two_above, resident_tasks, tiles_over, typical
from ov_mlir_ext.compiler.schedules.operands.packed_weights import PackedWeights, as_packed
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO

COLUMNS, ROWS, QUARTERS = 16, 8, 4  # of a block, and the lanes that share a column
ROW_PADDING = 4  # words, so that staged rows lie in different banks
_MOST_ROWS_FOR_FMAS = 4  # with f16 weights
_WARPS_A_UNIT = 16  # as many as fit with 128 registers, which hold the loads in flight
_LIGHT_WARPS_A_UNIT = 24  # with no more than two steps of a block in flight
_MOST_AHEAD = 4
_IN_A_PHASE = 8  # steps of a block that are loaded before the wait
_MOST_FACTORS = 4096  # in a work-group's tables


@dataclass(frozen=True)
class MmaGemvShape:
    """How a GEMV on tensor cores divides its work.

    A work-group takes `blocks` of 16 columns from each right operand. A warp loads `ahead` steps early.
    """

    blocks: int
    warps: int
    ahead: int
    has_tables: bool

    def __str__(self) -> str:
        tables = ", scales in shared memory" * self.has_tables
        return f"tensor cores: {COLUMNS * self.blocks} columns, {self.warps} warps, {self.ahead} steps ahead{tables}"

    def occupancy(self, rights: int) -> int:
        is_light = self.blocks * self.ahead * rights <= 2
        return max((_LIGHT_WARPS_A_UNIT if is_light else _WARPS_A_UNIT) // self.warps, 1)


def is_staged(kernel: Contraction) -> bool:
    """Whether the left operand goes through shared memory.

    A single row would otherwise be computed 8 times, and a prologue needs whole rows.
    """
    is_wanted = kernel.row is ZERO or bool(kernel.left.find("reduce"))
    return is_wanted and staged_elements(kernel) <= MOST_STAGED


def staged_elements(kernel: Contraction) -> int:
    return typical(kernel.row.extent) * typical(kernel.depth.extent)


def packed_rights(kernel: Contraction) -> list[PackedWeights]:
    """The right operands as packed weights. Empty unless they are all packed, and alike."""
    plain = (let.operands[1] if (let := kernel.lookup_in(right)) else right for right in kernel.rights)
    forms = [form for right in plain if (form := as_packed(right, kernel.depth, QUARTERS))]
    return forms if len(forms) == len(kernel.rights) and len({(x.bits, x.run) for x in forms}) == 1 else []


def choose_shape(b: KernelBuilder, kernel: Contraction) -> MmaGemvShape | None:
    """The shape for a GEMV on tensor cores, or None if plain FMAs are to do the work."""
    is_possible = b.target.has_matrix_gemv and kernel.operand_type is DType.F16 and b.group_size % 32 == 0
    if not (is_possible and kernel.depth.extent.constant) or (kernel.left.find("reduce") and not is_staged(kernel)):
        return None
    forms = packed_rights(kernel)
    if not forms or (forms[0].bits == 16 and _suits_fmas(b, kernel)):
        return None
    fitting = (x for x in _shapes(b, kernel, forms) if b.is_phase or _local_bytes(kernel, x) <= b.target.local_memory)
    return b.choose([*fitting, None], lambda shape: str(shape or "plain FMAs"))


def _local_bytes(kernel: Contraction, shape: MmaGemvShape) -> int:
    """For the staged rows with their padding, and for the warps' sums."""
    sums = shape.warps * shape.blocks * len(kernel.rights) * COLUMNS * ROWS
    return (2 * staged_elements(kernel) + 4 * ROWS * ROW_PADDING) * is_staged(kernel) + 4 * sums


def _suits_fmas(b: KernelBuilder, kernel: Contraction) -> bool:
    """Whether to multiply f16 weights without tensor cores. In a phase, these do better at sharing a norm's work."""
    has_norm = b.is_phase and bool(kernel.left.find("reduce"))
    return kernel.row.extent.bounds[1] <= _MOST_ROWS_FOR_FMAS and not has_norm


def _shapes(b: KernelBuilder, kernel: Contraction, forms: list[PackedWeights]) -> list[MmaGemvShape]:
    """The candidate shapes, the best guess first."""
    bits, steps, count, units = forms[0].bits, typical(forms[0].step.extent), len(forms), b.target.compute_units
    is_shared = isinstance(b.spec.computation, HorizontalFusion)
    parts = list(products_in(b.spec.computation)) if is_shared else [kernel]
    tiles = sum(typical(x.batch.extent, 4) * tiles_over(typical(x.column.extent), COLUMNS) for x in parts)
    blocks = 2 if count == 1 and bits < 16 and tiles >= 4 * units else 1
    if b.is_phase and (bits == 16 or count == 1):  # two compressed operands would spill
        blocks = min(power_of_two_above(tiles_over(tiles, resident_tasks(b))), 4 // count)
    sizes = [b.group_size // 32] if b.group_size else [n for n in (4, 8, 16) if n == 4 or 2 * n <= steps]
    in_one_wave = [n for n in sizes if tiles <= _WARPS_A_UNIT // n * units * blocks]
    warps = max(sizes[: 1 if bits == 4 and count == 1 else 2] + in_one_wave)
    in_flight = 4 if bits == 4 else 8  # unpacking 4 bits takes the registers of more loads
    if warps == 4 and 8 in sizes and tiles <= _LIGHT_WARPS_A_UNIT // 8 * units:
        warps, in_flight = 8, 2

    in_flight, most_ahead = (_IN_A_PHASE, _IN_A_PHASE) if b.is_phase else (in_flight, _MOST_AHEAD)

    def shape(blocks: int, warps: int, in_flight: int) -> MmaGemvShape:
        ahead = max(min(in_flight // (blocks * count), most_ahead, tiles_over(steps, warps)), 1)
        return MmaGemvShape(blocks, warps, ahead, _tables_pay(b, kernel, forms, blocks * count * COLUMNS, warps))

    best = shape(blocks, warps, in_flight)
    others = (shape(n, size, loads) for n in (1, 2) for size in sizes for loads in (2, 4, 8))
    return [best, replace(best, has_tables=False), *others]


def _tables_pay(b: KernelBuilder, kernel: Contraction, forms: list[PackedWeights], columns: int, warps: int) -> bool:
    """Whether to keep the factors in shared memory.

    That pays only where a staged row needs their barrier anyway, and they fit beside it and the warps' sums.
    """
    steps = typical(forms[0].step.extent)
    in_groups = all(any(load.depends_on(form.step) for load in form.other_loads) for form in forms)
    size = 2 * staged_elements(kernel) + 8 * columns * (steps + 1) + 4 * warps * (columns * ROWS + 64)
    fits = steps * columns <= _MOST_FACTORS and size <= b.target.local_memory
    return is_staged(kernel) and in_groups and steps > 2 * warps and fits
