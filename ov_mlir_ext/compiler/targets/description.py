"""What the schedules know about a device."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources

from ov_mlir_ext.program.dtypes import DType

BLOCKS = "2D blocks"  # the unit of tilings whose operands go from global memory straight to Intel's matrix unit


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
    resident: int = 1  # work-groups at a time on a compute unit
    unit: str | None = None  # in place of the target's matrix unit

    def __str__(self) -> str:
        flags = {
            f"{self.slices} slices": self.slices > 1,
            "query held": self.holds_query,
            "overlapped": self.overlaps,
            f"{self.resident} resident": self.resident > 1,
            f"{self.unit}": self.unit,
        }
        tile = "×".join(str(n) for n in (self.rows, self.columns, self.step) if n)
        parts = [f"{tile} on {self.workers[0]}×{self.workers[1]}", f"{self.stages} stage{'s' * (self.stages > 1)}"]
        return ", ".join([*parts, *(name for name, is_set in flags.items() if is_set)])


@dataclass(frozen=True)
class Tilings:
    """The candidates for each kind of kernel. `decoding` adds some for attention with few queries."""

    attention: tuple[Tiling, ...] = ()
    contraction: tuple[Tiling, ...] = ()
    decoding: tuple[Tiling, ...] = ()


@dataclass(frozen=True)
class Target:
    """A device's limits, its candidate tilings, and the .cl files that define its `primitives`.

    `matrix_types` are the operand types of its matrix unit. `exchange_width` is how many threads a shuffle reaches.
    """

    name: str
    local_memory: int
    max_group_size: int
    compute_units: int
    build_options: str
    scalar_tilings: Tilings
    primitives: tuple[str, ...] = ()
    exchange_width: int = 1
    matrix_types: tuple[DType, ...] = ()
    matrix_tilings: Tilings = Tilings()
    vector_width: int = 0
    matrix_unit: str | None = None  # a key of schedules.units.MATRIX_UNITS
    matrix_options: str = ""  # more build options, for kernels that use that unit
    spells_out_loops: bool = False  # for a driver that gives up on unrolling nested loops
    has_async_copy: bool = False
    has_int8_products: bool = False
    has_fp8_products: bool = False
    splits_depth: bool = False  # whether split-K pays for its second launch
    most_rows_to_dequantise: int | None = None  # within a GEMM's tiles. With more, the weights are expanded first.
    has_three_way_logic: bool = False
    has_nan_extremes: bool = False  # a maximum and a minimum that keep NaN, each in one instruction
    fixed_sub_group: int | None = None  # the size that kernels must ask for, where a device has several
    weight_panels: tuple[str, int] | None = None  # weights are stored in panels this wide, along "depth" or "outer"
    widest_attention: int = 256  # the columns of a result that fit in registers
    local_alignment: int = 128
    more_primitives: Callable[[Collection[str]], str] | None = field(default=None, repr=False)  # by the names in use
    registers_a_unit: int | None = None  # where a kernel's registers must be limited for `Tiling.resident`
    fallback: str | None = None  # the next target down, for one that must pass the self-check

    @property
    def is_serial(self) -> bool:
        """Whether it is a CPU. A work-group is then one thread with wide vectors, and its shared memory is
        the stack.
        """
        return self.vector_width > 0

    def without_2d_blocks(self) -> Target:
        own = self.matrix_tilings
        kept = (tuple(t for t in some if t.unit != BLOCKS) for some in (own.attention, own.contraction, own.decoding))
        return replace(self, matrix_tilings=Tilings(*kept))

    def prelude(self, primitives: Collection[str]) -> str:
        size = f"#define MLIR_SUB_GROUP {self.fixed_sub_group}\n" if self.fixed_sub_group else ""
        more = self.more_primitives(primitives) if self.more_primitives else ""
        return read_source("common.cl") + (
            "".join([size, *map(read_source, self.primitives), more]) if primitives else ""
        )


@cache
def read_source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
