"""Horizontal fusion: runs independent kernels side by side in one launch.

    %1 = gemv(%0, wq); %2 = gemv(%0, wk); %3 = gemv(%0, wv)    becomes    %1, %2, %3 = together(…)

GEMMs join those of the same input, wherever they are. Short kernels join a neighbour that is short too, or a GEMV.
Unlike `merge_projections`, this leaves each its weights, its epilogue and its buffer, which may be a KV cache.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, HorizontalFusion, Job, Lines, Map, RowReduction
from ov_mlir_ext.compiler.options import Options

_MOST_PARTS = 4
_MOST_SOURCES = 64  # OpenCL promises a kernel 128 buffers
# In launches that run in the same calls, and in all jobs. A kernel that moved further would hold memory for long.
_FARTHEST_NEIGHBOUR, _FARTHEST_JOB = 8, 64
_MOST_SHORT_ELEMENTS = 2**16  # that a short kernel may have, at the least sizes
_LONGEST_SHORT_ROW = 8192


def launch_together(function: Function, options: Options) -> None:
    if options.inside_plugin:
        return
    fixed, launches = function.fixed_tensors(), _Launches(function)
    for job in (job for job in function.jobs if job.result not in fixed):
        launches.add(job)
    if any(len(parts) > 1 for parts in launches.parts):
        joined = map(_joined, filter(None, launches.parts))
        function.jobs = [*(job for job in function.jobs if job.result in fixed), *joined]


class _Launches:
    """Has a list of `parts` for each job so far. It is empty if the job has moved to another."""

    def __init__(self, function: Function) -> None:
        self._function, self.parts = function, list[list[Job]]()
        self._made_at: dict[Tensor, int] = {}
        self._read: set[Tensor] = set()
        self._newest: dict[Hashable, int] = {}  # for each input of GEMMs, their last launch

    def add(self, job: Job) -> None:
        self._read.update(job.sources)
        self.parts.append([])
        key, place = _input_of(job), None
        if key in self._newest and (place := self._joining(job, self._newest[key])) is None:
            reason = "the launch that it could join is full, or it depends on a reader of that"
            self._function.refuse("launch_together", job.origins, reason)
        for neighbour in self._neighbours(job):
            place = self._joining(job, neighbour) if place is None else place
        self.parts[place := len(self.parts) - 1 if place is None else place].append(job)
        if key is not None:
            self._newest[key] = place
        self._made_at |= {x.result: max(place, self._made_at.get(x.result, -1)) for x in self.parts[place]}

    def _joining(self, job: Job, place: int) -> int | None:
        """Where the job can join a launch. It moves up if what it reads is ready there.

        Else the launch moves down, if nothing has needed it yet.
        """
        earlier, last = self.parts[place], len(self.parts) - 1
        if not _has_room(earlier, job):
            return None
        if self._is_ready_at(job, place):
            return place
        if not self._read.isdisjoint(part.result for part in earlier):
            return None
        self.parts[last], self.parts[place] = earlier, []
        self._newest = {key: last if own == place else own for key, own in self._newest.items()}
        return last

    def _is_ready_at(self, job: Job, place: int) -> bool:
        return all(self._made_at.get(source, -1) < place for source in job.sources)

    def _neighbours(self, job: Job) -> list[int]:
        """The launches nearby that suit the job. Two GEMVs of different inputs would each want its own threads."""

        def suits(part: Job) -> bool:
            return part.result is not job.result and (self._is_short(part) or (_is_gemv(part) and not _is_gemv(job)))

        if not (_is_gemv(job) or self._is_short(job)):
            return []
        nearby = range(len(self.parts) - 1, max(len(self.parts) - _FARTHEST_JOB, 0) - 1, -1)
        alike = (n for n in nearby if self.parts[n] and self.parts[n][0].only_if is job.only_if)
        found = [n for n in islice(alike, _FARTHEST_NEIGHBOUR) if all(map(suits, self.parts[n]))]
        return sorted(found, key=lambda n: (not self._is_ready_at(job, n), n))

    def _is_short(self, job: Job) -> bool:
        kernel, result = job.computation, job.result
        if isinstance(kernel, RowReduction):
            rows = [kernel.column, *(reduction.indices[0] for reduction in kernel.store.value.find("reduce"))]
        elif isinstance(kernel, Lines) and kernel.op == "sort":
            rows = [kernel.position]
        elif isinstance(kernel, Map):
            rows = []
        else:
            return False
        may_be_small = (result.elements.factor <= _MOST_SHORT_ELEMENTS or not job.sources) and not job.is_repeated
        has_short_rows = all(row.extent.bounds[1] <= _LONGEST_SHORT_ROW for row in rows)
        return may_be_small and has_short_rows and (result.dtype.is_float or result not in self._function.outputs)


def _is_gemv(job: Job) -> bool:
    return isinstance(job.computation, Contraction) and job.computation.is_gemv and job.result.dtype.is_float


def _input_of(job: Job) -> Hashable | None:
    gemm = job.computation
    if isinstance(gemm, Contraction) and (gemm.is_gemv or gemm.is_tiled) and job.result.dtype.is_float:
        return gemm.left, gemm.is_tiled, gemm.operand_type, job.only_if
    return None


def _has_room(parts: list[Job], job: Job) -> bool:
    return len(parts) < _MOST_PARTS and sum(len(part.sources) for part in (*parts, job)) <= _MOST_SOURCES


def _joined(jobs: list[Job]) -> Job:
    """The products come first, since the first part chooses the size of the work-groups."""
    first, *others = jobs = sorted(jobs, key=lambda job: not isinstance(job.computation, Contraction))
    if not others:
        return first
    origins = tuple(dict.fromkeys(origin for job in jobs for origin in job.origins))
    parts = HorizontalFusion(tuple(job.computation for job in jobs))
    return Job(parts, first.result, origins, first.only_if, tuple(job.result for job in others))
