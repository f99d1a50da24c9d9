"""Launches one program. Its kernels' arguments are set once, so a new shape only changes the sizes that they read."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_size_t
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.engine.launching.arenas import Place, Placement, padded, starts_of
from ov_mlir_ext.engine.launching.chains import Chains, PhaseArgument
from ov_mlir_ext.engine.launching.staging import StagingBuffer
from ov_mlir_ext.engine.launching.watch import Scrutiny, Watch
from ov_mlir_ext.engine.launching.weights import Weights
from ov_mlir_ext.program.f16_range import NOTE_BYTES
from ov_mlir_ext.program.formulas import formulas_of_shapes
from ov_mlir_ext.program.kernel import ARENA_UNIT
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Launch
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.states import dropped_of
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, Expr, expr, from_atom
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import DeviceMemory
from ov_mlir_ext.runtime.dispatch import Batch, Dispatch, set_argument, set_number
from ov_mlir_ext.runtime.memory_plan import assign_slots
from ov_mlir_ext.runtime.scratch import DeviceBuffer

_TYPICAL_SIZE = 64  # of a dynamic dimension, for choosing which buffers share memory
_ZERO = np.zeros(NOTE_BYTES, np.uint8)
_LEAST_HEADROOM = 1.125  # of the scratch arena, so that a growing KV cache seldom moves the tensors in it


class Plan(NamedTuple):
    """All that follows from a call's shapes. Apart from the results, each list has an expression only once."""

    checks: tuple[int, ...]
    shapes: tuple[Dims, ...]  # of the results
    result_bytes: tuple[int, ...]
    scratch_bytes: tuple[int, ...]
    sizes: tuple[int, ...]
    items: tuple[int, ...]
    tasks: tuple[int, ...]  # of the chains' phases
    pays: tuple[int, ...]  # for each chain
    index_ranges: tuple[int, ...]
    drops: tuple[int, ...]  # of the windows


class _Dispatches(NamedTuple):
    """What a call enqueues, with a launch that stands for each dispatch. A chain needs a `table`, for its tasks."""

    launches: list[Launch]
    batch: Batch
    table: Callable[[Sequence[int]], np.ndarray] | None = None


