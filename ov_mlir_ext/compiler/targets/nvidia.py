"""NVIDIA cards of compute capability 8.0 and up. The speeds were measured on an H200."""

from __future__ import annotations

import dataclasses
import math

from ov_mlir_ext.compiler.targets.description import Chaining, Target, Tiling, Tilings
from ov_mlir_ext.compiler.targets.generic import most_polls, portable
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import DeviceInfo

_NVIDIA_TILINGS = Tilings(
    attention=(
        Tiling(128, 64, (4, 1), largest_head=64, holds_query=True, is_heavy=True),
        Tiling(128, 64, (4, 1), largest_head=128, is_heavy=True, speed=0.98),
        Tiling(128, 32, (4, 1), largest_head=128, is_heavy=True, speed=0.92),
        Tiling(64, 64, (4, 1), largest_head=128, holds_query=True, speed=0.87),
        Tiling(64, 64, (4, 1), speed=0.85),
        Tiling(64, 32, (4, 1), speed=0.72),
        Tiling(32, 64, (2, 1), largest_head=128, holds_query=True, speed=0.65),
        Tiling(32, 16, (2, 1), speed=0.3),
        Tiling(16, 16, (1, 1), stages=1, speed=0.1),  # a head of 512 in 48 KB
    ),
    contraction=(
        Tiling(128, 128, (2, 2), step=64, stages=3),
        Tiling(256, 128, (4, 2), step=64, stages=4, speed=1.05),
        Tiling(192, 192, (2, 4), step=64, stages=4, speed=1.02),
        Tiling(128, 192, (2, 4), step=64, stages=4, speed=0.93),
        Tiling(128, 96, (2, 2), step=64, stages=3, speed=0.9),
        Tiling(128, 64, (2, 2), step=64, stages=3, speed=0.84),
        # These two fit in 48 KB. Their speeds are estimates.
        Tiling(128, 128, (2, 2), step=32, stages=3, is_heavy=True, speed=0.85),
        Tiling(128, 64, (2, 2), step=32, stages=4, is_heavy=True, speed=0.76),
        Tiling(64, 64, (2, 2), step=64, stages=3, speed=0.72),
        Tiling(32, 64, (1, 2), step=128, stages=4, slices=2, speed=0.47),
        Tiling(48, 32, (1, 1), step=256, stages=4, slices=8, speed=0.47),
        Tiling(32, 32, (1, 1), step=128, stages=4, slices=4, speed=0.37),
        Tiling(16, 64, (1, 4), step=64, stages=4, speed=0.25),
        Tiling(16, 32, (1, 1), step=256, stages=4, slices=4, speed=0.25),
        Tiling(16, 16, (1, 1), step=256, stages=4, slices=4, speed=0.18),
        Tiling(128, 32, (4, 1), step=64, stages=3, for_narrow=True, speed=0.9),
        Tiling(128, 16, (4, 1), step=64, stages=3, for_narrow=True, speed=0.5),
    ),
    decoding=(
        Tiling(16, 32, (1, 1), stages=3, largest_head=128, holds_query=True),
        Tiling(16, 16, (1, 1), stages=3),
        # For the work-groups of a chain
        Tiling(64, 32, (4, 1), stages=3, largest_head=128),
        Tiling(64, 16, (4, 1)),
    ),
)
# The driver reports 48 KB of local memory. An H100 grants what its hardware has, and the self-check tries others.
_NVIDIA_LOCAL_MEMORY = {(9, 0): 227 * 1024}
_LEAST_NVIDIA_LOCAL_MEMORY = 96 * 1024


def nvidia(device: DeviceInfo) -> Target:
    """The target with mma.sync.

    On any other device, the same kernels run on twins: emulations of the primitives in plain OpenCL.
    """
    is_real = has_tensor_cores(device)
    chaining = Chaining(128, 72 * 1024, most_polls(device), occupancy=3, least_work_alone=2**21)
    return dataclasses.replace(
        portable(device),
        name="nvidia",
        local_memory=_NVIDIA_LOCAL_MEMORY.get(device.nvidia_capability or (9, 0), _LEAST_NVIDIA_LOCAL_MEMORY),
        promised_local_memory=device.local_memory if is_real else math.inf,
        max_group_size=min(device.max_group_size, 1024),
        primitives=("nvidia.cl" if is_real else "nvidia_twin.cl",),
        chaining=dataclasses.replace(chaining, counters="nvidia_counters.cl", language="CL1.2")
        if is_real
        else chaining,
        matrix_unit="mma.sync",
        closes_branches_with_barriers=not is_real,
        has_matrix_gemv=True,
        has_half_pairs=True,
        has_async_copy=True,
        has_prefetch=True,
        has_int8_products=True,
        has_fp8_products=not is_real or (device.nvidia_capability or ()) >= (8, 9),
        widest_short_head=256,
        holds_dynamic_rows=True,
        splits_depth=True,
        most_rows_to_dequantise=512,
        has_three_way_logic=True,
        has_nan_extremes=True,
        fallback="portable",
        exchange_width=32,
        matrix_types=(DType.F16, DType.BF16),
        matrix_tilings=_NVIDIA_TILINGS,
    )


def has_tensor_cores(device: DeviceInfo) -> bool:
    return device.nvidia_capability is not None and device.nvidia_capability >= (8, 0)
