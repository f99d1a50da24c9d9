"""The targets, and which one a device gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._errors import ConfigError
from ov_mlir_ext._program import DeviceInfo
from ov_mlir_ext.compiler.targets.description import Target, Tiling, Tilings

__all__ = ["TARGETS", "Target", "Tiling", "choose_target"]

_SCALAR_TILINGS = Tilings(
    attention=(
        Tiling(64, 32, (16, 8), stages=1, largest_head=128),
        Tiling(32, 32, (16, 8), stages=1, speed=0.7),
        Tiling(32, 16, (16, 4), stages=1, speed=0.5, largest_head=128),
        Tiling(16, 16, (8, 8), stages=1, speed=0.4),
        Tiling(8, 8, (8, 8), stages=1, speed=0.1),
    ),
    contraction=(
        Tiling(128, 128, (16, 16), step=8),
        Tiling(64, 64, (16, 16), step=16, speed=0.6),
        Tiling(32, 32, (8, 8), step=16, speed=0.4),
    ),
)

_NVIDIA_TILINGS = Tilings(
    attention=(
        Tiling(128, 64, (4, 1), largest_head=64, holds_query=True),
        Tiling(128, 64, (4, 1), largest_head=128, speed=0.98),
        Tiling(64, 64, (4, 1), largest_head=128, holds_query=True, speed=0.87),
        Tiling(64, 64, (4, 1), speed=0.7),
        Tiling(64, 32, (4, 1), speed=0.6),
    ),
    contraction=(
        Tiling(128, 128, (2, 2), step=64, stages=3),
        Tiling(256, 128, (4, 2), step=64, stages=3, speed=1.05),
        Tiling(128, 96, (2, 2), step=64, stages=3, speed=0.9),
        Tiling(128, 64, (2, 2), step=64, stages=3, speed=0.82),
        Tiling(64, 64, (2, 2), step=64, stages=3, speed=0.7),
        Tiling(16, 64, (1, 4), step=64, stages=4, speed=0.25),
    ),
)
_CPU_TILINGS = Tilings(
    attention=(Tiling(96, 64, (1, 1), stages=1), Tiling(24, 64, (1, 1), stages=1, speed=0.6)),
    contraction=(
        Tiling(264, 128, (1, 1), step=128, stages=1),
        Tiling(120, 128, (1, 1), step=128, stages=1, speed=0.85),
        Tiling(48, 64, (1, 1), step=64, stages=1, speed=0.55),
    ),
)
# The driver reports 48 KB of local memory, but grants what the hardware has.
_NVIDIA_LOCAL_MEMORY = {(9, 0): 227 * 1024}
_LEAST_NVIDIA_LOCAL_MEMORY = 96 * 1024


def _portable(device: DeviceInfo) -> Target:
    options = "-cl-std=CL1.2 -w" + (" -cl-fp32-correctly-rounded-divide-sqrt" if device.exact_division else "")
    local_memory = min(device.local_memory, 64 * 1024)
    return Target("portable", local_memory, device.max_group_size, device.compute_units, options, _SCALAR_TILINGS)


def _cpu(device: DeviceInfo) -> Target:
    width = device.vector_width if device.vector_width in (4, 8, 16) else 8
    stack = 512 * 1024
    return Target(
        "cpu", stack, 1, device.compute_units, _portable(device).build_options, _CPU_TILINGS, vector_width=width
    )


def _nvidia(device: DeviceInfo) -> Target:
    """On any other device, the same kernels run on the twins of their primitives."""
    is_real = _has_tensor_cores(device)
    return dataclasses.replace(
        _portable(device),
        name="nvidia",
        local_memory=_NVIDIA_LOCAL_MEMORY.get(device.nvidia_capability or (9, 0), _LEAST_NVIDIA_LOCAL_MEMORY),
        max_group_size=min(device.max_group_size, 1024),
        primitives="nvidia.cl" if is_real else "nvidia_twin.cl",
        exchange_width=32,
        matrix_types=(DType.F16, DType.BF16),
        matrix_tilings=_NVIDIA_TILINGS,
    )


def _has_tensor_cores(device: DeviceInfo) -> bool:
    return device.nvidia_capability is not None and device.nvidia_capability >= (8, 0)


TARGETS: dict[str, Callable[[DeviceInfo], Target]] = {"portable": _portable, "cpu": _cpu, "nvidia": _nvidia}


def choose_target(device: DeviceInfo, name: str | None = None) -> Target:
    name = name or ("nvidia" if _has_tensor_cores(device) else "cpu" if device.is_cpu else "portable")
    if name not in TARGETS:
        raise ConfigError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name](device)
