"""Builds one kernel as MLIR: its loops, branches, registers and shared memory. `ops.py` has the single ops.

A schedule is ordinary Python that runs once, at compile time. Its calls append ops, much as tracing does in JAX:

    for group in b.work_groups(count, size):    # the body runs once, and `group` is a symbolic index
        for k in b.loop(depth):                 # becomes an scf.for
            for _ in b.when(less(k, limit)):    # becomes an scf.if, or vanishes if the condition is known
                ...

OpenCL's terms are used throughout. A work-item is a CUDA thread, a work-group is a block, a sub-group is a warp, and
local memory is shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.mlir import ir
from ov_mlir_ext.compiler.schedules.building.ops import Memory, OpBuilder, Operand, Val
from ov_mlir_ext.compiler.schedules.building.size_names import size_argument
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import flatten
from ov_mlir_ext.program.symbolic import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Expr,
    expr,
    less,
)

T = TypeVar("T")
FULLY = 0
_LOCAL = "#gpu.address_space<workgroup>"


@dataclass(frozen=True)
class Scheduled:
    """A kernel as an MLIR module, with what `emit` and the launcher need to know about it."""

    kind: str
    module: Any
    inputs: tuple[DType, ...]
    output: DType
    group_size: int
    groups: Expr
    local_bytes: int
    reads_sizes: bool
    primitives: frozenset[str]
    variants: tuple[str, ...]
    occupancy: int  # how many work-groups must fit on one compute unit at once, which limits their registers
    more_outputs: tuple[DType, ...]
    cases: int
    notes: int
    is_phase: bool
    is_draft: bool
    divides_exactly: bool
    features: frozenset[str]


@dataclass(frozen=True)
class Registers:
    """An array that is private to a thread. It stays in registers only if every loop that indexes it is unrolled."""

    builder: Builder
    memory: Memory
    shape: tuple[int, ...]
    width: int

    def _offset(self, at: Expr | int | tuple[Expr | int, ...]) -> Expr:
        return flatten([expr(i) for i in (at if isinstance(at, tuple) else [at])], [expr(n) for n in self.shape])

    def __getitem__(self, at: Expr | int | tuple[Expr | int, ...]) -> Val:
        return self.builder.op("memref.load", [self.memory, self._offset(at)], self.memory.dtype, self.width)

    def __setitem__(self, at: Expr | int | tuple[Expr | int, ...], value: Val | float) -> None:
        builder = self.builder
        stored = builder.widen(value, self.width, self.memory.dtype)
        builder.statement("memref.store", [stored, self.memory, self._offset(at)])

    def fill(self, value: Val | float) -> Registers:
        for n in self.builder.unrolled(math.prod(self.shape)):
            self.flat[n] = value
        return self

    def assign(self, other: Registers) -> None:
        for n in self.builder.unrolled(math.prod(self.shape)):
            self.flat[n] = other.flat[n]

    @property
    def flat(self) -> Registers:
        return Registers(self.builder, self.memory, (math.prod(self.shape),), self.width)


class Builder(OpBuilder):
    """Builds one kernel.

    Loops and branches are generators. Their Python body runs once, and what it builds becomes the op's region.
    """

    def __init__(self, kind: str, spec: KernelSpec, target: Target) -> None:
        super().__init__()
        self.kind, self.spec, self.target = kind, spec, target
        self.is_phase, self.has_waited = spec.settled is not None, spec.settled is None
        self.is_alone = self.is_phase and target.chaining is not None and target.chaining.is_alone
        self.group_size = target.max_group_size if self.is_phase else 0
        self.thread, self.groups = ZERO, ZERO  # `work_groups` sets these, and the group's size
        self._sub_group = ZERO
        self.occupancy: int | None = None
        self.divides_exactly, self.features = False, set[str]()
        self._condition = ONE
        self.scoped: list[dict[Any, Val]] = [self.known]
        self._local_top = self._local_peak = 0
        self._primitives: dict[str, Any] = {}
        self._variants: list[str] = []
        self._cases, self._is_launched, self._is_draft = 1, ONE, False
        self._sizes: Memory | None = None
        self._notes: tuple[Memory, Val] | None = None
        self._noted: dict[Hashable, int] = {}
        self.module = ir.Module.create()
        self._function = self._declare(kind, ir.FunctionType.get([], []), "public")
        dtypes = [*spec.inputs, spec.output, *spec.more_outputs]
        self._entry = self._function.regions[0].blocks.append(*map(self._buffer_type, dtypes))
        self._block = self._entry
        buffers = [Memory(self, v, t) for v, t in zip(self._entry.arguments, dtypes, strict=True)]
        self.inputs, self.outputs = buffers[: len(spec.inputs)], buffers[len(spec.inputs) :]
        self.output = self.outputs[0]  # the one that stores go to
        if spec.settled is not None:
            self.inputs = [replace(x, is_settled=own) for x, own in zip(self.inputs, spec.settled, strict=True)]
            self.outputs = [replace(x, is_settled=False) for x in self.outputs]
            self.output = self.outputs[0]
        self._load_sizes()

    def finish(self) -> Scheduled:
        self.statement("func.return", [])
        signature = ir.FunctionType.get([argument.type for argument in self._entry.arguments], [])
        self._function.attributes["function_type"] = ir.TypeAttr.get(signature)
        mlir.run_passes(self.module, "canonicalize, cse")
        inputs = self.spec.inputs + (DType.I32,) * (self._sizes is not None)
        return Scheduled(
            self.kind,
            self.module,
            inputs,
            self.spec.output,
            self.group_size or 1,
            self._is_launched * self.groups,
            self._local_peak,
            reads_sizes=self._sizes is not None,
            primitives=frozenset(self._primitives),
            variants=tuple(self._variants),
            occupancy=self.occupancy or 1,
            more_outputs=self.spec.more_outputs,
            cases=self._cases,
            notes=len(self._noted),
            is_phase=self.is_phase,
            is_draft=self._is_draft,
            divides_exactly=self.divides_exactly,
            features=frozenset(self.features),
        )

    def choose(self, candidates: Sequence[T], describe: Callable[[T], str] = str) -> T:
        """Makes a tuning decision.

        It returns the first candidate, which should be the best guess, unless tuning asks for another.

        Variant 0 takes every default. Each other variant changes one decision, and they are numbered in the order in
        which the schedule meets them.
        """
        distinct = list(dict.fromkeys(candidates))
        self._variants = self._variants or [describe(distinct[0])]
        wanted = self.spec.variant - len(self._variants) + 1
        self._variants += map(describe, distinct[1:])
        return distinct[wanted if 0 < wanted < len(distinct) else 0]

    def drafts(self) -> bool:
        """Asks whether to take a way that builds sooner and runs slower. The full program then follows later."""
        self._is_draft = self.spec.may_draft
        return self._is_draft

    def case_among(self, conditions: Sequence[Expr]) -> int:
        """Splits the job into a kernel for each condition on the sizes, and returns the number of this one.

        Exactly one condition must hold. The schedule runs again for each of the others.
        """
        assert self.spec.case is not None
        self._cases, self._is_launched = len(conditions), conditions[self.spec.case]
        return self.spec.case

    # Declarations and primitives

    def _declare(self, name: str, signature: Any, visibility: str) -> mlir.Operation:
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get(visibility),
            "function_type": ir.TypeAttr.get(signature),
        }
        return ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(self.module.body)
        )

    def _buffer_type(self, dtype: DType) -> Any:
        return ir.Type.parse(f"memref<?x{dtype.value}>")

    def _unsized(self, registers: Registers) -> Memory:
        dtype = registers.memory.dtype
        type_ = ir.Type.parse(f"memref<?x{self._type(dtype, registers.width)}>")
        return Memory(self, self.statement("memref.cast", [registers.memory], [type_]).results[0], dtype)

    def primitive(
        self,
        name: str,
        operands: Sequence[Operand | Registers] = (),
        dtype: DType | None = None,
        width: int = 1,
        of_type: DType | None = None,
    ) -> Any:
        """Calls `mlir_<name>` from the target's .cl file. With a `dtype`, it returns the result.

        A macro that takes any type is declared once for each, with `of_type` behind a dot in its name.
        """
        name += f".{of_type.value}" if of_type else ""
        results = [self._type(dtype, width)] if dtype else []
        given = [self._unsized(operand) if isinstance(operand, Registers) else operand for operand in operands]
        call = self.statement("func.call", given, results, callee=ir.FlatSymbolRefAttr.get(f"mlir_{name}"))
        if name not in self._primitives:
            signature = ir.FunctionType.get([operand.type for operand in call.operands], results)
            self._primitives[name] = self._declare(f"mlir_{name}", signature, "private")
        return Val(self, call.results[0], dtype, width) if dtype else None

    # Control

    @contextmanager
    def _inside(self, block: Any) -> Iterator[None]:
        """Builds into a nested block. Values computed there aren't visible after it, so they leave the caches."""
        outer, marks = self._block, [len(memo) for memo in self.scoped]
        self._block = block
        yield
        self._block = outer
        for memo, mark in zip(self.scoped, marks, strict=True):
            while len(memo) > mark:
                memo.popitem()

    def loop(
        self, stop: Expr | int, start: Expr = ZERO, step: Expr | Val = ONE, unroll: int | None = None
    ) -> Iterator[Expr]:
        """A run-time loop. `unroll` becomes a pragma, where `FULLY` leaves the count to the compiler."""
        stop = expr(stop)
        if stop is ZERO:
            return
        if stop is ONE and start is ZERO:
            yield ZERO
            return
        attributes = {} if unroll is None else {"unroll": ir.IntegerAttr.get(self._type(DType.I64), unroll)}
        loop = self.statement("scf.for", [start, stop, step], regions=1, **attributes)
        block = loop.regions[0].blocks.append(self._type(DType.INDEX))
        with self._inside(block):
            yield self.pin(Val(self, block.arguments[0], DType.INDEX), stop)
            self.statement("scf.yield", [])

    def unrolled(self, count: int) -> Iterator[Expr]:
        """A fully unrolled loop, as indexing `Registers` requires. On a CPU, the compiler decides how far to unroll."""
        if self.target.spells_out_loops:
            return map(expr, range(count))
        return self.loop(count, unroll=None if self.target.is_serial else FULLY)

    def when(self, condition: Expr | Val) -> Iterator[None]:
        """An `if`, written `for _ in builder.when(condition)`. A `with` couldn't skip a body whose condition never
        holds.
        """
        if condition is ONE:
            yield
        elif condition is not ZERO:
            branch = self.statement("scf.if", [self.truth(condition)], regions=2)
            with self._inside(branch.regions[0].blocks.append()):
                yield
                self.statement("scf.yield", [])

    def branch(
        self, condition: Expr, then: Callable[[], Val], otherwise: Callable[[], Val], dtype: DType, width: int
    ) -> Val:
        """An if-else that gives a value. Only the chosen side runs, so the other may hold a load that is out
        of bounds.
        """
        if condition.constant is not None:
            return self.widen((otherwise if condition is ZERO else then)(), width)
        branch = self.statement("scf.if", [self.truth(condition)], [self._type(dtype, width)], regions=2)
        for region, side in zip(branch.regions, (then, otherwise), strict=True):
            with self._inside(region.blocks.append()):
                self.statement("scf.yield", [self.widen(side(), width)])
        return Val(self, branch.results[0], dtype, width)

    def barrier(self, is_global: bool = False) -> None:
        """A barrier for the work-group's shared memory.

        One that `is_global` also orders the work-group's accesses to global memory.
        """
        if not self.target.is_serial:
            self.statement("gpu.barrier", [], **({"global": ir.UnitAttr.get()} if is_global else {}))

    def combine_atomically(self, offset: Expr, value: Val, combiner: str) -> None:
        """Combines the value into the output's element at this offset, atomically."""
        if self.target.is_serial:
            self.output.store(offset, self.arithmetic(combiner, self.output.load(offset), value))
            return
        type_ = self._type(value.dtype)
        update = self.statement("memref.generic_atomic_rmw", [self.output, offset], [type_], regions=1)
        with self._inside(block := update.regions[0].blocks.append(type_)):
            # Not a subclass's, which may call a primitive: MLIR allows no call here.
            combined = super().arithmetic(combiner, Val(self, block.arguments[0], value.dtype), value)
            self.statement("memref.atomic_yield", [combined])

    def alternative(self, condition: Expr) -> Iterator[None]:
        """One of several schedules in the same kernel, such as a GEMV beside a tiled GEMM.

        The run-time sizes choose at most one, so they can all use the same shared memory.
        """
        outer, self._condition, self._local_top = self._condition, self._condition * condition, 0
        yield from self.when(condition)
        self._condition = outer

    def allows_group_of(self, size: int) -> bool:
        return size == self.group_size if self.is_phase else size <= self.target.max_group_size

    def wait(self, own_tasks: Expr = ZERO) -> None:
        """In a phase, waits for the phases before, and for so many of its own tasks, which must come before this one.

        All threads must come here together.
        """
        if not self.has_waited:
            self.has_waited = True
            self.primitive("wait", [own_tasks])

    def statement(
        self, name: str, operands: Sequence[Operand], results: Sequence[Any] = (), regions: int = 0, **attributes: Any
    ) -> mlir.Operation:
        if not self.has_waited and any(isinstance(x, Memory) and not x.is_settled for x in operands):
            raise CompileError(f"a {self.kind} phase uses another's memory before it has waited")
        return super().statement(name, operands, results, regions, **attributes)

    def work_groups(self, count: Expr, size: int, loads_early: bool = False) -> Iterator[Expr]:
        """The kernel's grid: `count` tasks, each for a work-group of `size` threads.

        A dynamic count gets a grid-stride loop, so the kernel is right however many work-groups are launched. In a
        kernel with several outputs, each call takes the next `count` work-groups instead.

        A phase of a chain waits at the start of its task. One that `loads_early` calls `wait` itself.
        """
        if self.is_phase and size != self.group_size:
            raise CompileError(f"a {self.kind} kernel has no schedule for work-groups of {self.group_size}")
        assert self.group_size in (0, size)
        before, self.groups, self.group_size = self.groups, self.groups + self._condition * count, size
        x = ir.Attribute.parse("#gpu.dim<x>")
        self.thread = self.pin(self.op("gpu.thread_id", [], DType.INDEX, dimension=x), size)
        if lanes := self.target.sub_group_size:
            self._sub_group = self.pin(self.op("gpu.subgroup_id", [], DType.INDEX), -(-size // lanes))
        if self.is_phase:
            index = self.pin(self.primitive("task", [], DType.INDEX), LARGEST_SIZE) - (
                before if self.spec.more_outputs else 0
            )
            for _ in self.when(less(-1, index) * less(index, count) if self.spec.more_outputs else ONE):
                self.has_waited = False
                if not loads_early:
                    self.wait()
                yield self.pin(index, count)
                self.wait()
                if self.target.closes_branches_with_barriers:
                    self.barrier()
            return
        group = self.op("gpu.block_id", [], DType.INDEX, dimension=x)
        if self.spec.more_outputs:
            index = self.pin(group, LARGEST_SIZE) - before
            for _ in self.when(less(-1, index) * less(index, count)):
                yield self.pin(index, count)
                if self._local_peak and self.target.closes_branches_with_barriers:
                    self.barrier()
            return
        if (self._condition * count).constant is not None:
            yield from [] if count is ZERO else [self.pin(group, count)]
            return
        stride = self.op("gpu.grid_dim", [], DType.INDEX, dimension=x)
        for index in self.loop(count, self.pin(group, LARGEST_SIZE), stride):
            yield index
            if self._local_peak:
                self.barrier()

    def sub_group(self) -> Expr:
        """The thread's sub-group, in a form that Intel's compiler knows to be the same for all of its lanes."""
        assert self.target.sub_group_size is not None
        return self._sub_group

    def _load_sizes(self) -> None:
        if self.spec.sizes:
            argument = self._entry.add_argument(self._buffer_type(DType.I32), ir.Location.current)
            self._sizes = Memory(self, argument, DType.I32)
            for n in range(self.spec.sizes):
                self._symbols[size_argument(n).symbol] = self.op(
                    "arith.index_cast", [self._sizes.load(expr(n))], DType.INDEX
                )

    # Memory

    def note_for(self, tensor: Hashable) -> tuple[Memory, Val, int]:
        """The kernel's notes of f16's range, the size of their sample, and the number of this tensor's note."""
        if self._notes is None:
            types = self._buffer_type(DType.I8), self._type(DType.I32)
            flags, sample = (self._entry.add_argument(type_, ir.Location.current) for type_ in types)
            self._notes = Memory(self, flags, DType.I8), Val(self, sample, DType.I32)
        return *self._notes, self._noted.setdefault(tensor, len(self._noted))

    def registers(self, *shape: int, dtype: DType = DType.F32, width: int = 1) -> Registers:
        type_ = ir.MemRefType.get([math.prod(shape)], self._type(dtype, width))
        allocation = self.statement("memref.alloca", [], [type_], operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]))
        return Registers(self, Memory(self, allocation.results[0], dtype), shape, width)

    def local(self, dtype: DType, count: int) -> Memory:
        """Allocates shared memory. A CPU has none, and gets an array on the stack."""
        if self.target.is_serial:
            return self.registers(count, dtype=dtype).memory
        arena = self.statement("gpu.dynamic_shared_memory", [], [ir.Type.parse(f"memref<?xi8, {_LOCAL}>")]).results[0]
        type_ = ir.Type.parse(f"memref<?x{dtype.value}, {_LOCAL}>")
        view = self.statement(
            "memref.view", [Memory(self, arena, DType.I8), expr(self._local_top), expr(count)], [type_]
        )
        self._local_top += -(-dtype.bytes_for(count) // 128) * 128
        self._local_peak = max(self._local_peak, self._local_top)
        return Memory(self, view.results[0], dtype)

    def view_input(self, position: int, dtype: DType) -> int:
        """Adds an input of bytes to `inputs` once more, with another element type, and gives its position there."""
        view = self.statement(
            "memref.view", [self.inputs[position], ZERO, expr(LARGEST_SIZE)], [self._buffer_type(dtype)]
        )
        self.inputs.append(Memory(self, view.results[0], dtype, self.inputs[position].is_settled))
        return len(self.inputs) - 1

    def reuse_local(self) -> None:
        """Frees all shared memory for new allocations, after a barrier."""
        self.barrier()
        self._local_top = 0
