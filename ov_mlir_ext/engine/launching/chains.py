"""Runs a call's launches as phases of a chain. `program/chains.py` describes the table that this fills."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from ctypes import c_size_t
from itertools import compress, groupby, islice
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.launching.arenas import Place, PlacedChain, Placement
from ov_mlir_ext.program.chains import COUNTERS, OFFSET_BITS, Field
from ov_mlir_ext.program.f16_range import NOTE_BYTES
from ov_mlir_ext.program.program import Chain, Launch, Phase
from ov_mlir_ext.program.symbolic import Expr
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.dispatch import Batch, Dispatch, set_argument


class Chains:
    """A program's chains. The launcher computes their `tasks` for each call.

    `slots` has the scratch slot of each intermediate buffer.
    """

    def __init__(self, placement: Placement, slots: Mapping[int, int]) -> None:
        self._placement, self._loaded, program = placement, list[LoadedChain](), placement.program
        self.phases = [phase.launch for chain in program.chains for phase in chain.phases]
        self.tasks = list(dict.fromkeys(phase.groups for phase in self.phases))
        self.table_bytes = max((chain.kernel.table_bytes for chain in program.chains), default=0)
        self._memory_of = {**placement.homes, **{n: ("slot", slot) for n, slot in slots.items()}}

    def load(
        self, table: cl.Buffer, sizes: Mapping[tuple[Expr, ...], Place], first_notes: Sequence[int], is_wide: bool
    ) -> Iterator[tuple[int, PhaseArgument]]:
        """Makes new kernels, and gives the arguments that are left to set, with the numbers of their buffers."""
        device, notes, self._loaded = self._placement.device, iter(first_notes), []
        for placed in self._placement.chains:
            (built,) = device.build([placed.kernel], is_wide).values()
            self._loaded.append(chain := LoadedChain(placed, device, built, table, self.tasks))
            yield from chain.arguments(self._placement.homes, sizes, notes)

    def set_scratch(self, arena: cl.Buffer) -> None:
        for kernel in (kernel for chain in self._loaded for kernel in chain.kernels):
            set_argument(kernel, 1, arena)

    def set_samples(self, samples: Sequence[int]) -> None:
        """Takes one for each of `phases`."""
        left = iter(samples)
        for chain in self._loaded:
            chain.rows[:, Field.SAMPLE] = [*islice(left, len(chain.phases))]
            chain.edition += 1

    def call_for(
        self, running: Sequence[tuple[Launch, Dispatch]], tasks: Sequence[int], pays: Sequence[int]
    ) -> ChainedCall | None:
        """The call through the chain that has most of these launches, if that is worth it."""
        covered = {
            chain: sum(launch in chain.numbers for launch, _ in running) for chain in compress(self._loaded, pays)
        }
        suited = [x for x, count in covered.items() if (count if x.takes_turns else Chain.suits(count, len(running)))]
        if (chain := max(suited, key=covered.__getitem__, default=None)) is None:
            return None
        steps = (chain.numbers.get(pair[0], pair) for pair in running)
        with_work = [step for step in steps if not isinstance(step, int) or tasks[chain.tasks_of[step]]]
        return ChainedCall(chain, with_work, self._memory_of)


class PhaseArgument(NamedTuple):
    """An argument of a phase: one of the kernel's buffers, and a word of the phase's row."""

    chain: LoadedChain
    kernel: cl.Kernel
    buffer: int
    word: tuple[int, int]

    def set(self, place: Place) -> None:
        set_argument(self.kernel, self.buffer, place.memory)
        if self.chain.rows.item(self.word) != (word := self.buffer << OFFSET_BITS | place.offset):
            self.chain.edition += 1
            self.chain.rows[self.word] = word


class LoadedChain:
    """A chain's kernels with their arguments, and a row for each phase. `edition` counts the changes to those rows."""

    def __init__(
        self, placed: PlacedChain, device: Device, built: cl.Kernel, table: cl.Buffer, tasks: list[Expr]
    ) -> None:
        self.form, self.phases, self._placed, self.device = placed.kernel, placed.chain.phases, placed, device
        self.numbers = {phase.plain: n for n, phase in enumerate(self.phases)}
        self.takes_turns = placed.chain.takes_turns
        self.kernels = [device.copy_of(built) for _ in placed.buffers]
        for kernel in self.kernels:
            for position in range(self.form.buffers):
                set_argument(kernel, position, table)
        self.tasks_of = np.array([tasks.index(phase.launch.groups) for phase in self.phases])
        self.rows, self.edition = np.zeros((len(self.phases), self.form.row_words), np.uint64), 0
        self.rows[:, Field.BODY] = [phase.body for phase in self.phases]

    def kernel_of(self, phase: int) -> cl.Kernel:
        return self.kernels[self._placed.segments[phase]]

    def arguments(
        self, homes: Mapping[int, Hashable], sizes: Mapping[tuple[Expr, ...], Place], first_notes: Iterator[int]
    ) -> Iterator[tuple[int, PhaseArgument]]:
        for n, (phase, first_note) in enumerate(zip(self.phases, first_notes, strict=False)):
            launch, buffers = phase.launch, self._placed.buffers[self._placed.segments[n]]
            ports = [*launch.inputs, *[None] * bool(launch.sizes), *launch.outputs]
            for word, port in enumerate(ports, len(Field)):
                if port is None:
                    self.rows[n, word] = sizes[launch.sizes].offset
                else:
                    yield port, PhaseArgument(self, self.kernel_of(n), buffers[homes[port]], (n, word))
            if launch.kernel.notes:
                self.rows[n, len(Field) + len(ports)] = 1 << OFFSET_BITS | first_note * NOTE_BYTES


