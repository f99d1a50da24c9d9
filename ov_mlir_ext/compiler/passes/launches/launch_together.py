"""Horizontal fusion: runs the GEMMs of one input in one launch, such as a language model's query, key and value.

    %1 = gemv(%0, wq); %2 = gemv(%0, wk); %3 = gemv(%0, wv)    becomes    %1, %2, %3 = together(…)

Unlike `merge_projections`, this leaves each its weights, its epilogue and its buffer, which may be a KV cache.
"""

from __future__ import annotations

from collections.abc import Hashable

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, HorizontalFusion, Job
from ov_mlir_ext.compiler.options import Options

_MOST_PARTS = 4
_MOST_SOURCES = 64  # OpenCL promises a kernel 128 buffers


def launch_together(function: Function, options: Options) -> None:
    if options.inside_plugin:
        return
    fixed = function.fixed_tensors()
    launches: list[list[Job]] = []
    made_at: dict[Tensor, int] = {}
    read: set[Tensor] = set()
    newest: dict[Hashable, int] = {}
    for job in (job for job in function.jobs if job.result not in fixed):
        key, place = _key(job), len(launches)
        launches.append([job])
        read.update(job.sources)
        if key is not None and key in newest and _has_room(earlier := launches[newest[key]], job):
            # The job moves up if what it reads is ready there. Else the others move down, if nothing needed them yet.
            if all(made_at.get(source, -1) < newest[key] for source in job.sources):
                place = newest[key]
                earlier += launches.pop()
            elif read.isdisjoint(part.result for part in earlier):
                launches[place], launches[newest[key]] = [*earlier, job], []
            else:
                function.refuse(
                    "launch_together", job.origins, "it depends on a reader of the product that it could join"
                )
        elif key is not None and key in newest:
            function.refuse("launch_together", job.origins, "the launch that it could join has no room for more")
        newest[key] = place
        made_at |= {part.result: max(place, made_at.get(part.result, -1)) for part in launches[place]}
    if any(len(parts) > 1 for parts in launches):
        function.jobs = [*(job for job in function.jobs if job.result in fixed), *map(_joined, filter(None, launches))]


def _key(job: Job) -> Hashable | None:
    gemm = job.computation
    if isinstance(gemm, Contraction) and (gemm.is_gemv or gemm.is_tiled) and job.result.dtype.is_float:
        return gemm.left, gemm.is_tiled, gemm.operand_type, job.only_if
    return None


def _has_room(parts: list[Job], job: Job) -> bool:
    return len(parts) < _MOST_PARTS and sum(len(part.sources) for part in (*parts, job)) <= _MOST_SOURCES


def _joined(jobs: list[Job]) -> Job:
    first, *others = jobs
    if not others:
        return first
    parts = tuple(job.computation for job in jobs if isinstance(job.computation, Contraction))
    origins = tuple(dict.fromkeys(origin for job in jobs for origin in job.origins))
    return Job(HorizontalFusion(parts), first.result, origins, first.only_if, tuple(job.result for job in others))
