"""For each feature of a target, the probes that check it, and what is left of the target if they fail."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.compiler.targets.description import Tiling, Tilings
from ov_mlir_ext.engine import probes
from ov_mlir_ext.engine.probes import Probe
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType

_SHORT_STEP = 64  # a tiling with a longer one needs a deeper GEMM than the probe's


@dataclass(frozen=True)
class Check:
    """`without` is the target after a failure, or None if nothing is left of it."""

    probes: tuple[Callable[[], Probe], ...]
    without: Target | None = None


@lru_cache(maxsize=64)
def checks_of(target: Target) -> dict[str, Check]:
    """The checks by their features' names. A later one may count on those before it."""
    plain = target.with_chains(False)
    modest = replace(plain, local_memory=int(min(plain.local_memory, plain.promised_local_memory)))
    in_f32 = {kind: partial(probe, modest, DType.F32) for kind, probe in _TILED.items()}
    # The plainest target has nothing to fall back to, so all of it decides whether the device is used.
    basics = (partial(probes.conversions, modest), *(() if target.fallback else in_f32.values()))
    checks = {features.BASICS: Check(basics)}
    checks |= {features.products(kind, "f32", None): Check((x,)) for kind, x in in_f32.items() if target.fallback}
    if modest != plain:
        largest = partial(probes.matmul, _with_largest_tiling(plain), DType.F16)
        checks[features.LARGE_LOCAL_MEMORY] = Check((largest,), target.within_promised_memory())
    for unit in dict.fromkeys([None, *(tiling.unit for tiling in target.matrix_tilings.contraction)]):
        checks |= _of_a_unit(target, _with_only(plain if unit else modest, unit), unit)
    if target.has_matrix_gemv:
        packed = tuple(partial(probes.compressed, modest, rows, 4, 256) for rows in (3, 19))
        checks[features.PACKED_WEIGHTS] = Check(packed, replace(target, has_matrix_gemv=False, has_half_pairs=False))
    if target.has_block_reads:
        reads = tuple(partial(probes.compressed, modest, 1, bits, 1024) for bits in (4, 8))
        checks[features.BLOCK_READS] = Check(reads, replace(target, has_block_reads=False))
    if DType.F16 in target.matrix_types:
        checks[features.RANGE_NOTES] = Check((partial(probes.watched, modest),))
    if (chaining := target.chaining) is not None:
        checks[features.CHAINS] = Check((partial(probes.chain, target.with_chains(True), 1, DType.F32),), plain)
        if chaining.least_work_alone < math.inf:
            tiles = partial(probes.chain, target.with_chains(True), 128, DType.F16)
            checks[features.CHAINS_OF_TILES] = Check((tiles,), plain)
    return checks


_TILED = {"MatMul": probes.matmul, "attention": probes.attention}


def _of_a_unit(target: Target, alone: Target, unit: str | None) -> dict[str, Check]:
    rest = target.with_tilings_where(lambda tiling: tiling.unit != unit) if unit else None
    kinds = ["MatMul", *["attention"] * bool(alone.matrix_tilings.attention)]
    checks = {
        features.products(kind, dtype.value, unit): Check((partial(_TILED[kind], alone, dtype),), rest)
        for kind in kinds
        for dtype in target.matrix_types
    }
    if target.has_int8_products:
        wider = replace(target, has_int8_products=False, has_fp8_products=False)
        checks[features.products("MatMul", DType.I8.value, unit)] = Check((partial(probes.int8, alone),), wider)
    if target.has_fp8_products:
        wider = replace(target, has_fp8_products=False)
        checks[features.products("MatMul", "fp8", unit)] = Check((partial(probes.fp8, alone),), wider)
    return checks


def _with_only(target: Target, unit: str | None) -> Target:
    """Left to choose, so small a probe would never use the wider of two matrix instructions."""

    def of_unit(tilings: tuple[Tiling, ...]) -> tuple[Tiling, ...]:
        same = tuple(tiling for tiling in tilings if tiling.unit == unit)
        return tuple(tiling for tiling in same if tiling.overlaps) or same  # overlapping takes more primitives

    own = target.matrix_tilings
    return replace(target, matrix_tilings=Tilings(of_unit(own.attention), of_unit(own.contraction)))


def _with_largest_tiling(target: Target) -> Target:
    def local_bytes(tiling: Tiling) -> int:
        return DType.F16.bytes_for((tiling.rows + tiling.columns) * tiling.step * tiling.stages)

    plain = (x for x in target.matrix_tilings.contraction if x.unit is None and x.step <= _SHORT_STEP)
    largest = max((x for x in plain if not x.for_narrow and local_bytes(x) <= target.local_memory), key=local_bytes)
    return replace(target, matrix_tilings=Tilings(contraction=(largest,)))
