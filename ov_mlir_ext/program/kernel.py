"""A kernel's OpenCL C, and the signature that the engine gives it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import NOTE_BYTES

C_STORAGE = {
    DType.F32: "float",
    DType.F16: "ushort",
    DType.BF16: "ushort",
    DType.I8: "char",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long",
}
ARENA_UNIT = 256  # bytes


@dataclass(frozen=True)
class Kernel:
    """An OpenCL C kernel without its signature, since each launcher declares the arguments differently.

    The body reads `in0`, `in1`, … and writes `out`, and `out1`, … if it has `more_outputs`. It expects the macros
    `inN_ALIGNED` (to a vector) and `inN_ON_A_LINE` (of 64 bytes), the same for `out`, and `inN_HALF` for a float input.
    `variants` describes the ways to schedule it, the default first. It `is_narrow` if it multiplies in 16 bits.

    `arenas` may give each input and output the number of a larger buffer that holds it. Its argument is then an offset,
    counted in `ARENA_UNIT`, and those buffers are the last arguments.

    A kernel that takes `notes` of f16's range has two more arguments behind the outputs: the notes, whose offset in an
    arena counts notes, and the size of their `sample`.
    """

    kind: str
    inputs: tuple[DType, ...]
    output: DType
    group_size: int
    prelude: str
    body: str
    options: str
    sub_group_size: int | None = None
    variants: tuple[str, ...] = ()
    is_narrow: bool = False
    register_limit: int | None = None  # `options` has it too
    more_outputs: tuple[DType, ...] = ()
    arenas: tuple[int | None, ...] = ()
    notes: int = 0
    features: frozenset[str] = frozenset()  # that the self-check must have passed

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.options}\n{self.source}".encode()).hexdigest()

    @property
    def attributes(self) -> str:
        if self.register_limit:
            return ""  # given the group's size, NVIDIA's assembler would ignore the limit
        sub_group = f" __attribute__((intel_reqd_sub_group_size({self.sub_group_size})))" if self.sub_group_size else ""
        return f"__attribute__((reqd_work_group_size({self.group_size}, 1, 1))){sub_group}"

    @property
    def ports(self) -> list[tuple[str, str]]:
        """The name and the C type of each of the body's buffers."""
        ports = [(f"in{n}", "const ", dtype) for n, dtype in enumerate(self.inputs)]
        ports += [(f"out{n or ''}", "", dtype) for n, dtype in enumerate((self.output, *self.more_outputs))]
        ports += [("notes", "", DType.I8)] * bool(self.notes)
        return [(name, f"__global {access}{C_STORAGE[dtype]}*") for name, access, dtype in ports]

    @cached_property
    def source(self) -> str:
        """A complete program for buffers that hold just what `inputs` says."""
        return self.head + self.definition(self.kind)

    @cached_property
    def head(self) -> str:
        """The part of `source` that kernels in one program can share."""
        flag = "MLIR_HAS_ARENAS"
        is_flagged = flag in self.prelude and any(arena is not None for arena in self.arenas)
        return f"#define {flag}\n" * is_flagged + self.prelude

    def definition(self, function: str) -> str:
        parameters, arenas, pointers = [], {}, ""
        for (name, type_), arena in zip_longest(self.ports, self.arenas):
            parameters.append(f"{type_} restrict {name}" if arena is None else f"uint {name}_at")
            if arena is not None:
                arenas[arena] = f"__global {'const ' * name.startswith('in')}char* restrict arena{arena}"
                unit = NOTE_BYTES if name == "notes" else ARENA_UNIT
                pointers += f"  {type_} {name} = ({type_})(arena{arena} + (ulong){name}_at * {unit});\n"
        parameters += [*["uint sample"] * bool(self.notes), *(arenas[n] for n in range(len(arenas)))]
        signature = f"__kernel {self.attributes}\nvoid {function}(\n    " + ",\n    ".join(parameters)
        return f"\n{port_macros(len(self.inputs))}\n{signature}) {{\n{pointers}{self.body}}}\n"


def port_macros(inputs: int) -> str:
    """The macros that a kernel's body expects, for buffers that are aligned and hold their declared types."""
    names = [*(f"in{n}" for n in range(inputs)), "out"]
    return "".join(f"#define {x}_ALIGNED 1\n#define {x}_ON_A_LINE 1\n#define {x}_HALF 0\n" for x in names)
