"""Names for what a kernel may need of a device. The self-check probes each before the first kernel that uses it."""

from __future__ import annotations

BASICS = "basic kernels"  # which every kernel counts on
LARGE_LOCAL_MEMORY = "more local memory than the driver reports"
PACKED_WEIGHTS = "compressed weights on the matrix unit"
BLOCK_READS = "block reads of compressed weights"
RANGE_NOTES = "the watch on f16's range"
CHAINS, CHAINS_OF_TILES = "chains of kernels", "chains of large tiles"


def products(kind: str, operands: str, unit: str | None) -> str:
    """A tiled "MatMul" or "attention", with its operands' type and its tiling's unit."""
    return f"{operands} {kind}" + (f" on {unit}" if unit else "")
