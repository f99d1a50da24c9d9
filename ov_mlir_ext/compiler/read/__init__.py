"""From MLIR text to the tensor graph."""

from __future__ import annotations

from ov_mlir_ext.compiler.read import linalg, lines, loops, paged, tensor  # noqa: F401  (they register their rules)
from ov_mlir_ext.compiler.read.reader import read
from ov_mlir_ext.compiler.read.simplify import simplify
from ov_mlir_ext.program.program import Interface

__all__ = ["read", "read_interface", "simplify"]


def read_interface(text: str) -> Interface:
    """The function's ports and shape rules. This needs no device."""
    return read(simplify(text)).interface
