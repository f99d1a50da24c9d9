"""Puts a cache's new positions behind its old ones. This completes `append_in_place`, once the kernels are known.

%3: f32[new, 64], out[64*i0 + i1] = …    becomes    %4: f32[old + new, 64], out[64*old + 64*i0 + i1] = …
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import (
    Choice,
    Computation,
    Contraction,
    HorizontalFusion,
    Lines,
    Store,
    with_scalars,
)
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.symbolic import ZERO, Expr, less, product


def place_appends(function: Function, options: Options) -> None:
    caches: dict[Tensor, tuple[Expr, Tensor]] = {}  # for the new part, the positions before it and the whole
    for source, result in function.appends.items():
        old, added = function.inputs[source], function.outputs[result]
        if source in function.pools:  # its store says where each row goes
            whole = Tensor(old.shape, old.dtype, added.load(old.axes), added.origin)
            caches[added], function.outputs[result] = (ZERO, whole), whole
            continue
        whole = Tensor((old.shape[0] + added.shape[0], *old.shape[1:]), old.dtype, origin=added.origin)
        position, *others = whole.axes
        later = added.load([position - old.shape[0], *others])
        whole.redefine(choose(less(position, old.shape[0]), old.load(whole.axes), later))
        caches[added], function.outputs[result] = (old.shape[0], whole), whole

    def moved(scalar: Scalar) -> Scalar:
        if scalar.op != "load" or scalar.detail not in caches:
            return scalar
        before, whole = caches[scalar.detail]
        return whole.load([scalar.indices[0] + before, *scalar.indices[1:]])

    for n, job in enumerate(function.jobs if caches else ()):
        computation, written = with_scalars(job.computation, lambda value: value.rewrite(moved)), job.result
        if written in caches:
            before, written = caches[written]
            computation = _stored_further(computation, before * product(written.shape[1:]))
        function.jobs[n] = dataclasses.replace(job, computation=computation, result=written)


def _stored_further(kernel: Computation, distance: Expr) -> Computation:
    def shifted(store: Store) -> Store:
        return Store(store.value, store.offset + distance)

    if isinstance(kernel, Contraction):
        ranges = (dataclasses.replace(part, stores=tuple(map(shifted, part.stores))) for part in kernel.ranges)
        return dataclasses.replace(kernel, ranges=tuple(ranges))
    assert not isinstance(kernel, Choice | HorizontalFusion | Lines | Recurrence)
    return dataclasses.replace(kernel, store=shifted(kernel.store))
