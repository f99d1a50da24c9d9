"""The cost model, and the estimates by which schedules choose their tiles."""

from __future__ import annotations

from collections.abc import Iterable

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.symbolic import Expr, ceil_divide, maximum

_TYPICAL_DYNAMIC_SIZE = 1024
_BYTES_AN_ACCESS = 16


def typical(extent: Expr, dynamic: int = _TYPICAL_DYNAMIC_SIZE) -> int:
    """The extent, or a guess at one that is known only at run time."""
    return extent.constant if extent.constant is not None else int(min(extent.bounds[1], extent.factor * dynamic))


def tiles_over(extent: int, tile: int) -> int:
    return -(-extent // tile)


def round_up(extent: int, multiple: int) -> int:
    return tiles_over(extent, multiple) * multiple


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def group_size_up_to(b: Builder, wanted: int) -> int:
    return min(wanted, 1 << b.target.max_group_size.bit_length() - 1)


def group_size_for(b: Builder, wanted: int) -> int:
    """The size of a schedule's work-groups. A chain, or an earlier part of the same kernel, may have chosen it."""
    return b.group_size or group_size_up_to(b, wanted)


def resident_tasks(b: Builder) -> int:
    """How many tasks of a chain run at once. Any more start late, with their ticket and with cold loads."""
    assert b.target.chaining is not None
    return b.target.chaining.occupancy * b.target.compute_units


def widest_run(b: Builder, value: Scalar) -> int:
    """The vector width that makes a 16-byte access to the widest type among the kernel's large tensors."""
    if b.target.is_serial:
        return b.target.vector_width
    loads = value.find("load")
    most = max((len(load.symbols) for load in loads), default=0)
    widths = [load.dtype.bits for load in loads if len(load.symbols) == most]
    return min(8, _BYTES_AN_ACCESS * 8 // max(b.output.dtype.bits, *widths, 8))


def time_of(b: Builder, tiling: Tiling, groups: int, area: int) -> float:
    """The work on the busiest compute unit over the tiling's speed. It only serves to rank tilings."""
    return max(tiles_over(groups, b.target.compute_units) / tiling.speed, _time_alone(tiling)) * area


def time_at_run_time(b: Builder, tiling: Tiling, groups: Expr, area: int) -> Expr:
    """The cost of `time_of` as an expression of the run-time sizes, for the launcher to compute."""
    busy = ceil_divide(groups, b.target.compute_units) * round(area / tiling.speed)
    return maximum(busy, round(area * _time_alone(tiling))) if tiling.speed_alone else busy


def _time_alone(tiling: Tiling) -> float:
    return 1 / tiling.speed_alone if tiling.speed_alone else 0


def fitting(b: Builder, candidates: Iterable[Tiling]) -> list[Tiling]:
    """The candidates as a list. Raises if there are none."""
    if found := list(candidates):
        return found
    limits = f"{b.target.local_memory} bytes of local memory and work-groups of {b.target.max_group_size}"
    raise CompileError(f"no {b.kind} kernel fits a device with {limits}")


def columns_of(kernel: Contraction, tiling: Tiling) -> int:
    """How many columns of each right operand a tile holds. Two right operands get half each."""
    return tiling.columns // len(kernel.rights)
