"""Plain OpenCL C 1.2: `portable` for GPUs that we know nothing about, and `cpu`."""

from __future__ import annotations

from ov_mlir_ext.compiler.targets.description import Chaining, Target, Tiling, Tilings
from ov_mlir_ext.program.program import DeviceInfo

EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
_CHAIN_GROUP_SIZE = 128
_SCALAR_TILINGS = Tilings(
    attention=(
        Tiling(64, 32, (16, 8), stages=1, largest_head=128),
        Tiling(32, 32, (16, 8), stages=1, speed=0.7),
        Tiling(32, 16, (16, 4), stages=1, speed=0.5, largest_head=128),
        Tiling(16, 16, (8, 8), stages=1, speed=0.4),
        Tiling(8, 8, (8, 8), stages=1, speed=0.1),
        Tiling(4, 4, (4, 4), stages=1, speed=0.02),
    ),
    contraction=(
        Tiling(128, 128, (16, 16), step=8),
        Tiling(64, 64, (16, 16), step=16, speed=0.6),
        Tiling(32, 32, (8, 8), step=16, speed=0.4),
    ),
    decoding=(Tiling(8, 32, (8, 16), stages=1),),
)

_CPU_TILINGS = Tilings(
    attention=(Tiling(96, 64, (1, 1), stages=1), Tiling(24, 64, (1, 1), stages=1, speed=0.6)),
    contraction=(
        Tiling(264, 128, (1, 1), step=128, stages=1),
        Tiling(120, 128, (1, 1), step=128, stages=1, speed=0.85),
        Tiling(48, 64, (1, 1), step=64, stages=1, speed=0.55),
    ),
)


def portable(device: DeviceInfo) -> Target:
    options = "-cl-std=CL1.2 -w" + f" {EXACT_DIVISION}" * device.exact_division
    local_memory = min(device.local_memory, 64 * 1024)
    limits = local_memory, device.max_group_size, device.compute_units
    size = min(_CHAIN_GROUP_SIZE, 1 << device.max_group_size.bit_length() - 1)
    chaining = Chaining(size, local_memory * 3 // 4, most_polls(device))
    return Target(
        "portable",
        *limits,
        options,
        _SCALAR_TILINGS,
        chaining=chaining,
        has_exact_division=device.exact_division,
        closes_branches_with_barriers=True,
    )


def most_polls(device: DeviceInfo) -> int:
    """A CPU polls its own cache, and a GPU the shared one."""
    return 2**32 - 1 if device.is_cpu else 2**23


def cpu(device: DeviceInfo) -> Target:
    width = device.vector_width if device.vector_width in (4, 8, 16) else 8
    stack = 512 * 1024
    return Target(
        "cpu",
        stack,
        1,
        device.compute_units,
        portable(device).build_options,
        _CPU_TILINGS,
        vector_width=width,
        has_exact_division=device.exact_division,
        chaining=Chaining(1, stack // 2, most_polls(device)),
        weight_panels=("outer", 64),
    )
