"""The kernel of a chain, and the table that tells it what to run. The compiler and the engine share these.

A chain runs dependent kernels, its phases, in one launch. Each work-group takes a ticket, which names one task of one
phase. It loads its weights, waits until the phases before have finished, computes, and counts itself. Whoever it waits
for holds an earlier ticket and so is running: no work-group needs another to become resident.

The table lies at the start of the kernel's first buffer, and each call brings a fresh one:

    [ the next ticket | COUNTERS counts of finished tasks | each phase's first ticket, u32 | a row for each phase, u64 ]

A row has the fields of `Field`, and then the place of each of the phase's arguments.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from ov_mlir_ext.program.kernel import Kernel, port_macros

COUNTERS = 8  # used in turn, so that those who wait seldom poll one that is being counted up
COUNTER_BYTES = 128  # a cache line each
OFFSET_BITS = 56  # of a place. Those above them number its buffer.
MOST_BUFFERS = 96  # OpenCL promises a kernel 128
MOST_ARGUMENTS = 32  # of a phase
MOST_TICKETS = 2**30  # a counter's top bit tells of a wait that was given up


class Field(IntEnum):
    BODY = 0
    FIRST_TICKET = 1
    OWN_COUNTER = 2
    AWAITED_COUNTER = 3
    AWAITED_COUNT = 4
    SAMPLE = 5  # for the notes of f16's range
    OWN_COUNT_BEFORE = 6  # for a phase whose tasks take turns


@dataclass(frozen=True)
class ChainKernel(Kernel):
    """A kernel whose `body` has a case for each kind of phase.

    Its table has room for `phases`, each with up to `arguments`. Its first buffer holds that table, and the second
    starts with the note in which it reports a wait that it gave up.
    """

    phases: int = 0
    arguments: int = 0
    buffers: int = 2

    @property
    def row_words(self) -> int:
        return len(Field) + self.arguments

    @property
    def tickets_at(self) -> int:
        return (1 + COUNTERS) * COUNTER_BYTES

    @property
    def rows_at(self) -> int:
        return self.tickets_at + (self.phases + 2) // 2 * 8

    @property
    def table_bytes(self) -> int:
        return self.rows_at + self.phases * self.row_words * 8

    @cached_property
    def source(self) -> str:
        numbers = {f"FIELD_{field.name}": int(field) for field in Field} | {"FIELDS": len(Field)}
        numbers |= {"COUNTERS": COUNTERS, "COUNTER_BYTES": COUNTER_BYTES, "OFFSET_BITS": OFFSET_BITS}
        numbers |= {"GROUP_SIZE": self.group_size, "PHASES": self.phases, "ROW_WORDS": self.row_words}
        numbers |= {"TICKETS_AT": self.tickets_at, "ROWS_AT": self.rows_at}
        layout = "".join(f"#define MLIR_{name} {number}\n" for name, number in numbers.items())
        cases = " ".join(f"case {n}: to = buffer{n}; break;" for n in range(1, self.buffers))
        layout += f"#define MLIR_FIND_BUFFER(to, number) switch (number) {{ {cases} default: to = buffer0; }}\n"
        parameters = ",\n    ".join(f"__global char* buffer{n}" for n in range(self.buffers))
        signature = f"__kernel {self.attributes}\nvoid {self.kind}(\n    {parameters})"
        return f"{layout}{self.prelude}\n{port_macros(self.arguments)}\n{signature} {{\n{self.body}}}\n"
