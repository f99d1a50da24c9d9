"""How much room the buffers of a dynamic model have.

The plugin builds a custom layer again for each new shape. So layers see flat buffers of a capacity, which doubles
when it is outgrown, and read the true sizes as data.
"""

from __future__ import annotations

from ov_mlir_ext._shapes import SizeValues
from ov_mlir_ext._symbolic import Expr, size

_LEAST_POSITIONS = 64
_MOST_IDLE_ELEMENTS = 2**24  # the least capacity shrinks where one position is a large tensor by itself
_CHEAP_TO_PAD = 2**18  # elements


class Capacity:
    """For the buffers that hold some elements at each of `positions`. `room` is 2 to the power of `doublings`.

    It doesn't shrink: the plugin would keep the memory anyway, and a change costs time in every layer. The exception
    is a large input that `is_padded`, since each call writes its padding.
    """

    def __init__(self, positions: Expr, is_padded: bool, name: str) -> None:
        self.room, self.doublings = size(f"{name}_room"), size(f"{name}_doublings")
        self._positions, self._is_padded = positions, is_padded
        self._factor, self._reached = 1, 0

    def hold(self, elements_a_position: int) -> None:
        self._factor = max(self._factor, elements_a_position)

    def _needed(self, values: SizeValues) -> int:
        least = min(_LEAST_POSITIONS, 1 << max(_MOST_IDLE_ELEMENTS // self._factor, 1).bit_length() - 1)
        return (max(values(self._positions), least) - 1).bit_length()

    def largest_buffer(self, values: SizeValues) -> int:
        return self._factor << self._needed(values)

    def define(self, values: SizeValues, is_needed: bool) -> None:
        doublings = self._reached
        if is_needed:
            is_kept = not self._is_padded or self._factor << doublings <= _CHEAP_TO_PAD
            doublings = self._reached = max(self._needed(values), doublings * is_kept)
        values.define(self.doublings.symbol, doublings)
        values.define(self.room.symbol, 1 << doublings)