class _Argument(NamedTuple):
    """A kernel's argument. If it is an offset, `arena` is the position of the buffer that it counts from."""

    kernel: cl.Kernel
    position: int
    arena: int | None

    def set(self, place: Place) -> None:
        set_argument(self.kernel, self.position if self.arena is None else self.arena, place.memory)
        if self.arena is not None:
            set_number(self.kernel, self.position, place.offset // ARENA_UNIT)


class Runner:
    """Launches one program, for all instances of a model.

    Hold the device's lock from `prepare` until `release`, and enqueue the call in between. The notes of f16's range lie
    at the start of the scratch memory, which nearly every kernel gets anyway.
    """

    def __init__(self, placement: Placement, weights: Weights) -> None:
        function, program, device = placement.function, placement.program, placement.device
        self.function, self.program, self.device = function, program, device
        self._placement, self.launches, self.inputs, self.weights = (
            placement,
            placement.launches,
            placement.inputs,
            weights,
        )
        self.owner: object = None  # stands for the states that the kernels point to
        typical = SizeValues(dict.fromkeys((source.symbol for source in program.interface.sizes), _TYPICAL_SIZE))
        slots, _ = assign_slots(self.launches, {n: program.byte_size(n, typical) for n in placement.inner}, ())
        self._chains = Chains(placement, slots)
        self.watch = Watch([*self.launches, *self._chains.phases], has_chains=bool(program.chains))
        self._slots = {n: slot + bool(self.watch.size) for n, slot in slots.items()}
        self._needs = [(0, expr(self.watch.size))] * bool(self.watch.size)
        self._needs += dict.fromkeys((slot, placement.bytes_of(n)) for n, slot in self._slots.items())
        self._held = list[DeviceBuffer]()
        self._size_lists = list(dict.fromkeys(launch.sizes for launch in self.launches if launch.sizes))
        self._items = {_items(launch): c_size_t() for launch in self.launches}
        lengths = [*map(len, self._size_lists)]
        self.staging = StagingBuffer(device, lengths, placement.small_inputs, self._chains.table_bytes)
        ports, sizes = program.interface, [from_atom(source.symbol) for source in program.interface.sizes]
        self._evaluate = formulas_of_shapes(
            [
                *(ports.inputs[argument].shape for argument, _ in (*function.inputs, *function.states)),
                tuple(map(dropped_of, program.windows)),
            ],
            [
                [check.holds for check in ports.checks],
                [port.shape for port in ports.outputs],
                [*map(placement.bytes_of, program.outputs)],
                [need for _, need in self._needs],
                [size for sizes in self._size_lists for size in sizes],
                [*self._items],
                self._chains.tasks,
                [chain.pays for chain in program.chains],
                [*dict.fromkeys([*program.index_ranges, *sizes])],
                program.drops,
            ],
        )
        self._planned: tuple[list[Dims], Plan] | None = None
        self._is_wide = any((extent.constant or 0) > NARROW_INDEX_LIMIT for extent in program.index_ranges)
        self._packs_scratch = True
        self._make_kernels()
        self._is_in_a_call = False

    def _make_kernels(self) -> None:
        device, forms = (
            self.device,
            [self._placement.kernel_of(launch, self._packs_scratch) for launch in self.launches],
        )
        built, size_lists = (
            device.build(forms, self._is_wide),
            dict(zip(self._size_lists, self.staging.size_lists, strict=True)),
        )
        self._uses: dict[int, list[_Argument | PhaseArgument]] = defaultdict(list)
        self._dispatches: list[Dispatch] = []
        self._takers_of_notes: dict[int, _Argument] = {}
        self._scrutiny: Scrutiny | None = None
        for number, (launch, form) in enumerate(zip(self.launches, forms, strict=True)):
            kernel = device.copy_of(built[form])
            arguments = [
                _Argument(kernel, n, None if arena is None else len(form.arenas) + bool(form.notes) + arena)
                for n, arena in enumerate(form.arenas)
            ]
            if form.notes:
                self._takers_of_notes[number] = notes = arguments.pop()
                set_number(kernel, notes.position, self.watch.first_notes[number])
            if launch.sizes:
                arguments.pop(len(launch.inputs)).set(size_lists[launch.sizes])
            for n, argument in zip((*launch.inputs, *launch.outputs), arguments, strict=True):
                self._uses[n].append(argument)
            self._dispatches.append(
                Dispatch(device.queue, kernel, self._items[_items(launch)], launch.kernel.group_size)
            )
        if self._packs_scratch:
            first_notes = self.watch.first_notes[len(self.launches) :]
            for n, own in self._chains.load(self.staging.buffer, size_lists, first_notes, self._is_wide):
                self._uses[n].append(own)
        self._batches: dict[tuple[bool, ...], _Dispatches] = {}
        self._lasting: dict[int, object] = {}
        self._rooms, self._scratch = [-1] * len(self._needs), list[weakref.ref[DeviceBuffer]]()
        self._prepared: tuple[Plan, bool] | None = None
        self.owner = None
        for n, place in self.weights.places.items():
            self.point(n, *place)

    def plan(self, shapes: list[Dims]) -> Plan:
        """Computes all sizes of a call.

        `shapes` are those of the inputs and the states, and last the positions that each window has dropped.
        """
        if (planned := self._planned) and planned[0] == shapes:
            return planned[1]
        values = self._evaluate(shapes)
        if values is None:
            raise RunError("a state no longer has the shape that the model declares")
        plan = Plan(*values)
        if not all(plan.checks):
            raise RunError(self.program.interface.checks[plan.checks.index(0)].message)
        if max(plan.sizes, default=0) > LARGEST_SIZE:
            raise RunError(f"a dynamic dimension may be at most {LARGEST_SIZE}")
        self._planned = shapes, plan
        return plan

    def prepare(self, plan: Plan, may_chain: bool) -> None:
        """Gives the intermediate buffers room for this call, and chooses its launches.

        Only a call whose notes the host will read `may_chain`.
        """
        was_abandoned, self._is_in_a_call = self._is_in_a_call, True
        if was_abandoned:  # by an error or by Ctrl-C, so any argument may be half set
            self._make_kernels()
        self._held = [*filter(None, map(operator.call, self._scratch))]
        wanted = plan, may_chain and self.watch.trusts_chains
        if wanted != self._prepared or len(self._held) < len(self._scratch):
            self._fit(*wanted)
        if self.watch.size:
            self._prepare_notes()
        if self._held:
            self._held[0].prepared_for = None

    def _prepare_notes(self) -> None:
        if self._scrutiny is not (wanted := self.watch.scrutiny):
            for number, (kernel, position, _) in self._takers_of_notes.items():
                set_number(kernel, position + 1, wanted.samples[number])
            self._chains.set_samples(wanted.samples[len(self.launches) :])
            self._scrutiny = wanted
        if self._held[0].prepared_for is not wanted:
            self._clear_notes()

    def _fit(self, plan: Plan, may_chain: bool) -> None:
        if not self._is_wide and max(plan.index_ranges, default=0) > NARROW_INDEX_LIMIT:
            self._is_wide = True
            self._make_kernels()
        if len(self._held) < len(self._scratch) or any(map(operator.gt, plan.scratch_bytes, self._rooms)):
            self._place_in_scratch(plan)
        for items, count in zip(self._items.values(), plan.items, strict=True):
            items.value = count
        if (runs := (*map(bool, plan.items + plan.tasks + plan.pays), may_chain)) not in self._batches:
            self._batches[runs] = self._dispatches_for(plan, may_chain)
        self.chosen, self._prepared = self._batches[runs], (plan, may_chain)

    def _dispatches_for(self, plan: Plan, may_chain: bool) -> _Dispatches:
        running = [
            pair for pair in zip(self.launches, self._dispatches, strict=True) if self._items[_items(pair[0])].value
        ]
        if may_chain and self._packs_scratch and (call := self._chains.call_for(running, plan.tasks, plan.pays)):
            return _Dispatches(call.launches, call.batch, call.table)
        return _Dispatches([launch for launch, _ in running], Batch([dispatch for _, dispatch in running]))

    @property
    def takes_notes(self) -> bool:
        """Whether the prepared call does."""
        return self.watch.watches_range or self.chosen.table is not None

    def _place_in_scratch(self, plan: Plan) -> None:
        device, needs = self.device, [0] * len({slot for slot, _ in self._needs})
        for (slot, _), size in zip(self._needs, plan.scratch_bytes, strict=True):
            needs[slot] = max(needs[slot], padded(size))
        if self._packs_scratch and sum(needs) > device.largest_buffer:
            self._packs_scratch = False
            self._make_kernels()
        if self._packs_scratch:
            wanted = sum(needs) * (_LEAST_HEADROOM if self.program.interface.sizes else 1)
            self._held = [arena := device.scratch.take(0, min(int(wanted), device.largest_buffer), self)]
            rooms = _shared_out(arena.size, needs)
            places = [(arena, start) for start in starts_of(rooms)]
        else:
            self._held = [device.scratch.take(slot, size, self) for slot, size in enumerate(needs)]
            places, rooms = [(buffer, 0) for buffer in self._held], [buffer.size for buffer in self._held]
        for n, slot in self._slots.items():
            self.keep_pointing(n, *places[slot])
        for kernel, _, position in self._takers_of_notes.values():
            assert position is not None
            set_argument(kernel, position, self._held[0])
        if self._held:
            self._chains.set_scratch(self._held[0])
        self._rooms, self._scratch = [rooms[slot] for slot, _ in self._needs], [*map(weakref.ref, self._held)]

    def _clear_notes(self) -> None:
        self.device.keep_order()
        cl.enqueue_fill_buffer(self.device.queue, self._held[0], _ZERO, 0, self.watch.size)

    def fetch_notes(self, into: np.ndarray) -> tuple[cl.Event, Scrutiny]:
        """Starts the copy of the range notes to the host, after `launch`.

        Also returns how closely the kernels looked.
        """
        assert self._scrutiny is not None
        return cl.enqueue_copy(self.device.queue, into, self._held[0], is_blocking=False), self._scrutiny

    def release(self) -> None:
        """Readies the notes for the next call now, behind all that this call waits for."""
        if self._scrutiny is not None:
            if self._scrutiny.clears:
                self._clear_notes()
            self._held[0].prepared_for = self._scrutiny
        self._held, self._is_in_a_call = [], False

    def point(self, number: int, memory: DeviceMemory, offset: int = 0) -> None:
        """Sets a buffer as its kernels' argument. The runner doesn't keep it alive."""
        self._lasting.pop(number, None)
        place = Place(memory, offset)
        for argument in self._uses[number]:
            argument.set(place)

    def keep_pointing(self, number: int, memory: DeviceBuffer, offset: int = 0) -> None:
        """Sets a buffer as its kernels' argument, unless it is the same as in the last call."""
        if self._lasting.get(number) != (key := (weakref.ref(memory), offset)):
            self.point(number, memory, offset)
            self._lasting[number] = key

    def point_at_tensor(self, number: int, memory: DeviceMemory, version: object) -> None:
        """Sets a caller's device memory as an argument, unless `version` is the same as in the last call.

        The runner mustn't keep the memory alive.
        """
        if self._lasting.get(number) is not version:
            self.point(number, memory)
            self._lasting[number] = version

    def launch(self, ends_the_call: bool = False) -> Sequence[tuple[Launch, cl.Event]]:
        """Enqueues the chosen launches, and returns those that have an event, with it.

        On a queue that profiles, all have. Otherwise only the one that `ends_the_call` has, since events cost time.
        """
        (launches, batch, _), device = self.chosen, self.device
        if device.is_in_order and not device.has_profiling:
            if not (ends_the_call and launches):
                batch.enqueue()
                return ()
            batch.all_but_the_last.enqueue()
            return [(launches[-1], batch.dispatches[-1].with_event())]
        events = []
        for dispatch in batch.dispatches:
            device.keep_order()
            events.append(dispatch.with_event())
        device.keep_order()
        return [*zip(launches, events, strict=True)] if device.has_profiling else ()


def _items(launch: Launch) -> Expr:
    return launch.groups * launch.kernel.group_size


def _shared_out(room: int, needs: Sequence[int]) -> list[int]:
    """Divides an arena among its slots.

    Half of the spare room goes to all alike, since a small tensor may be the one that grows.
    """
    total = sum(needs)
    spare = (room - total) // ARENA_UNIT // 2
    return [need + (spare * need // total + spare // len(needs)) * ARENA_UNIT for need in needs]
