"""What the compiler hands to the launchers: kernels, buffers and launch sizes, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.program.chains import ChainKernel
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.shapes import Shape, SizeValues, describe
from ov_mlir_ext.program.states import State, Update, dropped_of
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, Expr, Symbol, size

# Tiles overhang their tensors, so 32-bit offsets need some room below 2**31.
NARROW_INDEX_LIMIT = 2**31 - 2**24
WIDE_INDEX_OPTION = "-DWIDE_INDEX"
_FEWEST_PHASES, _LEAST_SHARE_OF_PHASES = 6, 2 / 3


def pitch_of(position: int) -> Expr:
    """How many elements an input has room for along its padded axis."""
    return size(f"pitch{position}")


@dataclass(frozen=True)
class DeviceInfo:
    """What the compiler may know about a device. The defaults are the least that we assume of any."""

    local_memory: int = 32 * 1024
    max_group_size: int = 256
    compute_units: int = 32
    is_cpu: bool = False
    vector_width: int = 1
    exact_division: bool = False
    nvidia_capability: tuple[int, int] | None = None
    extensions: frozenset[str] = frozenset()
    least_sub_group: int | None = None


@dataclass(frozen=True)
class Port:
    """An argument or result of a function. A packed one arrives as i32 words that hold its bytes."""

    dtype: DType
    shape: Shape
    unsigned: bool = False
    packed: bool = False


@dataclass(frozen=True)
class Check:
    """A condition on the run-time sizes, and what it means when it fails."""

    holds: Expr
    message: str


@dataclass(frozen=True)
class SizeSource:
    symbol: Symbol
    input: int
    axis: int


@dataclass(frozen=True)
class Interface:
    """A function seen from outside. One that `only_attends` does nothing but attention on views of its inputs."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: tuple[SizeSource, ...]
    checks: tuple[Check, ...]
    only_attends: bool = False

    def bind(self, shapes: Sequence[Sequence[int]], more: Mapping[Symbol, int] | None = None) -> SizeValues:
        """The sizes for inputs of these shapes, after checking that the shapes fit together."""
        if len(shapes) != len(self.inputs):
            raise InputError(f"{self.name} takes {len(self.inputs)} inputs, but got {len(shapes)}")
        for n, (port, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            pairs = zip(port.shape, shape, strict=False)
            if len(shape) != len(port.shape) or any(d.constant not in (None, actual) for d, actual in pairs):
                raise InputError(f"{self.name}: input {n} must have shape {describe(port.shape)}, not {list(shape)}")
        sizes = {source.symbol: shapes[source.input][source.axis] for source in self.sizes}
        if max(sizes.values(), default=0) > LARGEST_SIZE:
            raise InputError(f"{self.name}: a dynamic dimension may be at most {LARGEST_SIZE}")
        values = SizeValues({**sizes, **(more or {})})
        for check in self.checks:
            if not values(check.holds):
                given = ", ".join(str(list(s)) for s, p in zip(shapes, self.inputs, strict=True) if not p.packed)
                raise InputError(f"{self.name}: {check.message} (input shapes: {given})")
        return values


@dataclass(frozen=True)
class Buffer:
    """A tensor in device memory. `data` is the content of a constant that the MLIR text spells out."""

    dtype: DType
    elements: Expr
    data: bytes | None = None


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. `inputs` and `output` are indices into the program's buffers.

    A kernel with `sizes` takes their values in an i32 buffer, as its last input. If `groups` depends on those, a
    kernel with one output has a grid-stride loop, and any number of work-groups may be launched.
    """

    kernel: Kernel
    inputs: tuple[int, ...]
    output: int
    groups: Expr
    sizes: tuple[Expr, ...]
    origins: tuple[str, ...]
    more_outputs: tuple[int, ...] = ()

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.output, *self.more_outputs


@dataclass(frozen=True)
class Phase:
    """A `plain` launch as a part of a chain. There it is the `launch` whose kernel is the chain's case `body`."""

    plain: Launch
    launch: Launch
    body: int


@dataclass(frozen=True)
class Chain:
    """A kernel that can run any sequence of these phases in one launch. `chains.py` says how.

    It is for the calls at whose sizes it `pays`. If it `takes_turns`, its phases are recurrences, whose tasks wait for
    those of the step before. Each is worth a chain by itself.
    """

    kernel: ChainKernel
    phases: tuple[Phase, ...]
    pays: Expr
    takes_turns: bool = False

    @staticmethod
    def suits(phases: int, launches: int) -> bool:
        """Whether a call with so many launches, of which so many can be phases, gains by the chain."""
        return phases >= max(_FEWEST_PHASES, _LEAST_SHARE_OF_PHASES * launches)


@dataclass(frozen=True)
class RefusedFusion:
    """Work that the pass `rule` left in a kernel of its own. `origins` are the locations of that work."""

    rule: str
    origins: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Program:
    """A compiled function. Its first buffers are its inputs.

    - `setup` reads only constants, so it runs once, at load time.
    - `states` are those of the options, with the compiler's decisions. The argument and the result of one that grows in
      place must be given the same buffer.
    - `drops` has, for each of the `windows`, how many more of its first positions a call drops.
    - `refusals` say which fusions the compiler considered, and why it didn't make them.
    - A call may run its `launches` through one of the `chains`.
    - One that `is_draft` lacks faster kernels that the full program may have. Their buffers are the same.
    """

    interface: Interface
    buffers: tuple[Buffer, ...]
    outputs: tuple[int, ...]
    constants: frozenset[int]
    setup: tuple[Launch, ...]
    launches: tuple[Launch, ...]
    index_ranges: tuple[Expr, ...]
    target: str
    states: tuple[State, ...] = ()
    drops: tuple[Expr, ...] = ()
    refusals: tuple[RefusedFusion, ...] = ()
    chains: tuple[Chain, ...] = ()
    is_draft: bool = False

    @property
    def windows(self) -> list[int]:
        """The arguments whose state is a window."""
        return [x.argument for x in self.states if x.update is Update.WINDOW and x.argument is not None]

    def bind(self, shapes: Sequence[Sequence[int]]) -> SizeValues:
        """The run-time sizes for inputs of these shapes, before any window has dropped a position."""
        return self.interface.bind(shapes, {dropped_of(argument).symbol: 0 for argument in self.windows})

    def byte_size(self, buffer: int, values: SizeValues) -> int:
        described = self.buffers[buffer]
        count = described.dtype.bytes_for(values(described.elements))
        is_read_in_words = described.dtype is DType.I4
        return -(-count // 4) * 4 if is_read_in_words else count

    def needs_wide_index(self, values: SizeValues) -> bool:
        return any(values(extent) > NARROW_INDEX_LIMIT for extent in self.index_ranges)

    @cached_property
    def weights(self) -> frozenset[int]:
        """The constants and results of `setup` that `launches` read. The others needn't stay on the device."""
        fixed = self.constants | {launch.output for launch in self.setup}
        return frozenset(n for launch in self.launches for n in launch.inputs if n in fixed)
