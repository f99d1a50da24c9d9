"""Finds the launches that can run as a chain, and schedules them as its phases. `program/chains.py` says what that is.

A program's smallest calls are the ones that its launches bound. So it gets a chain for the launches that run when each
dynamic size is 1, as for one token, and another for when each is 2, as for a few. Any call that runs mostly the same
launches uses that chain. It also has the small kernels of a call with long KV caches, whose attention is then launched
between its parts. A dynamic program without states is seldom called so, and gets one only from tuning.

A recurrence with large weights takes longer than all else in its program. So that gets one chain, of those alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.emit.chain import emit_chain
from ov_mlir_ext.compiler.emit.kernel import emit
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import Attention, Contraction, Job, products_in
from ov_mlir_ext.compiler.ir.recurrences import Recurrence, wide_step
from ov_mlir_ext.compiler.schedules import schedule
from ov_mlir_ext.compiler.schedules.building.builder import Scheduled
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.compiler.targets.description import Chaining
from ov_mlir_ext.program.chains import MOST_ARGUMENTS, MOST_TICKETS
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Chain, Launch, Phase, Program
from ov_mlir_ext.program.shapes import SMALL_SIZES, SizeValues
from ov_mlir_ext.program.states import dropped_of
from ov_mlir_ext.program.symbolic import ONE, Expr, less, maximum, total

_MOST_PHASES = 1024  # each work-group searches them
_PRODUCTS_A_BYTE = 9  # multiply-adds that a phase does in the time in which it reads a byte
_LONG_CACHE = 2**20  # positions
_LEFT_TO_THE_CHAIN = 24 * 1024  # bytes of local memory, for its row and the first-level cache
_MOST_MEAN_WAVES = 1.5
_MOST_BODIES = 64  # they are built as one program


@dataclass(frozen=True)
class Candidate:
    """A launch that is its job's only one. `groups_of` gives a schedule's work-groups in the program's sizes."""

    launch: Launch
    spec: KernelSpec
    groups_of: Callable[[Expr], Expr]
    work: Expr


class _Wish(NamedTuple):
    """The `phases` for the calls with so many `launches`, before any is scheduled."""

    phases: list[Candidate]
    launches: int
    target: Target
    pays: Expr


def find_chains(program: Program, candidates: Sequence[Candidate], target: Target) -> tuple[Chain, ...]:
    if (chaining := target.chaining) is None or not target.uses_chains:
        return ()
    recurrences, bodies = _phases(program, [*filter(_takes_turns, candidates)], target)
    if recurrences:
        fits = less(total(phase.launch.groups for phase in recurrences), MOST_TICKETS)
        return (Chain(emit_chain(bodies, len(recurrences), target, chaining), recurrences, fits, takes_turns=True),)
    return tuple(filter(None, (_chain(program, *wish) for wish in _wishes(program, candidates, target, chaining))))


def may_have_chains(program: Program, candidates: Sequence[Candidate], target: Target) -> bool:
    """False if `find_chains` would surely find none. It schedules nothing."""
    if (chaining := target.chaining) is None or not target.uses_chains:
        return False
    wishes = _wishes(program, candidates, target, chaining)
    return any(map(_takes_turns, candidates)) or any(Chain.suits(len(x.phases), x.launches) for x in wishes)


def _wishes(program: Program, candidates: Sequence[Candidate], target: Target, chaining: Chaining) -> Iterator[_Wish]:
    if program.interface.sizes and not (program.states or chaining.is_forced):
        return
    seen: set[tuple[Launch, ...]] = set()
    lengths = {(state.argument, state.axis) for state in program.states}
    longer = {x.symbol: _LONG_CACHE for x in program.interface.sizes if (x.input, x.axis) in lengths}
    for size in SMALL_SIZES:
        sizes = {source.symbol: size for source in program.interface.sizes}
        sizes |= {dropped_of(argument).symbol: 0 for argument in program.windows}
        values, later = SizeValues(sizes), SizeValues(sizes | longer)
        running = tuple(launch for launch in program.launches if values(launch.groups))
        if running in seen:
            continue
        seen.add(running)
        light = [x for x in candidates if values(x.work) <= chaining.most_work and _has_room(x, chaining)]
        phases = [x for x in light if values(x.launch.groups)]
        wanted = [x for x in light if values(x.launch.groups) or (later(x.launch.groups) and not _attention_in(x))]
        if values(pays := _pays(phases, chaining)):
            yield _Wish(wanted, len(running), _with_room_for(phases, target, chaining), pays)


