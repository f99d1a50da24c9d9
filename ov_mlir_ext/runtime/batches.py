"""Puts several kernels into one program. Intel's GPU compiler takes as long to start as to build a typical kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.program.chains import ChainKernel
from ov_mlir_ext.program.kernel import Kernel

_LEAST_CHARACTERS = 100_000  # of code that takes about as long as the start


def in_batches(kernels: Sequence[Kernel], threads: int) -> list[list[Kernel]]:
    """Batches that keep so many threads busy, the largest first. In each, the first kernel's `head` serves all."""
    room = max(sum(len(kernel.body) for kernel in kernels) // threads, _LEAST_CHARACTERS)
    batches: list[list[Kernel]] = []
    for kernel in sorted(kernels, key=lambda own: (len(own.head), len(own.body)), reverse=True):
        fitting = (batch for batch in batches if _can_join(kernel, batch[0]) and _size([*batch, kernel]) <= room)
        if (batch := next(fitting, None)) is None:
            batches.append(batch := [])
        batch.append(kernel)
    return sorted(batches, key=_size, reverse=True)


def _size(batch: Sequence[Kernel]) -> int:
    return sum(len(kernel.body) for kernel in batch)


def _can_join(kernel: Kernel, first: Kernel) -> bool:
    has_a_chain = isinstance(kernel, ChainKernel) or isinstance(first, ChainKernel)
    return kernel.options == first.options and first.head.startswith(kernel.head) and not has_a_chain


def name_in_batch(kernel: Kernel) -> str:
    return f"{kernel.kind}_{kernel.digest[:16]}"


def source_of(batch: Sequence[Kernel]) -> str:
    return batch[0].head + "".join(kernel.definition(name_in_batch(kernel)) for kernel in batch)
