"""Plans what one call does to the states: which rows beams reorder, where results go, and the values afterwards."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.engine.launching.runner import Plan, Runner
from ov_mlir_ext.engine.slots import Input
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.engine.states import rows
from ov_mlir_ext.engine.states.values import Snapshot, States
from ov_mlir_ext.program.states import State, Update
from ov_mlir_ext.program.tensor_type import Dims

_MOST_DROPPED = 4  # positions in a buffer, for each one that the window keeps
Orders = Mapping[int, list[int]]  # for each cache whose rows change in a call, the old row behind each new one


class StateUpdates:
    """Sorts a model's states by how they are updated. The dicts give each state's result in the step function."""

    def __init__(self, spec: ModelSpec, records: Sequence[State]) -> None:
        written = {n: state.result for n, state in enumerate(records) if state.result is not None}
        self._caches = {n: result for n, result in written.items() if records[n].is_in_place}
        self._windows = {n: result for n, result in written.items() if records[n].update is Update.WINDOW}
        self._replaced = {n: result for n, result in written.items() if not records[n].is_in_place}
        self._read = [n for _, n in spec.step.states]
        self.without_start = set(range(len(records))).difference(*(start.writes for start in spec.starts))
        self._beams: dict[int, list[int]] = defaultdict(list)
        for n, state in enumerate(records):
            if state.beams is not None:
                self._beams[state.beams].append(n)

    def orders(self, before: Snapshot, inputs: Sequence[Input]) -> Orders:
        found: dict[int, list[int]] = {}
        for number, caches in self._beams.items():
            order = inputs[number].on_host().tolist()
            count, is_in_order = len(order), order == list(range(len(order)))
            by_rows: dict[int, list[int]] = {}
            for n in () if is_in_order and before.rows == count else caches:
                value = before.values[n]
                if is_in_order and value.shape[0] == count:
                    continue
                if rows.has_no_positions(value):
                    found[n] = order
                    continue
                if (held := value.shape[0]) not in by_rows:
                    if not all(-held <= row < held for row in order):
                        raise RunError(f"{inputs[number].port.label} is {order}, but the cache has only {held} rows")
                    by_rows[held] = [row % held for row in order]
                found[n] = by_rows[held]
        return found

    def sizes(self, before: Snapshot, orders: Orders) -> tuple[list[Dims], Dims]:
        """The shapes of the states as the step reads them, and the positions that each window has dropped."""
        shapes = before.shapes
        if orders:
            shapes = [(len(orders[n]), *shape[1:]) if n in orders else shape for n, shape in enumerate(shapes)]
        return [*map(shapes.__getitem__, self._read)], tuple(map(before.dropped.__getitem__, self._windows))

    def compact_windows(self, states: States, plan: Plan) -> bool:
        """Moves windows to the start of new buffers. If any moves, the plan is out of date.

        One moves when it has slid to the end of its buffer, or to give back the room that a long prompt took.
        """
        before = states.now
        for n, result in self._windows.items():
            size, room, dropped = plan.result_bytes[result], before.rooms[n], before.dropped[n]
            is_wasteful = dropped > _MOST_DROPPED * before.shapes[n][states.records[n].axis or 0]
            if dropped and (size > room or is_wasteful):
                states.compact(n, size)
        return states.now is not before

    def place(self, states: States, runner: Runner, plan: Plan, orders: Orders) -> Snapshot:
        """Makes room for the new values, and reorders the old ones. Returns those as the kernels will read them."""
        sizes, caches = plan.result_bytes, self._caches
        needs, rooms = map(sizes.__getitem__, caches.values()), map(states.now.rooms.__getitem__, caches)
        for n, result in caches.items() if states.now.has_fresh or any(map(operator.gt, needs, rooms)) else ():
            if not (n in orders and rows.moves_to_a_new_buffer(states.values[n], orders[n])):
                states.make_room(n, sizes[result])
        if [*map(sizes.__getitem__, self._replaced.values())] != [*map(states.now.spares.__getitem__, self._replaced)]:
            for n, result in self._replaced.items():
                states.make_spare(n, sizes[result])
        during = states.now
        if orders:
            during = Snapshot(rows.reordered(states, orders, {n: sizes[result] for n, result in caches.items()}))
        self.point(runner, during)
        return during

    def point(self, runner: Runner, during: Snapshot) -> None:
        """Makes these states the kernels' arguments."""
        if runner.owner != during.buffers:
            runner.owner, values, outputs = None, during.values, runner.program.outputs
            read = [*runner.function.states, *((outputs[result], n) for n, result in self._caches.items())]
            spares = ((outputs[result], values[n].spare) for n, result in self._replaced.items())
            for number, buffer in (*((number, values[n].buffer) for number, n in read), *spares):
                assert buffer is not None
                runner.keep_pointing(number, buffer)
            runner.owner = during.buffers

    def after(self, during: Snapshot, plan: Plan) -> Snapshot:
        """The states once the step has run."""
        shapes, dropped = during.shapes.copy(), during.dropped.copy()
        for n, result in self._caches.items():
            shapes[n] = plan.shapes[result]
        for n, drop in zip(self._windows, plan.drops, strict=True):
            dropped[n] = dropped[n] + drop if all(shapes[n]) else 0
        is_steady = not (during.has_fresh or (self._windows and during.has_shared_rows))
        if is_steady and not self._replaced:
            return during.grown_to(shapes, dropped)
        is_steady = is_steady and all(shapes[n] == plan.shapes[result] for n, result in self._replaced.items())
        if is_steady and during.turns:
            return during.swapped(shapes, dropped)
        values = [x._replace(shape=shape, is_fresh=False) for x, shape in zip(during.values, shapes, strict=True)]
        for n in self._windows:
            values[n] = values[n].cut_to(shapes[n], dropped[n])
        for n, result in self._replaced.items():
            value, spare = values[n], values[n].spare
            assert spare is not None
            values[n] = value.in_buffer(spare)._replace(shape=plan.shapes[result], spare=value.buffer, common=None)
        after = Snapshot(values)
        if is_steady and all(during.values[n].common is None for n in self._replaced):
            after.turns = Snapshot(values).filled(), Snapshot(during.values).filled()
        return after
