"""How much room the buffers of a dynamic model have.

The plugin builds a custom layer again for each new shape. So layers see flat buffers of a capacity, which doubles
when it is outgrown, and read the true sizes as data.
"""

from __future__ import annotations

from ov_mlir_ext.program.formulas import formulas
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT
from ov_mlir_ext.program.symbolic import Expr, Symbol, size

_LEAST_POSITIONS = 64
_MOST_IDLE_ELEMENTS = 2**24  # the least capacity shrinks where one position is a large tensor by itself
_CHEAP_TO_PAD = 2**18  # elements


class Capacity:
    """The allocated length of all buffers that grow with one dynamic size, `positions`. It is `room`, or 2 **
    `doublings`.

    It doesn't shrink, since the plugin would keep the memory anyway and a change costs time in every layer. The
    exception is a large input that `is_padded`, because each call writes all its padding.
    """

    def __init__(self, positions: Expr, is_padded: bool, name: str, largest_buffer: int) -> None:
        self.room, self.doublings = size(f"{name}_room"), size(f"{name}_doublings")
        self._positions, self._is_padded = formulas([positions]), is_padded
        self._symbols = self.doublings.symbol, self.room.symbol
        self._factor, self._least, self._reached = 1, _LEAST_POSITIONS, 0
        self._bytes, self._largest_buffer = 1, largest_buffer

    def hold(self, elements_a_position: int, element_bytes: int) -> None:
        """Registers one more buffer of this capacity."""
        self._bytes = max(self._bytes, elements_a_position * element_bytes)
        self._factor = max(self._factor, elements_a_position)
        self._least = min(_LEAST_POSITIONS, 1 << max(_MOST_IDLE_ELEMENTS // self._factor, 1).bit_length() - 1)

    def define(self, sizes: dict[Symbol, int], is_needed: bool) -> str | None:
        """Adds the room to `sizes`, and returns the reason if there can't be enough."""
        doublings, needed = self._reached, (max(*self._positions(sizes), self._least) - 1).bit_length()
        failure = None
        if self._factor << needed > NARROW_INDEX_LIMIT:
            failure = "inside the GPU plugin, a tensor of dynamic shape may have at most 2**30 elements"
        elif (wanted := self._bytes << needed) > self._largest_buffer:
            failure = f"a buffer of {wanted} bytes is needed, but the device allows at most {self._largest_buffer}"
        elif is_needed:
            is_kept = not self._is_padded or self._factor << doublings <= _CHEAP_TO_PAD
            doublings = self._reached = max(needed, doublings * is_kept)
        sizes[self._symbols[0]], sizes[self._symbols[1]] = doublings, 1 << doublings
        return failure
