"""Lets buffers whose lifetimes don't overlap share memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ov_mlir_ext.program.program import Launch


def assign_slots(
    launches: Sequence[Launch], sizes: Mapping[int, int], kept: Sequence[int]
) -> tuple[dict[int, int], list[int]]:
    """The slot of each buffer in `sizes`, and the size of each slot, largest first.

    Buffers that no launch writes are there from the start, and those in `kept` stay to the end.
    """
    last_use = {buffer: n for n, launch in enumerate(launches) for buffer in (*launch.inputs, *launch.outputs)}
    last_use |= dict.fromkeys(kept, len(launches))
    slots: dict[int, int] = {}
    capacities: list[int] = []
    free: list[int] = []

    def place(buffer: int) -> None:
        size = sizes[buffer]
        if not free:
            free.append(len(capacities))
            capacities.append(0)
        slot = min(free, key=lambda slot: (capacities[slot] < size, abs(capacities[slot] - size)))
        free.remove(slot)
        slots[buffer], capacities[slot] = slot, max(capacities[slot], size)

    for buffer in sorted(sizes.keys() - {buffer for launch in launches for buffer in launch.outputs}):
        place(buffer)
    for n, launch in enumerate(launches):
        for buffer in launch.outputs:
            if buffer in sizes and buffer not in slots:
                place(buffer)
        free += [
            slots[buffer] for buffer in (*launch.inputs, *launch.outputs) if buffer in slots and last_use[buffer] == n
        ]
    # Programs share the device's slots by number, so all of them put their largest first.
    rank = {slot: n for n, slot in enumerate(sorted(range(len(capacities)), key=lambda slot: -capacities[slot]))}
    return {buffer: rank[slot] for buffer, slot in slots.items()}, sorted(capacities, reverse=True)
