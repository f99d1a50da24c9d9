"""Attention over a paged KV cache: a call's tokens belong to several sequences, whose keys lie in a pool's blocks.

tokens    [ sequence 0 | 1 | 2       ]     `start` and `end` are a sequence's tokens
blocks    [ 7 3        | 0 | 5 1 4   ]     its blocks are listed from `first_block` on
keys      [ past           | tokens  ]     of one sequence, in its blocks
"""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.program.symbolic import ZERO, Expr


@dataclass(frozen=True)
class Lookup:
    """An `index` variable whose `value` is data, as an i32. A value past the variable's range counts as its last."""

    index: Expr
    value: Scalar


@dataclass(frozen=True)
class Sequences:
    """Where each `sequence` has its tokens and its keys. Attention's formulas may use all these variables.

    - `block` is the pool's block that holds a key, so it also depends on attention's key variable.
    - A token sees the keys up to its own, and with a `window` only that many of them.
    - A sequence of up to `few` tokens is decoding. A kernel that splits its keys takes those, and any other the rest.
    - Each token is `sharers` rows of the kernel.
    """

    sequence: Expr
    start: Lookup
    end: Lookup
    past: Lookup
    first_block: Lookup
    block: Lookup
    window: int = 0
    few: Expr = ZERO
    sharers: int = 1

    @property
    def lookups(self) -> tuple[Lookup, ...]:
        return self.start, self.end, self.past, self.first_block, self.block

    @property
    def variables(self) -> list[Expr]:
        return [self.sequence, *(lookup.index for lookup in self.lookups)]

    @property
    def diagonal(self) -> Expr:
        """What to add to a token's number to get the position of its own key."""
        return self.past.index - self.start.index
