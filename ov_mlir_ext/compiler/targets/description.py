"""What the schedules know about a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources

from ov_mlir_ext.program.dtypes import DType


@dataclass(frozen=True)
class Tiling:
    """One candidate way to tile a GEMM or attention.

    A work-group computes `rows` x `columns` results. It goes `step` deep at a time, through a pipeline of `stages`
    buffers. For attention, `columns` is the number of keys in one step.

    `workers` is the grid that divides the tile: of warps on a matrix unit, and of threads otherwise. `slices` such
    grids split each step's depth between them (split-K). A tiling that `overlaps` leaves a product running while the
    next step begins. `speed` is its throughput on a full device, relative to the other tilings'.
    `speed_alone` is given where that drops when each compute unit has only one work-group.
    A tiling `for_narrow` results is offered only if one tile spans all the columns, as in many convolutions.
    """

    rows: int
    columns: int
    workers: tuple[int, int]
    step: int = 0
    stages: int = 2
    speed: float = 1.0
    speed_alone: float | None = None
    largest_head: int = 512
    holds_query: bool = False
    takes_masks: bool = True  # whether it has the registers for scores that are more than a scaled product
    slices: int = 1
    overlaps: bool = False
    for_narrow: bool = False
    occupancy: int = 1  # work-groups at a time on a compute unit
    unit: str | None = None  # in place of the target's matrix unit
    needs_aligned_buffers: bool = False  # that start at a cache line
    unpacks: bool = False  # it is for compressed weights alone, which each warp dequantises for itself
    is_heavy: bool = False  # it takes so many registers that it can't be a phase of a chain

    def __str__(self) -> str:
        flags = {
            f"{self.slices} slices": self.slices > 1,
            "query held": self.holds_query,
            "overlapped": self.overlaps,
            f"{self.occupancy} a compute unit": self.occupancy > 1,
            f"{self.unit}": self.unit,
        }
        tile = "x".join(str(n) for n in (self.rows, self.columns, self.step) if n)
        parts = [f"{tile} on {self.workers[0]}x{self.workers[1]}", f"{self.stages} stage{'s' * (self.stages > 1)}"]
        return ", ".join([*parts, *(name for name, is_set in flags.items() if is_set)])


@dataclass(frozen=True)
class Tilings:
    """The candidates for each kind of kernel. `decoding` adds some for attention with few queries."""

    attention: tuple[Tiling, ...] = ()
    contraction: tuple[Tiling, ...] = ()
    decoding: tuple[Tiling, ...] = ()


@dataclass(frozen=True)
class RegisterLimits:
    """For a driver that must be told how many registers a thread may have, or `Tiling.occupancy` isn't reached."""

    of_a_compute_unit: int
    of_a_thread: int
    option: str  # the build option, with a place for the number


@dataclass(frozen=True)
class Chaining:
    """How a device runs chains. All phases have work-groups of `group_size`, and at most `local_memory`.

    - A launch with more than `most_work`, counted in bytes, is no phase. It takes long enough by itself.
    - A chain is used while its phases have less than `most_mean_work` each, which is 0 where nobody has measured.
    - Flash attention with heads wider than `widest_head` is no phase, since it needs more registers.
    - A chain of tiled GEMMs with over `least_work_alone` in each phase `is_alone`: a compute unit runs one task at a
      time. Else it may get three tasks of one phase, while the others' tasks wait.
    - `counters` names the .cl file with the atomics, and `language` the version of OpenCL C that it needs.
    - A wait is given up after `most_polls`, which should take seconds.
    """

    group_size: int
    local_memory: int
    most_polls: int
    occupancy: int = 1
    own_bytes: int = 2048  # of local memory, for the chain's row and the driver
    most_work: int = 2**27
    least_work_alone: float = math.inf
    is_alone: bool = False
    most_mean_work: float = 0
    widest_head: int = 128
    counters: str = "counters.cl"
    language: str = "CL3.0"

    @property
    def is_forced(self) -> bool:
        return self.most_mean_work == math.inf


