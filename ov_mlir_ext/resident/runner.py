"""Launches one program. Its kernels' arguments are set once, so a new shape only changes the sizes that they read."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from ctypes import c_size_t
from typing import NamedTuple

import pyopencl as cl

from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.program.formulas import formulas_of_shapes
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT, Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ZERO, Expr, ceil_divide, from_atom
from ov_mlir_ext.resident.description import Function, Shape
from ov_mlir_ext.resident.mailbox import LARGEST_INPUT, MOST_INPUTS, Mailbox
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.dispatch import Batch, Dispatch
from ov_mlir_ext.runtime.executable import Data, set_argument
from ov_mlir_ext.runtime.memory_plan import assign_slots

_TYPICAL_SIZE = 64  # of a dynamic dimension, for choosing which buffers share memory


class Plan(NamedTuple):
    """All that follows from a call's shapes. Apart from the results, each list has an expression only once."""

    checks: tuple[int, ...]
    shapes: tuple[Shape, ...]  # of the results
    result_bytes: tuple[int, ...]
    scratch_bytes: tuple[int, ...]
    sizes: tuple[int, ...]
    items: tuple[int, ...]
    index_ranges: tuple[int, ...]


class Runner:
    """All requests share it. Hold the device's lock from `prepare` until the call's last command is enqueued."""

    def __init__(self, function: Function, program: Program, device: Device, weights: Mapping[int, cl.Buffer]) -> None:
        self.function, self.program, self.device, self.weights = function, program, device, weights
        self.launches = [launch for launch in program.launches if launch.groups is not ZERO]
        read = {n for launch in self.launches for n in launch.inputs}
        self.inputs = [(argument, n) for argument, n in function.inputs if argument in read]
        self.owner: object = None  # stands for the states that the kernels point to
        inner = {n for launch in self.launches for n in launch.outputs}.difference(program.outputs)
        typical = SizeValues(dict.fromkeys((source.symbol for source in program.interface.sizes), _TYPICAL_SIZE))
        self._slots, _ = assign_slots(self.launches, {n: program.byte_size(n, typical) for n in inner}, ())
        self._needs = list(dict.fromkeys((slot, self._bytes(n)) for n, slot in self._slots.items()))
        self._size_lists = list(dict.fromkeys(launch.sizes for launch in self.launches if launch.sizes))
        self._items = {_items(launch): c_size_t() for launch in self.launches}
        small = {n: min(int(self._bytes(n).bounds[1]), LARGEST_INPUT) for n, _ in self.inputs if self._may_be_small(n)}
        self.mailbox = Mailbox(device, [*map(len, self._size_lists)], dict([*small.items()][:MOST_INPUTS]))
        ports, sizes = program.interface, [from_atom(source.symbol) for source in program.interface.sizes]
        self._evaluate = formulas_of_shapes(
            [ports.inputs[argument].shape for argument, _ in (*function.inputs, *function.states)],
            [
                [check.holds for check in ports.checks],
                [port.shape for port in ports.outputs],
                [*map(self._bytes, program.outputs)],
                [need for _, need in self._needs],
                [size for sizes in self._size_lists for size in sizes],
                [*self._items],
                [*dict.fromkeys([*program.index_ranges, *sizes])],
            ],
        )
        self._planned: tuple[list[Shape], Plan] | None = None
        self._make_kernels(is_wide=any((extent.constant or 0) > NARROW_INDEX_LIMIT for extent in program.index_ranges))

    def _bytes(self, buffer: int) -> Expr:
        described = self.program.buffers[buffer]
        return ceil_divide(described.elements * max(described.dtype.bits, 8), 8)

    def _may_be_small(self, buffer: int) -> bool:
        return self._bytes(buffer).factor <= LARGEST_INPUT

    def _make_kernels(self, is_wide: bool) -> None:
        device, built = self.device, self.device.build((launch.kernel for launch in self.launches), is_wide)
        size_lists = dict(zip(self._size_lists, self.mailbox.size_lists, strict=True))
        self._uses: dict[int, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._dispatches: list[Dispatch] = []
        for launch in self.launches:
            kernel, first_output = device.copy_of(built[launch.kernel]), len(launch.inputs) + bool(launch.sizes)
            for position, n in (*enumerate(launch.inputs), *enumerate(launch.outputs, first_output)):
                self._uses[n].append((kernel, position))
            if launch.sizes:
                kernel.set_arg(len(launch.inputs), size_lists[launch.sizes])
            self._dispatches.append(
                Dispatch(device.queue, kernel, self._items[_items(launch)], launch.kernel.group_size)
            )
        self._batches: dict[tuple[bool, ...], tuple[list[Launch], Batch]] = {}
        self._lasting: dict[int, cl.Buffer] = {}
        self._rooms, self._scratch_changes = [0] * len(self._needs), -1
        self._prepared: Plan | None = None
        self._is_wide, self.owner = is_wide, None
        for n, buffer in self.weights.items():
            self.point(n, buffer)

    def plan(self, shapes: list[Shape]) -> Plan:
        """`shapes` are those of the function's inputs, and then of its states."""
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

    def prepare(self, plan: Plan) -> None:
        """Gives the intermediate buffers room for this call, and chooses its launches."""
        if plan is self._prepared and self._scratch_changes == self.device.scratch_changes:
            return
        if not self._is_wide and max(plan.index_ranges) > NARROW_INDEX_LIMIT:
            self._make_kernels(is_wide=True)
        if self._scratch_changes != self.device.scratch_changes or any(
            map(operator.gt, plan.scratch_bytes, self._rooms)
        ):
            self._place_in_scratch(plan)
        for items, count in zip(self._items.values(), plan.items, strict=True):
            items.value = count
        if (runs := tuple(map(bool, plan.items))) not in self._batches:
            chosen = [n for n, launch in enumerate(self.launches) if self._items[_items(launch)].value]
            self._batches[runs] = [self.launches[n] for n in chosen], Batch([self._dispatches[n] for n in chosen])
        self._chosen, self._prepared = self._batches[runs], plan

    def _place_in_scratch(self, plan: Plan) -> None:
        sizes: dict[int, int] = defaultdict(int)
        for (slot, _), size in zip(self._needs, plan.scratch_bytes, strict=True):
            sizes[slot] = max(sizes[slot], size)
        scratch = {slot: self.device.scratch(slot, size) for slot, size in sizes.items()}
        for n, slot in self._slots.items():
            self.keep_pointing(n, scratch[slot])
        self._rooms, self._scratch_changes = (
            [scratch[slot].size for slot, _ in self._needs],
            self.device.scratch_changes,
        )

    def point(self, number: int, memory: Data) -> None:
        """Sets a buffer as its kernels' argument. The runner doesn't keep it alive."""
        self._lasting.pop(number, None)
        for kernel, position in self._uses[number]:
            set_argument(kernel, position, memory)

    def keep_pointing(self, number: int, buffer: cl.Buffer) -> None:
        """For memory of the runner's or the device's, which is mostly the same as in the last call."""
        if self._lasting.get(number) is not buffer:
            self.point(number, buffer)
            self._lasting[number] = buffer

    def launch(self) -> Sequence[tuple[Launch, cl.Event]]:
        """On a queue that profiles, it returns the launches with their events."""
        (launches, batch), device = self._chosen, self.device
        if device.is_in_order and not device.has_profiling:
            batch.enqueue()
            return ()
        events = []
        for dispatch in batch.dispatches:
            device.keep_order()
            events.append(dispatch.with_event())
        device.keep_order()
        return [*zip(launches, events, strict=True)] if device.has_profiling else ()


def _items(launch: Launch) -> Expr:
    return launch.groups * launch.kernel.group_size
