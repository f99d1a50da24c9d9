"""Intel GPUs. No card was at hand, so the tilings were chosen by what Intel's offline compiler makes of them."""

from __future__ import annotations

import dataclasses
from functools import partial

from ov_mlir_ext.compiler.targets.description import Target, Tiling, Tilings
from ov_mlir_ext.compiler.targets.generic import EXACT_DIVISION, portable
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import DeviceInfo

_MATRIX = "cl_intel_subgroup_matrix_multiply_accumulate"
_2D_BLOCKS = "cl_intel_subgroup_2d_block_io"
_SUB_GROUPS = frozenset(f"cl_intel_subgroup{name}" for name in ("s", "s_short", "s_long", "_local_block_io"))
# OpenCL counts vector engines, and those of one core share a work-group. This is by the least sub-group.
_ENGINES_A_CORE = {8: 16, 16: 8}
_MOST_LOCAL_MEMORY = 128 * 1024

_XE2_TILINGS = Tilings(
    attention=(
        Tiling(128, 32, (8, 1), largest_head=64, holds_query=True),
        Tiling(128, 32, (8, 1), largest_head=80, speed=0.95),
        Tiling(128, 16, (8, 1), largest_head=128, speed=0.8),
        Tiling(32, 16, (2, 1), speed=0.4),
        Tiling(32, 16, (2, 1), stages=1, speed=0.2),
    ),
    contraction=(
        Tiling(256, 256, (8, 4), step=32),
        Tiling(128, 128, (4, 2), step=32, speed=0.9),
        Tiling(64, 64, (2, 2), step=32, speed=0.6),
        Tiling(16, 64, (1, 4), step=64, speed=0.2),
    ),
)
_on_blocks = partial(Tiling, unit="2D blocks", needs_aligned_buffers=True)
_BLOCK_TILINGS = Tilings(
    attention=(
        _on_blocks(128, 64, (8, 1), largest_head=64, holds_query=True, speed=1.5),
        _on_blocks(128, 32, (8, 1), largest_head=128, speed=1.4),
        _on_blocks(64, 32, (4, 1), speed=0.6),
    ),
    contraction=(
        _on_blocks(256, 256, (8, 4), step=32, speed=1.5),
        _on_blocks(128, 128, (4, 2), step=32, speed=1.3),
        _on_blocks(64, 64, (2, 2), step=32, speed=0.9),
        _on_blocks(16, 128, (1, 4), step=32, speed=0.4),
        _on_blocks(128, 128, (1, 8), step=32, unpacks=True, speed=1.2),
        _on_blocks(64, 256, (1, 8), step=32, unpacks=True, speed=1.01),
        _on_blocks(64, 128, (1, 8), step=32, unpacks=True, speed=0.8),
        _on_blocks(32, 128, (1, 8), step=32, unpacks=True, speed=0.5),
    ),
)
_XE_HPG_TILINGS = Tilings(
    attention=(
        Tiling(128, 64, (16, 1), largest_head=64, holds_query=True),
        Tiling(128, 32, (16, 1), largest_head=128, takes_masks=False, speed=0.9),
        Tiling(128, 16, (16, 1), largest_head=128, speed=0.7),
        Tiling(32, 16, (4, 1), largest_head=80, speed=0.4),
        Tiling(32, 16, (4, 1), stages=1, speed=0.2),
    ),
    contraction=(
        Tiling(256, 128, (8, 4), step=32),
        Tiling(128, 128, (4, 4), step=32, speed=0.9),
        Tiling(64, 64, (4, 2), step=32, speed=0.6),
        Tiling(16, 64, (2, 4), step=64, speed=0.2),
    ),
)
# A thread has 4 KB of registers, half of what it has beside a matrix unit.
_XE_LP_TILINGS = {
    8: Tilings(contraction=(Tiling(64, 64, (4, 4), step=16, stages=1), Tiling(16, 64, (2, 4), step=32, speed=0.5))),
    16: Tilings(
        contraction=(
            Tiling(64, 64, (4, 8), step=16),
            Tiling(16, 64, (1, 8), step=16, speed=0.5),
            Tiling(64, 64, (4, 4), step=16, speed=0.01),  # it spills, but only it has room for a gated pair
        )
    ),
}
_SCALAR_TILINGS = Tilings(
    attention=(
        Tiling(64, 32, (32, 8), stages=1, largest_head=128),
        Tiling(32, 32, (16, 8), stages=1, largest_head=128, speed=0.8),
        Tiling(16, 16, (16, 8), stages=1, speed=0.4),
        Tiling(8, 8, (8, 8), stages=1, speed=0.1),
    ),
    contraction=(Tiling(64, 64, (16, 16), step=16), Tiling(32, 32, (8, 8), step=16, speed=0.6)),
)


