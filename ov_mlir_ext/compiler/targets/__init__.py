"""The targets, and which one a device gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.compiler.targets import generic, hopper, intel, nvidia
from ov_mlir_ext.compiler.targets.description import Target, Tiling
from ov_mlir_ext.program.program import DeviceInfo

__all__ = ["TARGETS", "Target", "Tiling", "choose_target", "offline_target"]


@dataclass(frozen=True)
class _Family:
    """A kind of device, with its target. `reference` is a typical device, for compiling without one."""

    describe: Callable[[DeviceInfo], Target]
    suits: Callable[[DeviceInfo], bool]
    reference: DeviceInfo


_H100 = DeviceInfo(48 * 1024, 1024, 132, nvidia_capability=(9, 0), exact_division=True)
# A device gets the first that suits it.
TARGETS = {
    "cpu": _Family(
        generic.cpu,
        lambda device: device.is_cpu,
        DeviceInfo(compute_units=8, is_cpu=True, vector_width=8, exact_division=True),
    ),
    "hopper": _Family(hopper.hopper, hopper.is_hopper, _H100),
    "nvidia": _Family(nvidia.nvidia, nvidia.has_tensor_cores, _H100),
    "xe2": _Family(intel.xe2, partial(intel.has_matrix_unit, sub_group=16), intel.reference_device(16, True)),
    "xe-hpg": _Family(intel.xe_hpg, partial(intel.has_matrix_unit, sub_group=8), intel.reference_device(8, True)),
    "xe-lp": _Family(intel.xe_lp, intel.has_sub_groups, intel.reference_device(8, False)),
    "portable": _Family(generic.portable, lambda _: True, DeviceInfo()),
}


def _family(name: str) -> _Family:
    if name.lower() not in TARGETS:
        raise ConfigError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


def choose_target(device: DeviceInfo, name: str | None = None) -> Target:
    """The named target, or the first that suits the device.

    A target that is asked for on other hardware runs on the twins of its primitives.
    """
    return (_family(name) if name else next(f for f in TARGETS.values() if f.suits(device))).describe(device)


def offline_target(name: str) -> Target:
    return choose_target(_family(name).reference, name)
