"""Replaces loads of tensors that never reach memory with the arithmetic that defines them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Job, with_scalars
from ov_mlir_ext.compiler.ir.scalar import Scalar


class Inliner:
    """Inlines the tensors that a formula loads, until it loads only inputs and `stored` tensors."""

    def __init__(self, stored: Collection[Tensor]) -> None:
        self._stored = stored
        self._done: dict[Scalar, Scalar] = {}

    def __call__(self, value: Scalar) -> Scalar:
        return value.rewrite(self._expand, self._done)

    def _expand(self, scalar: Scalar) -> Scalar:
        if scalar.op != "load" or scalar.detail.body is None or scalar.detail in self._stored:
            return scalar
        return self(scalar.detail.element(scalar.indices))


def with_views_inlined(jobs: list[Job]) -> list[Job]:
    """The jobs, reading through views.

    A pass needs this after it has turned some jobs' results into views of another's.
    """
    inline = Inliner({job.result for job in jobs})
    return [dataclasses.replace(job, computation=with_scalars(job.computation, inline)) for job in jobs]