def has_sub_groups(device: DeviceInfo) -> bool:
    return not device.is_cpu and device.extensions >= _SUB_GROUPS and device.least_sub_group in (8, 16)


def has_matrix_unit(device: DeviceInfo, sub_group: int) -> bool:
    """Whether the device has dpas at this sub-group size. The instruction works only at the device's least one."""
    return has_sub_groups(device) and _MATRIX in device.extensions and device.least_sub_group == sub_group


def reference_device(sub_group: int, has_matrix: bool) -> DeviceInfo:
    """An Arc B580, an Arc A770 or a Meteor Lake."""
    extensions = (
        _SUB_GROUPS
        | {"cl_khr_fp16"}
        | ({_MATRIX} if has_matrix else set())
        | ({_2D_BLOCKS} if sub_group == 16 else set())
    )
    sizes = (128 * 1024, 1024, 160) if sub_group == 16 else (64 * 1024, 1024, 512 if has_matrix else 128)
    return DeviceInfo(*sizes, exact_division=True, extensions=extensions, least_sub_group=sub_group)


def xe_lp(device: DeviceInfo) -> Target:
    """The target for GPUs with no matrix unit.

    Their GEMM is its emulation in plain OpenCL, with block reads and shuffles.

    It is also the fallback of GPUs that have no sub-groups of 8.
    """
    base, lanes = portable(device), 16 if device.least_sub_group == 16 else 8
    options = "-cl-std=CL2.0 -cl-uniform-work-group-size -w"
    if has_sub_groups(device):  # older compilers declare an extension's functions only when asked
        options += " -Dcl_intel_subgroup_local_block_io -Dcl_intel_subgroups_long"
    return dataclasses.replace(
        base,
        name="xe-lp",
        compute_units=max(device.compute_units // _ENGINES_A_CORE[lanes], 1),
        local_memory=min(device.local_memory, _MOST_LOCAL_MEMORY),
        build_options=options,
        exact_division_option=EXACT_DIVISION * device.exact_division,  # it doubles a LayerNorm's instructions
        scalar_tilings=_SCALAR_TILINGS,
        primitives=(
            "intel.cl",
            "intel_blocks.cl" if has_sub_groups(device) else "intel_blocks_twin.cl",
            "intel_matrix_twin.cl",
        ),
        spells_out_loops=has_sub_groups(device),
        closes_branches_with_barriers=not has_sub_groups(device),
        exchange_width=lanes,
        sub_group_size=lanes,
        has_block_reads=True,
        copies_registers_at_branches=True,
        has_few_registers=True,
        takes_values_transposed=True,
        matrix_unit="xmx",
        matrix_types=(DType.F16, DType.BF16),
        matrix_tilings=_XE_LP_TILINGS[lanes],
        weight_panels=("depth", 16),
        fallback="portable",
    )


def _with_matrix_unit(device: DeviceInfo, name: str, sub_group: int, tilings: Tilings) -> Target:
    base, is_real = xe_lp(device), has_matrix_unit(device, sub_group)
    return dataclasses.replace(
        base,
        name=name,
        primitives=(*base.primitives[:2], "intel_matrix.cl") if is_real else base.primitives,
        matrix_options=f"-D{_MATRIX} -DMLIR_HAS_XMX -cl-intel-256-GRF-per-thread" if is_real else "",
        has_int8_products=True,
        widest_attention=128,
        exchange_width=sub_group,
        sub_group_size=sub_group,
        matrix_tilings=tilings,
        fallback="xe-lp",
    )


def xe_hpg(device: DeviceInfo) -> Target:
    return _with_matrix_unit(device, "xe-hpg", 8, _XE_HPG_TILINGS)


def xe2(device: DeviceInfo) -> Target:
    """The target with 2D block loads.

    Tilings with 2D block loads come first. Operands that can't have those go through local memory.
    """
    base, is_real = _with_matrix_unit(device, "xe2", 16, _XE2_TILINGS), has_matrix_unit(device, 16)
    if is_real and _2D_BLOCKS not in device.extensions:  # an old driver
        return base
    attention, gemm = (
        _BLOCK_TILINGS.attention + _XE2_TILINGS.attention,
        _BLOCK_TILINGS.contraction + _XE2_TILINGS.contraction,
    )
    return dataclasses.replace(
        base,
        primitives=(*base.primitives, "intel_2d_plain.cl", "intel_2d.cl" if is_real else "intel_2d_twin.cl"),
        matrix_tilings=Tilings(attention, gemm),
        weight_panels=None,
    )
