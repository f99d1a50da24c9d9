"""Runs a call's launches as phases of a chain. `program/chains.py` describes the table that this fills."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from ctypes import c_size_t
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.launching.arenas import Place, PlacedChain
from ov_mlir_ext.program.chains import COUNTERS, OFFSET_BITS, Field
from ov_mlir_ext.program.f16_range import NOTE_BYTES
from ov_mlir_ext.program.program import Launch, Phase
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.dispatch import Batch, Dispatch, set_argument


class PhaseArgument(NamedTuple):
    """An argument of a phase: one of the kernel's buffers, and a word of the phase's row."""

    chain: LoadedChain
    kernel: cl.Kernel
    buffer: int
    word: tuple[int, int]

    def set(self, place: Place) -> None:
        set_argument(self.kernel, self.buffer, place.memory)
        self.chain.rows[self.word] = self.buffer << OFFSET_BITS | place.offset
        self.chain.edition += 1


class LoadedChain:
    """A chain's kernels with their arguments, and a row for each phase. `edition` counts the changes to those rows."""

    def __init__(self, placed: PlacedChain, device: Device, built: cl.Kernel, table: cl.Buffer) -> None:
        self.form, self.phases, self._placed, self.device = placed.kernel, placed.chain.phases, placed, device
        self.numbers = {phase.plain: n for n, phase in enumerate(self.phases)}
        self._kernels = [device.copy_of(built) for _ in placed.buffers]
        for kernel in self._kernels:
            for position in range(self.form.buffers):
                set_argument(kernel, position, table)
        self.rows, self.edition = np.zeros((len(self.phases), self.form.row_words), np.uint64), 0
        self.rows[:, Field.BODY] = [phase.body for phase in self.phases]

    def kernel_of(self, phase: int) -> cl.Kernel:
        return self._kernels[self._placed.segments[phase]]

    def arguments(
        self, sizes: Mapping[Launch, Place], first_notes: Sequence[int]
    ) -> Iterator[tuple[int, PhaseArgument]]:
        """Sets the arguments that never change, and gives the others with the numbers of their buffers."""
        for n, phase in enumerate(self.phases):
            launch, buffers = phase.launch, self._placed.buffers[self._placed.segments[n]]
            ports = [*launch.inputs, *[None] * bool(launch.sizes), *launch.outputs]
            for word, port in enumerate(ports, len(Field)):
                if port is None:
                    self.rows[n, word] = sizes[phase.plain].offset
                else:
                    yield port, PhaseArgument(self, self.kernel_of(n), buffers[self._placed.homes[port]], (n, word))
            if launch.kernel.notes:
                self.rows[n, len(Field) + len(ports)] = 1 << OFFSET_BITS | first_notes[n] * NOTE_BYTES

    def set_scratch(self, arena: cl.Buffer) -> None:
        for kernel in self._kernels:
            set_argument(kernel, 1, arena)

    def set_samples(self, samples: Sequence[int]) -> None:
        self.rows[:, Field.SAMPLE] = samples
        self.edition += 1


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
        self._stages = np.array([*_stages([chain.phases[n] for n in self._phases], memory_of)])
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

    def table(self, tasks: Sequence[int], of_phase: np.ndarray) -> np.ndarray:
        """The table for a call in which phase n has `tasks[of_phase[n]]` tasks. This also sizes the dispatches."""
        chain, form = self._chain, self._chain.form
        if self._filled_for == (tasks, chain.edition):
            return self._table
        self._filled_for, counts, stages = None, np.array(tasks)[of_phase[self._phases]], self._stages
        ends = np.cumsum(counts)
        tickets = self._table[form.tickets_at : form.rows_at].view(np.uint32)
        tickets[1 : len(ends) + 1], tickets[len(ends) + 1 :] = ends, ends[-1]
        # A stage waits for the one before it, whose counter already holds the tasks of each COUNTERS-th before that.
        in_stages = np.bincount(stages + 1, counts, -(-(stages[-1] + 2) // COUNTERS) * COUNTERS)
        rows = self._table[form.rows_at :].view(np.uint64).reshape(len(ends), -1)
        rows[...] = chain.rows[self._phases]
        rows[:, Field.FIRST_TICKET] = ends - counts
        rows[:, Field.OWN_COUNTER], rows[:, Field.AWAITED_COUNTER] = (stages + 1) % COUNTERS, stages % COUNTERS
        rows[:, Field.AWAITED_COUNT] = in_stages.reshape(-1, COUNTERS).cumsum(0).ravel()[stages]
        first = 0
        for items, end in self._spans:
            items.value, first = (int(ends[end - 1]) - first) * form.group_size, int(ends[end - 1])
        self._filled_for = tasks, chain.edition
        return self._table


def _stages(phases: Sequence[Phase], memory_of: Mapping[int, Hashable]) -> Iterator[int]:
    stage, read, written = 0, set[Hashable](), set[Hashable]()
    for phase in phases:
        reads, writes = ({memory_of.get(n, n) for n in side} for side in (phase.launch.inputs, phase.launch.outputs))
        if reads & written or writes & (read | written):
            stage, read, written = stage + 1, set(), set()
        read |= reads
        written |= writes
        yield stage
