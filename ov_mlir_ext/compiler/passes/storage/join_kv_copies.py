"""Converts attention's keys and values in one launch instead of two.

    %2 = copy(keys); %3 = copy(values)    becomes    %4[…, side, depth] = values if side else keys

It applies where `split_kv` has made two paths. Only a long prompt needs the narrow copies, yet inside the GPU plugin
each decoding step pays for launching them.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.inline import with_views_inlined
from ov_mlir_ext.compiler.ir.kernels import (
    Attention,
    Choice,
    Job,
    plain_map,
)
from ov_mlir_ext.compiler.ir.scalar import choose
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import axes
from ov_mlir_ext.program.symbolic import ONE, expr


def join_kv_copies(function: Function, options: Options) -> None:
    if not options.inside_plugin:
        return
    jobs: list[Job] = []
    for job in function.jobs:
        if _has_copies_before_it(job, jobs[-2:], function):
            both = _joined(*jobs[-2:])
            function.storage[both.result] = function.storage[jobs[-1].result]
            jobs[-2:] = [both]
        jobs.append(job)
    if len(jobs) < len(function.jobs):
        function.jobs = with_views_inlined(jobs)


def _has_copies_before_it(job: Job, before: list[Job], function: Function) -> bool:
    kernel = job.computation.then if isinstance(job.computation, Choice) else job.computation
    is_one_of_two_paths = isinstance(job.computation, Choice) or job.only_if is not ONE
    if not isinstance(kernel, Attention) or not is_one_of_two_paths:
        return False
    if [kernel.key.detail, kernel.value.detail] != [copy.result for copy in before]:
        return False
    (keys, values), (first, second) = (copy.result for copy in before), before
    are_alike = keys.shape == values.shape and keys.dtype is values.dtype and first.only_if is second.only_if
    return are_alike and all(_is_narrowing_copy(copy, function) for copy in before)


def _is_narrowing_copy(job: Job, function: Function) -> bool:
    copy = job.result
    if not copy.is_view or copy in function.outputs or job.computation != plain_map(copy):
        return False
    return function.storage[copy] is not function.storage[copy.sources[0]]


def _joined(first: Job, second: Job) -> Job:
    """One job that makes both copies. Their results become views of its result."""
    keys, values = first.result, second.result
    *outer, side, last = axes(shape := (*keys.shape[:-1], expr(2), keys.shape[-1]))
    body = choose(side, values.element([*outer, last]), keys.element([*outer, last]))
    both = Tensor(shape, keys.dtype, body, keys.origin)
    for n, copy in enumerate((keys, values)):
        copy.redefine(both.load([*copy.axes[:-1], expr(n), copy.axes[-1]]))
    return Job(plain_map(both), both, first.origins, first.only_if)
