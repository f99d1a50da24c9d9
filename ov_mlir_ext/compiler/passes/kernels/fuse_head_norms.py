"""Makes the norms of the query and of the new keys a prologue of short attention, which saves decoding a launch.

    %1 = rows(norm(%q))                          %3 = attention(query = norm(%q), fresh keys = norm(%k))
    %2 = rows(norm(%k)), appended     becomes    %2 = rows(norm(%k)), appended
    %3 = attention(%1, %2)

Attention then reads only the cache's old positions. The new ones are written after it, beside the sum of its parts.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Attention, FreshKeys, Job, RowReduction
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, variable

_MOST_HEADS = 8  # that one norm may span, since the threads of a single head run it


def fuse_head_norms(function: Function, options: Options) -> None:
    jobs, fixed = {job: [job] for job in function.jobs}, function.fixed_tensors()
    norms = {job.result: job for job in jobs if isinstance(job.computation, RowReduction) and job.only_if is ONE}
    caches = {function.outputs[result]: function.inputs[source] for source, result in function.appends.items()}
    readers: dict[Tensor, set[tuple[str, ...]]] = defaultdict(set)  # all kernels of one attention have its origins
    for job in jobs:
        for source in job.sources:
            readers[source].add(job.origins)
    for job in function.jobs:
        if not (isinstance(kernel := job.computation, Attention) and kernel.is_short):
            continue
        own = {x: norms[x] for x in job.sources if x in norms and x not in fixed and len(readers[x]) == 1}
        for source, norm in own.items():
            if source in caches:
                fused = _with_fresh_keys(kernel, norm, caches[source])
            else:
                query = None if source in function.outputs else _computed(kernel.query, kernel.depth, norm)
                fused = replace(kernel, query=query) if query else None
            if fused is None or source in replace(job, computation=fused).sources:
                function.refuse("fuse_head_norms", norm.origins, "it is no norm over a few heads of a query or a key")
                continue
            kernel, jobs[norm] = fused, [replace(norm, only_if=ONE - job.only_if)] * (job.only_if is not ONE)
            origins = tuple(dict.fromkeys(norm.origins + jobs[job][0].origins))
            jobs[job][0] = replace(job, computation=kernel, origins=origins)
            jobs[job] += [replace(norm, only_if=job.only_if)] * (source in caches)
    function.jobs = [new for own in jobs.values() for new in own]


def _with_fresh_keys(kernel: Attention, norm: Job, old: Tensor) -> Attention | None:
    """The kernel that computes the keys which this call appends to `old`, if there is one for each query."""
    load = kernel.key.unwidened
    if load.detail is not norm.result or (shift := load.indices[0] - kernel.position).depends_on(kernel.position):
        return None
    first, rows = old.shape[0] - shift, kernel.row.extent
    count = kernel.position.extent - first
    if count is ZERO or count * (rows.factor // count.factor) is not rows:
        return None
    number = variable("fresh", count)
    key = _computed(kernel.key.substitute(binding([kernel.position], [first + number])), kernel.depth, norm)
    older = kernel.key.replace(load, old.load(load.indices))
    return replace(kernel, key=older, fresh=FreshKeys(first, number, key)) if key else None


def _computed(operand: Scalar, depth: Expr, norm: Job) -> Scalar | None:
    """The operand with the norm's formula for its loads, if all the channels of a head lie in one of its rows."""
    rows = norm.computation
    assert isinstance(rows, RowReduction)
    width, value = rows.column.extent, rows.store.value
    start = rows.store.offset - rows.row * width - rows.column
    is_plain = not (start.depends_on(rows.row + rows.column) or value.op == "placed" or operand.find("let"))
    is_short = all(x.indices[0].extent.bounds[1] <= _MOST_HEADS * depth.extent.bounds[1] for x in value.find("reduce"))
    if not (is_plain and is_short) or any(x.indices[0].symbols - depth.symbols for x in operand.find("choose")):
        return None
    values = {}
    for load in (load for load in operand.find("load") if load.detail is norm.result):
        offset = flatten(load.indices, norm.result.shape) - start
        if (row := offset // width).depends_on(depth) or load.symbols - operand.symbols:
            return None
        values[load] = value.substitute(binding([rows.row, rows.column], [row, offset - row * width]))
    return operand.rewrite(lambda scalar: values.get(scalar, scalar))
