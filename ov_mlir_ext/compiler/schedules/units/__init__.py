"""A unit is a way to multiply tiles: tensor cores, Intel's XMX, CPU vectors or plain FMAs.

The GEMM and attention schedules are each written once, against the interface in `base.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.units.base import Accumulator, Unit
from ov_mlir_ext.compiler.schedules.units.scalar import ScalarUnit
from ov_mlir_ext.compiler.schedules.units.tensor_cores import TensorCores
from ov_mlir_ext.compiler.schedules.units.vectors import VectorUnit
from ov_mlir_ext.compiler.schedules.units.warp_groups import WarpGroups
from ov_mlir_ext.compiler.schedules.units.xmx import Xmx
from ov_mlir_ext.compiler.schedules.units.xmx_blocks import XmxOnBlocks
from ov_mlir_ext.compiler.targets.description import Target, Tiling, Tilings
from ov_mlir_ext.program.dtypes import DType

__all__ = ["Accumulator", "Unit", "make_unit", "tilings_for"]

MATRIX_UNITS: dict[str | None, Callable[[KernelBuilder, DType, Tiling], Unit]] = {
    "mma.sync": TensorCores,
    "wgmma": WarpGroups,
    "xmx": Xmx,
    "2D blocks": XmxOnBlocks,
}


def tilings_for(target: Target, dtype: DType) -> Tilings:
    return target.scalar_tilings if dtype is DType.F32 else target.matrix_tilings


def make_unit(b: KernelBuilder, dtype: DType, tiling: Tiling) -> Unit:
    if dtype is not DType.F32:
        return MATRIX_UNITS[tiling.unit or b.target.matrix_unit](b, dtype, tiling)
    return VectorUnit(b, dtype, tiling) if b.target.is_serial else ScalarUnit(b, dtype, tiling)