class ChainedCall:
    """The dispatches for one set of running launches, and the table that goes with them.

    Launches that are no phases lie between those of the chain. Its tickets simply go on from one launch to the next,
    so a profile can also give each phase a launch of its own.

    `memory_of` names the memory behind each buffer. Phases that don't meet in any form a stage, and run side by side.
    """

    def __init__(
        self, chain: LoadedChain, steps: Sequence[int | tuple[Launch, Dispatch]], memory_of: Mapping[int, Hashable]
    ) -> None:
        self._chain, device = chain, chain.device
        self._phases = [step for step in steps if isinstance(step, int)]
        phases = [chain.phases[n] for n in self._phases]
        # A phase that takes turns counts its own tasks, so it shares its counter with no other.
        self._stages = np.array(range(len(phases)) if chain.takes_turns else [*_stages(phases, memory_of)])
        self._spans: list[tuple[c_size_t, int]] = []  # each dispatch's work-items, and the end of its phases
        self.launches, dispatches, end = list[Launch](), list[Dispatch](), 0

        def launch_of(place: int) -> Hashable:
            step = steps[place]
            return chain.kernel_of(step) if isinstance(step, int) and not device.has_profiling else place

        for _, places in groupby(range(len(steps)), launch_of):
            *others, last = (steps[place] for place in places)
            if isinstance(last, int):
                self._spans.append((items := c_size_t(), end := end + len(others) + 1))
                dispatch = Dispatch(device.queue, chain.kernel_of(last), items, chain.form.group_size)
                last = chain.phases[last].launch, dispatch
            self.launches.append(last[0])
            dispatches.append(last[1])
        self.batch = Batch(dispatches)
        self._table = np.zeros(chain.form.rows_at + chain.rows[self._phases].nbytes, np.uint8)
        self._filled_for: tuple[Sequence[int], int] | None = None

    def table(self, tasks: Sequence[int]) -> np.ndarray:
        """The table for a call with these values of `Chains.tasks`. This also sizes the dispatches."""
        chain, form = self._chain, self._chain.form
        if self._filled_for == (tasks, chain.edition):
            return self._table
        self._filled_for, counts, stages = None, np.array(tasks)[chain.tasks_of[self._phases]], self._stages
        ends = np.cumsum(counts)
        tickets = self._table[form.tickets_at : form.rows_at].view(np.uint32)
        tickets[1 : len(ends) + 1], tickets[len(ends) + 1 :] = ends, ends[-1]
        # A stage waits for the one before it, whose counter already holds the tasks of each COUNTERS-th before that.
        in_stages = np.bincount(stages + 1, counts, -(-(stages[-1] + 2) // COUNTERS) * COUNTERS)
        rows = self._table[form.rows_at :].view(np.uint64).reshape(len(ends), -1)
        rows[...] = chain.rows[self._phases]
        rows[:, Field.FIRST_TICKET] = ends - counts
        rows[:, Field.OWN_COUNTER], rows[:, Field.AWAITED_COUNTER] = (stages + 1) % COUNTERS, stages % COUNTERS
        counted = in_stages.reshape(-1, COUNTERS).cumsum(0).ravel()
        rows[:, Field.AWAITED_COUNT], rows[:, Field.OWN_COUNT_BEFORE] = counted[stages], counted[stages + 1] - counts
        first = 0
        for items, end in self._spans:
            items.value, first = (int(ends[end - 1]) - first) * form.group_size, int(ends[end - 1])
        self._filled_for = tasks, chain.edition
        return self._table


def _stages(phases: Sequence[Phase], memory_of: Mapping[int, Hashable]) -> Iterator[int]:
    stage, read, written = 0, set[Hashable](), set[Hashable]()
    for phase in phases:
        reads, writes = ({memory_of[n] for n in side} for side in (phase.launch.inputs, phase.launch.outputs))
        if reads & written or writes & (read | written):
            stage, read, written = stage + 1, set(), set()
        read |= reads
        written |= writes
        yield stage
