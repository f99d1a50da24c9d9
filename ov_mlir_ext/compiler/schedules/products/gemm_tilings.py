"""Chooses a GEMM's tilings by the cost model. A dynamic GEMM gets several, and its sizes pick one at run time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.sizing import columns_of, tiles_over, time_at_run_time, time_of, typical
from ov_mlir_ext.compiler.schedules.units import make_unit
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.symbolic import Expr, ceil_divide, less, product, total

Sample = dict[Expr, int]  # values for dynamic extents. The others take their typical ones.

_LAUNCH = 10**7  # the cost of a launch, in multiply-adds of one compute unit
_TYPICAL_BATCH = 4
_SAMPLE_ROWS = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_SAMPLE_SIZES = np.geomspace(12, 12000, 72)  # few are round, so they meet full and nearly empty last waves
_MOST_CASES = 6
_MOST_SHALLOW_DEPTH = 256
_LEAST_GAIN = 0.01  # of one more kernel, in the mean over the samples. Each costs a build.


def grid_of(kernel: Contraction, tiling: Tiling) -> list[Expr]:
    across = ceil_divide(kernel.column.extent, columns_of(kernel, tiling))
    return [kernel.batch.extent, ceil_divide(kernel.row.extent, tiling.rows), across]


def _time(b: KernelBuilder, parts: Sequence[Contraction], tiling: Tiling, sample: Sample) -> float:
    groups = 0
    for part in parts:
        batch = sample.get(part.batch.extent) or typical(part.batch.extent, _TYPICAL_BATCH)
        rows, columns = (sample.get(extent) or typical(extent) for extent in (part.row.extent, part.column.extent))
        groups += batch * tiles_over(rows, tiling.rows) * tiles_over(columns, columns_of(part, tiling))
    return time_of(b, tiling, max(groups, 1), tiling.rows * tiling.columns)


def _log_times(
    b: KernelBuilder, parts: Sequence[Contraction], tiling: Tiling, samples: Sequence[Sample]
) -> list[float]:
    launch = _LAUNCH / max(typical(parts[0].depth.extent), 1)
    return [math.log(launch + _time(b, parts, tiling, sample)) for sample in samples]


def single(b: KernelBuilder, kernel: Contraction, staged: Mapping[Tiling, int]) -> Tiling:
    """The one tiling of a static GEMM.

    A shallow GEMM mostly waits for its first load and its stores, unless a second work-group works meanwhile.

    `staged` has the candidates, each with its bytes of local memory.
    """
    is_shallow = b.target.has_async_copy and kernel.depth.extent.bounds[1] <= _MOST_SHALLOW_DEPTH

    def rank(tiling: Tiling) -> tuple[bool, float]:
        return is_shallow and 2 * staged[tiling] > b.target.local_memory, _time(b, [kernel], tiling, {})

    return b.choose(sorted(staged, key=rank))


def small_and_large(b: KernelBuilder, kernel: Contraction, candidates: Sequence[Tiling]) -> tuple[Tiling, Tiling, int]:
    """A small tiling, a large one, and the most rows for which the small one is used.

    Both live in one kernel, so they must have the same work-group size.
    """
    rows = kernel.row.extent
    samples = [n for n in _SAMPLE_ROWS if n >= rows.factor] or [typical(rows, 4)]
    logs = {tiling: _log_times(b, [kernel], tiling, [{rows: n} for n in samples]) for tiling in candidates}
    size = {tiling: make_unit(b, kernel.operand_type, tiling).group_size for tiling in candidates}

    def partner(large: Tiling) -> tuple[float, Tiling, int]:
        pairs = ((x, n) for n in range(len(samples)) for x in candidates if size[x] == size[large])
        return min(((sum(logs[x][:n] + logs[large][n:]), x, n) for x, n in pairs), key=lambda choice: choice[0])

    large = b.choose(sorted(candidates, key=lambda tiling: partner(tiling)[0]))
    _, small, cut = partner(large)
    return small, large, samples[cut - 1] if cut else 0


def of_this_case(b: KernelBuilder, parts: Sequence[Contraction], candidates: Sequence[Tiling]) -> Tiling:
    """The tiling of this case of a dynamic GEMM.

    Each of a few tilings gets a kernel of its own, and the launcher runs the cost model to pick one. A draft has only
    the one that is best on average.

    `parts` are the GEMMs of one launch.
    """
    samples = _samples(parts[0])
    logs = np.array([_log_times(b, parts, t, samples) for t in candidates])
    best = _best_few(logs)
    tilings = [candidates[n] for n in best]
    times = [
        time_at_run_time(b, t, total(product(grid_of(part, t)) for part in parts), t.rows * t.columns) for t in tilings
    ]

    def wins(n: int) -> Expr:
        """The condition on the sizes under which tiling n is the fastest. On a tie, the first one wins."""
        return product(less(times[n], other + int(n < k)) for k, other in enumerate(times) if k != n)

    is_draft = len(best) > 1 and b.drafts()
    case = logs[best].mean(axis=1).argmin() if is_draft else b.case_among([*map(wins, range(len(best)))])
    return b.choose([tilings[case], *candidates])


def _best_few(log_times: np.ndarray) -> list[int]:
    """The rows of this table, tilings by samples, whose best entries have the least mean.

    Slow samples count more, since a model with short kernels waits for the host or for its weights.
    """
    weights = np.exp(log_times.min(axis=0) / 3)
    winners, best, least = np.unique(log_times.argmin(axis=0)), [], math.inf
    for count in range(1, min(_MOST_CASES, len(winners)) + 1):
        sets = np.array(list(combinations(winners, count)))
        means = np.average(log_times[sets].min(axis=1), axis=1, weights=weights)
        if means.min() > least - _LEAST_GAIN:
            break
        best, least = sets[means.argmin()].tolist(), means.min()
    return best


def _samples(kernel: Contraction) -> list[Sample]:
    """Typical sizes for a dynamic GEMM.

    They vary the rows if those are dynamic, else the columns, and else the batch.
    """
    for extent in (kernel.row.extent, kernel.column.extent):
        if extent.constant is None:
            low, high = extent.bounds
            sizes = [size for size in _SAMPLE_SIZES if low <= size <= high] or [max(low, _SAMPLE_SIZES[0])]
            return [{extent: typical(extent, tiles_over(int(size), extent.factor))} for size in sizes]
    return [{kernel.batch.extent: typical(kernel.batch.extent, n)} for n in range(1, len(_SAMPLE_SIZES))]
