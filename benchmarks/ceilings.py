"""What this card can do at best, by PyTorch's copy and cuBLAS. Needs an NVIDIA card."""

from __future__ import annotations

from functools import cache

import torch
from harness import print_table, torch_kernel_time

_SIDE = 8192


@cache
def copy_bandwidth() -> float:
    """The bytes a millisecond that a plain copy reads and writes."""
    source = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    copy = torch.empty_like(source)
    return 2 * source.nbytes / torch_kernel_time(lambda: copy.copy_(source))


@cache
def matrix_rate() -> float:
    """Operations a millisecond in f16. The factors are zeros, with which the card doesn't lower its clock."""
    zeros = torch.zeros(_SIDE, _SIDE, dtype=torch.half, device="cuda")
    return 2 * _SIDE**3 / torch_kernel_time(lambda: zeros @ zeros.T)


def share(milliseconds: float, operations: float, size: float) -> float:
    """The least time that either ceiling allows for this many operations and bytes, over the time taken."""
    return max(operations / matrix_rate(), size / copy_bandwidth()) / milliseconds


def main() -> None:
    rows = [
        ["copy of 256 MiB, read and written", f"{copy_bandwidth() / 1e9:.2f} TB/s"],
        [f"cuBLAS in f16, {_SIDE}³ of zeros", f"{matrix_rate() / 1e9:.0f} TFLOP/s"],
    ]
    print_table(["ceiling", "rate"], rows)


if __name__ == "__main__":
    main()