def work_of(job: Job, function: Function) -> Expr:
    """The cost model: the bytes that a job moves, or as many as it could move while it multiplies.

    Unpacking a 4-bit weight takes as long as reading a byte.
    """
    storage, caches = function.storage, {function.outputs[result] for result in function.appends.values()}
    given = set(function.inputs) - function.constants - {function.inputs[argument] for argument in function.appends}
    # A result counts twice, for the job that reads it.
    moved = [result.elements * (2 * storage[result].bits) for result in job.results if result not in caches]
    moved += [source.elements * storage[source].bits for source in job.sources if source in given]
    products = []
    for kernel in products_in(job.computation):
        if isinstance(kernel, Contraction):
            matrices = [(x, kernel.column.extent * kernel.depth.extent) for x in kernel.rights]
        else:
            sides = (kernel.key, kernel.depth), (kernel.value, kernel.column)
            matrices = [(x, side.extent * kernel.position.extent) for x, side in sides]
        for operand, elements in matrices:
            bits = min((storage[load.detail].bits for load in operand.find("load")), default=0)
            moved.append(kernel.batch.extent * elements * max(bits, 8))
            products.append(kernel.batch.extent * elements * kernel.row.extent)
    return job.only_if * maximum(total(moved) // 8, total(products) // _PRODUCTS_A_BYTE)


def _pays(phases: Sequence[Candidate], chaining: Chaining) -> Expr:
    """The condition on the sizes under which launching these would take longer than running them."""
    if chaining.is_forced:
        return ONE
    return less(total(phase.work for phase in phases), int(chaining.most_mean_work) * len(phases))


def _with_room_for(phases: Sequence[Candidate], target: Target, chaining: Chaining) -> Target:
    """The target for a chain of these phases. Those of large tiled GEMMs each get a whole compute unit."""
    tiled = [x for x in phases if isinstance(x.spec.computation, Contraction) and not x.spec.computation.is_gemv]
    if not sum(x.work.constant or 0 for x in tiled) > chaining.least_work_alone * len(phases):
        return target
    local_memory = target.local_memory - _LEFT_TO_THE_CHAIN
    return replace(target, chaining=replace(chaining, is_alone=True, occupancy=1, local_memory=local_memory))


def _attention_in(candidate: Candidate) -> list[Attention]:
    return [kernel for kernel in products_in(candidate.spec.computation) if isinstance(kernel, Attention)]


def _has_room(candidate: Candidate, chaining: Chaining) -> bool:
    """Whether a phase has the registers for the launch's attention, if any."""
    return all(x.is_short or x.column.extent.bounds[1] <= chaining.widest_head for x in _attention_in(candidate))


def _takes_turns(candidate: Candidate) -> bool:
    return isinstance(kernel := candidate.spec.computation, Recurrence) and wide_step(kernel) is not None


def _chain(
    program: Program, candidates: Sequence[Candidate], launches: int, target: Target, pays: Expr
) -> Chain | None:
    assert target.chaining is not None
    phases, bodies = _phases(program, candidates, target)
    if not Chain.suits(len(phases), launches) or _takes_many_waves(phases, target, target.chaining):
        return None
    return Chain(emit_chain(bodies, len(phases), target, target.chaining), phases, pays)


def _phases(
    program: Program, candidates: Sequence[Candidate], target: Target
) -> tuple[tuple[Phase, ...], list[tuple[Scheduled, Kernel]]]:
    """The candidates that can be phases, and their distinct bodies."""
    bodies: dict[Kernel, tuple[int, Scheduled]] = {}
    phases, in_place = [], {state.argument for state in program.states if state.is_in_place}
    settled = {*program.weights, *range(len(program.interface.inputs))} - in_place  # no launch writes these
    for candidate in candidates[:_MOST_PHASES]:
        plain = candidate.launch
        spec = replace(candidate.spec, settled=tuple(n in settled for n in plain.inputs))
        if (body := _as_phase(spec, target)) is None or (body[1] not in bodies and len(bodies) == _MOST_BODIES):
            continue
        scheduled, kernel = body
        number, _ = bodies.setdefault(kernel, (len(bodies), scheduled))
        phases.append(Phase(plain, replace(plain, kernel=kernel, groups=candidate.groups_of(scheduled.groups)), number))
    return tuple(phases), [(scheduled, kernel) for kernel, (_, scheduled) in bodies.items()]


def _takes_many_waves(phases: Sequence[Phase], target: Target, chaining: Chaining) -> bool:
    """Whether static phases have far more tasks than run at once. A task takes longer to start than a work-group."""
    resident = chaining.occupancy * target.compute_units
    waves = sum(tiles_over(phase.launch.groups.constant or 1, resident) for phase in phases)
    return not chaining.is_forced and waves > _MOST_MEAN_WAVES * len(phases)


@lru_cache(maxsize=1024)
def _as_phase(spec: KernelSpec, target: Target) -> tuple[Scheduled, Kernel] | None:
    """The spec's schedule and code in a chain, or None if it has none for a chain's work-groups."""
    assert target.chaining is not None
    within = replace(target, local_memory=target.chaining.local_memory, max_group_size=target.chaining.group_size)
    try:
        scheduled = schedule(spec, within)
    except CompileError:
        return None
    kernel = emit(scheduled, target)
    fits = scheduled.local_bytes <= within.local_memory and len(kernel.ports) <= MOST_ARGUMENTS
    return (replace(scheduled, module=None), kernel) if fits and scheduled.cases == 1 else None
