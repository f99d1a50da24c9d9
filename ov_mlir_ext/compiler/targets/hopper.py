"""NVIDIA's compute capability 9.0."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection
from functools import partial

from ov_mlir_ext.compiler.targets.description import RegisterLimits, Target, Tiling, Tilings, read_source
from ov_mlir_ext.compiler.targets.nvidia import nvidia
from ov_mlir_ext.program.program import DeviceInfo

_wide = partial(Tiling, unit="wgmma", is_heavy=True)  # the speeds are from an H200, on the scale of nvidia's
_ATTENTION = (
    _wide(128, 128, (2, 1), largest_head=64, occupancy=2, speed=1.4),
    _wide(64, 128, (1, 1), largest_head=64, overlaps=True, speed=1.37),
    _wide(128, 64, (2, 1), largest_head=128, occupancy=2, speed=1.3),
    _wide(128, 64, (2, 1), largest_head=96, occupancy=2, overlaps=True, speed=1.27),
    _wide(128, 64, (2, 1), speed=1.25),
    _wide(64, 64, (1, 1), overlaps=True, speed=1.1),
    _wide(128, 32, (2, 1), speed=0.7),
)
_CONTRACTION = (
    _wide(128, 256, (2, 1), step=64, stages=4, overlaps=True, speed=1.62),
    _wide(192, 192, (3, 1), step=64, stages=4, overlaps=True, speed=1.55),
    _wide(128, 192, (2, 1), step=64, stages=5, overlaps=True, speed=1.45),
    _wide(256, 160, (2, 1), step=64, stages=4, overlaps=True, speed=1.55),
    _wide(128, 160, (2, 1), step=64, stages=5, overlaps=True, speed=1.36),
    _wide(128, 128, (2, 1), step=64, stages=3, occupancy=2, speed=1.42, speed_alone=1.07),
    _wide(128, 128, (2, 1), step=64, stages=6, overlaps=True, speed=1.25),
    _wide(128, 96, (2, 1), step=64, stages=4, occupancy=2, overlaps=True, speed=1.28, speed_alone=1.05),
    _wide(64, 192, (1, 1), step=64, stages=5, overlaps=True, speed=1.09),
    _wide(64, 128, (1, 1), step=64, stages=4, occupancy=2, overlaps=True, speed=1.0),
    _wide(64, 64, (1, 1), step=64, stages=6, occupancy=2, overlaps=True, speed=0.78),
    _wide(64, 32, (1, 1), step=128, stages=8, overlaps=True, speed=0.62),
    # These speeds are estimates, from the tiles of the same area.
    _wide(256, 128, (2, 1), step=64, stages=4, overlaps=True, for_narrow=True, speed=1.54),
    _wide(256, 64, (2, 1), step=64, stages=5, overlaps=True, for_narrow=True, speed=1.1),
    _wide(128, 64, (2, 1), step=64, stages=4, occupancy=2, overlaps=True, for_narrow=True, speed=0.98),
)
# Of a chain's phases. On an H200, chains gain with 26 MB of weights in each, and lose with 39 million 4-bit ones.
_MOST_MEAN_WORK = 28 * 2**20


def hopper(device: DeviceInfo) -> Target:
    """The target with wgmma. It keeps `nvidia`'s mma.sync tilings too, which are better for small tiles."""
    base, is_real = nvidia(device), is_hopper(device)
    inherited = base.matrix_tilings
    assert base.chaining is not None
    return dataclasses.replace(
        base,
        name="hopper",
        more_primitives=_real_primitives if is_real else _twin_primitives,
        matrix_tilings=Tilings(
            _ATTENTION + inherited.attention, _CONTRACTION + inherited.contraction, inherited.decoding
        ),
        chaining=dataclasses.replace(base.chaining, most_mean_work=_MOST_MEAN_WORK * is_real),
        local_alignment=1024,
        register_limits=RegisterLimits(65536, 255, "-cl-nv-maxrregcount={}") if is_real else None,
        fallback="nvidia",
    )


def is_hopper(device: DeviceInfo) -> bool:
    return device.nvidia_capability == (9, 0)


# Plain functions, since a target is a cache key, and two `partial` objects are never equal.
def _real_primitives(names: Collection[str]) -> str:
    return _primitives(True, names)


def _twin_primitives(names: Collection[str]) -> str:
    return _primitives(False, names)


def _primitives(is_real: bool, names: Collection[str]) -> str:
    products = [found for found in map(_PRODUCT.fullmatch, sorted(names)) if found]
    if not products:
        return ""
    defined = (_HEAD.format(found[0]) + (_product if is_real else _twin_product)(found) + "\n" for found in products)
    return read_source("hopper.cl" if is_real else "hopper_twin.cl") + "".join(defined)


_PRODUCT = re.compile(r"product_(f16|bf16|s8|u8|e4m3|e5m2)_(\d+)_(held|described)")
_HEAD = "#define mlir_{}(sums, at, adds, left, left_transposed, right, right_transposed) "


def _product(found: re.Match[str]) -> str:
    """A wgmma macro. The instruction names each accumulator register, so every width needs a separate one."""
    type_, columns, is_held = found[1], int(found[2]), found[3] == "held"
    count, is_integer, is_half = columns // 2, type_.endswith("8"), type_.endswith("16")
    sums = ", ".join(
        f'"+{"r" if is_integer else "f"}"(sums[at + {n // 2 % 2 * columns // 4 + n // 4 * 2 + n % 2}])'
        for n in range(count)
    )
    left = [f'"r"(left.{lane})' for lane in "xyzw"] if is_held else ['"l"(left)']
    transposed = [*["left_transposed"] * (not is_held), "right_transposed"] if is_half else []
    flags = ["adds"] if is_integer else ["adds", "1", "1", *transposed]
    inputs = [*left, '"l"(right)', *(f'"n"((int)({flag}))' for flag in flags)]
    places = [f"%{n}" for n in range(count + len(inputs))]
    if is_held:
        places[count : count + 4] = ["{" + ", ".join(places[count : count + 4]) + "}"]
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}" + (
        f"k32.s32.{type_}.s8" if is_integer else f"k{16 if is_half else 32}.f32.{type_}.{type_}"
    )
    text += f" {{{', '.join(places[:count])}}}, {', '.join(places[count:])};"
    return f'__asm__ volatile(MLIR_SM90A "{text}" : {sums} : {", ".join(inputs)})'


def _twin_product(found: re.Match[str]) -> str:
    if not found[1].endswith("16"):
        return f"MLIR_TWIN_BYTE_PRODUCT({found[1]}, {found[2]}, (sums + at), adds, left, right)"
    form = f"{int(found[1] == 'bf16')}, {found[2]}, sums + at, adds, {'left, 0' if found[3] == 'held' else '0, left'}"
    return f"mlir_twin_product(mlir_board, local_memory, {form}, left_transposed, right, right_transposed)"
