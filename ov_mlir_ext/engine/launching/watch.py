"""Reads the notes that a program's kernels take of f16's range, and decides how closely they look in the next call."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ov_mlir_ext.base import settings
from ov_mlir_ext.program import f16_range
from ov_mlir_ext.program.program import Launch


class Scrutiny(NamedTuple):
    """How closely the kernels look: how many warps of each launch take notes, and whether the notes are cleared between
    calls. Clearing takes a launch, so it starts only once it matters: an earlier call's NORMAL flag can mislead only
    beside a SUBNORMAL one.
    """

    samples: tuple[int, ...]
    clears: bool = False


class Watch:
    """Judges a program's notes. `first_notes` has the number of each launch's first note.

    A program that `has_chains` has one more note before those, which a chain sets if it has given up a wait.
    """

    def __init__(self, launches: Sequence[Launch], has_chains: bool) -> None:
        *self.first_notes, count = accumulate((launch.kernel.notes for launch in launches), initial=int(has_chains))
        self.size, self._launches = count * f16_range.NOTE_BYTES, launches
        self.watches_range, self._has_chains, self.trusts_chains = count > has_chains, has_chains, has_chains
        self.scrutiny = Scrutiny((f16_range.FEW_WARPS,) * len(launches))
        self._harmless = b""  # most calls repeat these notes, and comparing is quicker than reading

    def verdict(self, notes: np.ndarray, used: Scrutiny) -> Launch | bool:
        """The launch that has left the range, or else whether the call must be repeated in another way."""
        if (flags := notes.tobytes()) == self._harmless and used is self.scrutiny:
            return False
        if self._has_chains and notes[0]:
            if self.trusts_chains:
                settings.log.warning("a chain of kernels waited for seconds, so this model now launches them singly")
            self.trusts_chains, self.scrutiny = False, self.scrutiny._replace()
            return True
        if overflows := f16_range.overflowed(notes):
            return self._launches[self._launch_at(overflows[0])]
        doubtful = {self._launch_at(note) for note in f16_range.without_normal_values(notes)}
        if proven := [n for n in doubtful if used.samples[n] == f16_range.ALL_WARPS]:
            return self._launches[min(proven)]
        if doubtful or (f16_range.has_subnormal_values(notes) and not used.clears):
            samples = list(self.scrutiny.samples)
            for n in doubtful:
                samples[n] = max(samples[n], next(x for x in f16_range.SAMPLES if x > used.samples[n]))
            self.scrutiny = Scrutiny(tuple(samples), clears=True)
            return True
        self._harmless = flags
        return False

    def _launch_at(self, note: int) -> int:
        return bisect_right(self.first_notes, note) - 1
