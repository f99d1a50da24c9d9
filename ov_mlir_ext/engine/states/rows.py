"""Rearranges the rows and positions of KV caches, as beam search and trimming do.

`program/states.py` has their layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.states.values import LEAST_ROOM, BufferCopy, States, StateValue
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.scratch import DeviceBuffer

_MOST_SLACK = 8  # of the buffer for saved rows, whose need jumps about as beams part and end


class _Place(NamedTuple):
    """A position in a buffer whose positions have this many rows."""

    buffer: DeviceBuffer | None
    position: int
    rows: int


def has_no_positions(value: StateValue) -> bool:
    """Whether a cache is empty apart from its rows, so that beams may give it any number of those."""
    return not math.prod(value.shape[1:])


def moves_to_a_new_buffer(value: StateValue, order: Sequence[int]) -> bool:
    return not has_no_positions(value) and len(order) not in (0, value.shape[0])


def reordered(states: States, orders: Mapping[int, list[int]], needs: Mapping[int, int]) -> list[StateValue]:
    """The values with row n of each cache in `orders` taken from row `order[n]`. `needs` are the bytes of room that a
    cache wants in a new buffer.

    With as many rows as before, only the positions since two rows parted are copied, in place. They are saved first.
    """
    device, values = states.device, list(states.values)
    histories: dict[tuple[int, int, int], tuple[np.ndarray, int]] = {}
    in_place: list[tuple[StateValue, list[int], int, BufferCopy]] = []
    for n, order in orders.items():
        value = values[n]
        rows, shape = value.shape[0], (len(order), *value.shape[1:])
        if has_no_positions(value) or not order:
            values[n] = value._replace(shape=shape, common=None)
            continue
        if (key := (id(value.common), id(order), value.length)) not in histories:  # caches mostly have one history
            histories[key] = _history_after(value, order)
        common, first = histories[key]
        first = max(first, value.dropped)
        values[n] = value._replace(shape=shape, common=common)
        if moves_to_a_new_buffer(value, order):
            values[n] = values[n].in_buffer(states.roomy(value, needs.get(n, values[n].size)))
            places = _Place(values[n].buffer, 0, len(order)), _Place(value.buffer, 0, rows)
            _copy_rows(device, value, *places, enumerate(order), value.length)
        elif first < value.length and value.buffer:
            start = value.size // value.length * first
            size, room = value.size - start, value.saved
            if room is None or not size <= room.size <= _MOST_SLACK * max(size, LEAST_ROOM):
                values[n] = values[n]._replace(saved=(room := states.roomy(value, size)))
            saved = BufferCopy(room, value.buffer, size, origin_offset=start)
            saved.enqueue(device)
            in_place.append((value, order, first, saved))
    states.undo_unless_committed([BufferCopy(x.origin, x.to, x.size, x.origin_offset) for *_, x in in_place])
    for value, order, first, saved in in_place:
        places = _Place(value.buffer, first, len(order)), _Place(saved.to, 0, len(order))
        moves = ((row, source) for row, source in enumerate(order) if row != source)
        _copy_rows(device, value, *places, moves, value.length - first)
    return values


def _history_after(value: StateValue, order: list[int]) -> tuple[np.ndarray, int]:
    """The new `common`, and the first position that changes if the number of rows stays."""
    rows = value.shape[0]
    common = np.zeros((rows, rows), np.int64) if value.common is None else value.common.copy()
    np.fill_diagonal(common, value.length)
    return common[np.ix_(order, order)], int(common[range(rows), order].min()) if len(order) == rows else 0


def trimmed(values: Sequence[StateValue], length: int) -> list[StateValue]:
    """The caches with only their first `length` positions."""
    return [value.cut_to(value.state.with_length(value.shape, length)) for value in values]


def gathered(states: States, rows: np.ndarray, positions: np.ndarray) -> list[StateValue]:
    """New caches, whose entry [r, p] is the old one at `rows[r, p]` and `positions[r, p]`."""
    count, length = rows.shape
    starts_a_run = np.ones(rows.shape, bool)
    starts_a_run[:, 1:] = (np.diff(rows) != 0) | (np.diff(positions) != 1)
    starts = np.flatnonzero(starts_a_run)
    runs = [
        (*divmod(int(start), length), int(size))
        for start, size in zip(starts, np.diff(starts, append=rows.size), strict=True)
    ]
    values = []
    for old in states.values:
        new = old._replace(shape=old.state.with_length((count, *old.shape[1:]), length), common=None)
        values.append(new := new.in_buffer(states.roomy(new, new.size)))
        for row, first, size in runs:
            places = _Place(new.buffer, first, count), _Place(old.buffer, int(positions[row, first]), old.shape[0])
            _copy_rows(states.device, old, *places, [(row, int(rows[row, first]))], size)
    return values


def _copy_rows(
    device: Device, value: StateValue, to: _Place, origin: _Place, moves: Iterable[tuple[int, int]], positions: int
) -> None:
    width = value.size // value.length // value.shape[0]
    device.keep_order()
    for row, source in moves:
        cl.enqueue_copy(
            device.queue,
            to.buffer,
            origin.buffer,
            dst_origin=(row * width, to.position),
            src_origin=(source * width, origin.position),
            region=(width, positions),
            dst_pitches=(to.rows * width,),
            src_pitches=(origin.rows * width,),
        )
    device.keep_order()