@dataclass(frozen=True)
class Target:
    """All that passes and schedules know of a device. They test these fields, and never a vendor's or a unit's name.

    `primitives` name its .cl files. `exchange_width` is how many threads a shuffle reaches.
    """

    name: str
    local_memory: int
    max_group_size: int
    compute_units: int
    build_options: str
    scalar_tilings: Tilings
    primitives: tuple[str, ...] = ()
    more_primitives: Callable[[Collection[str]], str] | None = field(default=None, repr=False)  # by the names in use
    fallback: str | None = None  # the next target down, for one that must pass the self-check

    # Threads and memory
    exchange_width: int = 1
    vector_width: int = 0
    sub_group_size: int | None = None  # the one that kernels must ask for, where a device has several
    cache_bytes: int = 32 * 2**20  # how much of the last-level cache one kernel can count on
    local_alignment: int = 128
    promised_local_memory: float = math.inf  # what the driver reports, where kernels take more
    register_limits: RegisterLimits | None = None
    chaining: Chaining | None = None

    # The matrix unit
    matrix_unit: str | None = None  # a key of schedules.units.MATRIX_UNITS
    matrix_types: tuple[DType, ...] = ()  # of its operands
    matrix_tilings: Tilings = Tilings()
    matrix_options: str = ""  # more build options, for kernels that use it
    has_int8_products: bool = False
    has_fp8_products: bool = False
    has_matrix_gemv: bool = False  # it can take a GEMV's f16 weights from the registers that they were loaded into
    takes_values_transposed: bool = False  # attention's values must have their keys innermost
    weight_panels: tuple[str, int] | None = None  # weights are stored in panels this wide, along "depth" or "outer"
    widest_attention: int = 256  # the columns of a result that fit in registers
    widest_short_head: int = 0  # of attention that holds its keys in registers
    holds_dynamic_rows: bool = False  # in registers, which takes a second schedule
    splits_depth: bool = False  # whether split-K pays for its second launch
    most_rows_to_dequantise: int | None = None  # within a GEMM's tiles. With more, the weights are expanded first.

    # Other instructions
    has_exact_division: bool = True
    exact_division_option: str = ""  # for the kernels that need it, where it isn't among `build_options`
    has_async_copy: bool = False
    has_prefetch: bool = False
    has_block_reads: bool = False  # a sub-group reads a block of neighbouring words with one instruction
    has_half_pairs: bool = False  # arithmetic on two f16 values in one register
    has_three_way_logic: bool = False
    has_nan_extremes: bool = False  # a maximum and a minimum that keep NaN, each in one instruction

    # The driver's compiler
    spells_out_loops: bool = False  # it gives up on unrolling nested loops
    copies_registers_at_branches: bool = False  # so hot loops avoid branches around loads
    # PoCL gives all threads the first one's way through the code between a branch's last barrier and its end.
    closes_branches_with_barriers: bool = False
    has_few_registers: bool = False  # too few for a thread to hold a GEMV's inputs for several rows

    @property
    def is_serial(self) -> bool:
        """Whether it is a CPU. A work-group is then one thread with wide vectors, whose shared memory is its stack."""
        return self.vector_width > 0

    @property
    def uses_chains(self) -> bool:
        return self.chaining is not None and self.chaining.most_mean_work > 0

    def with_chains(self, is_wanted: bool) -> Target:
        """The target that uses chains wherever it can, or nowhere."""
        chaining = self.chaining and replace(self.chaining, most_mean_work=math.inf if is_wanted else 0)
        return replace(self, chaining=chaining)

    def with_tilings_where(self, is_kept: Callable[[Tiling], bool]) -> Target:
        own = self.matrix_tilings
        kept = (tuple(filter(is_kept, some)) for some in (own.attention, own.contraction, own.decoding))
        return replace(self, matrix_tilings=Tilings(*kept))

    def for_misaligned_buffers(self) -> Target:
        return self.with_tilings_where(lambda tiling: not tiling.needs_aligned_buffers)

    def within_promised_memory(self) -> Target:
        """The target for a driver that grants only the local memory that it reports. A second unit needs more."""
        room = int(self.promised_local_memory)
        chaining = self.chaining and replace(
            self.chaining, local_memory=room - self.chaining.own_bytes, least_work_alone=math.inf
        )
        return replace(self.with_tilings_where(lambda tiling: not tiling.unit), local_memory=room, chaining=chaining)

    def prelude(self, primitives: Collection[str]) -> str:
        size = f"#define MLIR_SUB_GROUP {self.sub_group_size}\n" if self.sub_group_size else ""
        more = self.more_primitives(primitives) if self.more_primitives else ""
        return read_source("common.cl") + (
            "".join([size, *map(read_source, self.primitives), more]) if primitives else ""
        )


@cache
def read_source(name: str) -> str:
    return resources.files(__package__).joinpath("primitives", name).read_text(encoding="utf-8")
