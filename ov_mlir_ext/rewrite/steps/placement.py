"""Gives each node a level. The levels go round three sides, and those with any node become the model's steps.

    host 0 ▶ device 1 ▶ control 2 ▶ host 3 ▶ device 4 ▶ …

What doesn't convert runs as early as it can, and the device's nodes as late, beside the readers that they fuse with.
A light node runs on the host if that saves a step: between two of the host's nodes, or behind all heavy work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum

from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.states import StateNodes
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.rewrite.steps.work import fixed_nodes, suits_the_device


class Side(IntEnum):
    HOST = 0
    DEVICE = 1
    CONTROL = 2  # an If or a loop, whose bodies are resident models

    @staticmethod
    def of(level: int) -> Side:
        return Side(level % len(Side))

    def from_level(self, level: int) -> int:
        return level + (self - level) % len(Side)


class Placement:
    """`levels` has the nodes that a call must compute, other than inputs and `fixed` ones.

    `last` is the last level of the device. It writes the model's outputs, unless the host has them.
    """

    def __init__(self, found: Survey, sides: Mapping[int, Side]) -> None:
        self._found, self._types = found, [node.get_type_name() for node in found.nodes]
        self.fixed, self._readers = fixed_nodes(found), defaultdict[int, list[int]](list)
        of_states = {n for x in found.states for n in (x.read, x.gather, x.concat) if n is not None}
        heavy = (n for n, node in enumerate(found.nodes) if n not in self.fixed and suits_the_device(node))
        self._sides = dict.fromkeys([*heavy, *of_states], Side.DEVICE) | dict(sides)
        self._earliest = self._on_their_sides(self._as_early_as_possible())
        self._steps = self._levels_of_the_device()
        self.last, self.levels = self._steps[-1], dict(self._earliest)
        self._owners = {state.assign: self.last for state in found.states}
        while self._delay():
            pass

    def is_input(self, position: int) -> bool:
        return bool(self._types[position] == "Parameter")

    def needs(self, position: int, side: Side) -> list[PortKey]:
        """What the node reads on this side. The device folds arithmetic on shapes, and so needs only its origins."""
        found = self._found
        if side is not Side.DEVICE:
            return found.sources[position]
        is_folded = found.roles[position] is Role.HOST
        own = [(position, n) for n in range(found.nodes[position].get_output_size())]
        return found.ports_behind(own if is_folded else found.sources[position])

    def is_late(self, state: StateNodes) -> bool:
        """Whether its new value comes after the step that first reads it."""
        return self._earliest.get(self._found.sources[state.assign][0][0], 0) > self._owners[state.assign]

    def _as_early_as_possible(self) -> dict[int, int]:
        found, levels = self._found, dict[int, int]()
        for position, sources in enumerate(found.sources):
            if position in self.fixed or self._types[position] in ("Parameter", "Result", "Assign"):
                continue
            level, side = max((levels.get(n, 0) for n, _ in sources), default=0), self._sides.get(position)
            if side is None and found.roles[position] is not Role.HOST and any(self.is_input(n) for n, _ in sources):
                level = max(level, Side.DEVICE)
            if side is None:
                side = Side.HOST if Side.of(level) is Side.HOST else Side.DEVICE
            levels[position] = side.from_level(level)
        return levels

    def _on_their_sides(self, levels: dict[int, int]) -> dict[int, int]:
        """Drops what nothing reads, and gives the device the light nodes that the host needn't run."""
        found, readers, kept = self._found, self._readers, dict[int, int]()
        bound = [levels[n] for n, side in self._sides.items() if side is not Side.HOST and n in levels]
        working = (x for n, x in levels.items() if Side.of(x) is not Side.HOST and found.roles[n] is not Role.HOST)
        last_work = max([min(working, default=len(levels) * len(Side)), *bound])
        for position in reversed(range(len(found.nodes))):
            ports = found.sources[position] if self._types[position] in ("Result", "Assign") else []
            if self._types[position] == "Assign":
                ports = [*ports, *found.ports_behind(ports)]
            if position in levels and (position in readers or self._types[position] == "ReadValue"):
                level, is_light = levels[position], position not in self._sides
                if is_light and level < last_work and all(kept.get(n) != level for n in readers[position]):
                    level = Side.DEVICE.from_level(level)
                kept[position], ports = level, self.needs(position, Side.of(level))
            for source, _ in ports:
                readers[source].append(position)
        return kept

    def _levels_of_the_device(self) -> list[int]:
        own = {n: level for n, level in self._earliest.items() if Side.of(level) is Side.DEVICE}
        steps = {level for n, level in own.items() if self._found.roles[n] is not Role.HOST}
        for position, level in own.items():  # arithmetic on shapes has a step only if another side waits for it
            waiting = (self._earliest[n] for n in self._readers[position] if n in self._earliest)
            end = min(waiting, default=max(steps, default=0) + 1)
            if not any(level <= step < end for step in steps):
                steps.add(level)
        return sorted(steps) or [Side.DEVICE]

    def _latest_for(self, reader: int, is_late: Mapping[int, bool]) -> int:
        if reader not in self.levels:
            return self.last if is_late.get(reader, True) else self._owners[reader]
        return max(step for step in self._steps if step <= self.levels[reader])

    def _delay(self) -> bool:
        """Moves the device's nodes to their first readers. Returns whether that changes a state's step."""
        states = self._found.states
        is_late = {state.assign: self.is_late(state) for state in states}
        for position, level in self._earliest.items():  # readers come first
            if Side.of(level) is Side.DEVICE:
                latest = (self._latest_for(reader, is_late) for reader in self._readers[position])
                self.levels[position] = min(latest, default=self.last)
        for state in states:
            if is_late[state.assign] and (state.concat is not None or state.written):
                raise Refusal(f"the cache {state.name!r} is read before a call of the host, and written after it")
        before, self._owners = self._owners, {state.assign: self.levels[state.read] for state in states}
        return before != self._owners
