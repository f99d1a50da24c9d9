"""The whole compiler on one page: simplify, read, the passes, schedule, emit, chain."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

from ov_mlir_ext.base import progress, settings
from ov_mlir_ext.base.disk_cache import cached
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.chains import Candidate, find_chains, may_have_chains, work_of
from ov_mlir_ext.compiler.dump import Dump
from ov_mlir_ext.compiler.emit.kernel import emit
from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Job, products_in
from ov_mlir_ext.compiler.ir.rounding import results_to_watch
from ov_mlir_ext.compiler.ir.verifier import verify
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.passes import PASSES
from ov_mlir_ext.compiler.read import read, read_interface, simplify
from ov_mlir_ext.compiler.schedules import schedule
from ov_mlir_ext.compiler.schedules.building.size_names import size_argument
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec, bind_arguments
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Buffer, Interface, Launch, Program
from ov_mlir_ext.program.states import State, Update
from ov_mlir_ext.program.symbolic import ONE, Expr

Variants = dict[Launch, Callable[[int], Launch]]  # for each launch, a function that schedules it in another way
_KERNELS_A_REPORT = 5


class Observer(Protocol):
    def begins(self, text: str) -> bool:
        """Hears of a text that no cache had. Returns whether it wants to see the program grow."""

    def has_grown(self, program: Program) -> None:
        """Gets the launches so far, each time that a few more kernels are among them."""


_observer = ContextVar[Observer | None]("observer", default=None)


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@lru_cache(maxsize=256)
def interface_of(text: str) -> Interface:
    return cached("interfaces", (text,), lambda: read_interface(text))


@lru_cache(maxsize=256)
def compile_cached(text: str, options: Options) -> Program:
    return cached("programs", (text, options), lambda: compile_text(text, options))


def compile_text(text: str, options: Options, dump: Dump | None = None) -> Program:
    return compile_with_variants(text, options, dump)[0]


def compile_with_variants(text: str, options: Options, dump: Dump | None = None) -> tuple[Program, Variants]:
    progress.now("optimising the graph")
    observer = own if (own := _observer.get()) and own.begins(text) else None
    module = simplify(text)
    if dump:
        dump.write("1-input.mlir", text)
        dump.write("2-simplified.mlir", mlir.to_text(module))
    function, verifies = read(module), dump is not None or settings.switch("OV_MLIR_STRICT")
    for stage in run_passes(function, options):
        if dump:
            dump.write_ir(stage, function)
        if verifies:
            verify(function, stage)
    if dump:
        dump.write_summary(function)
    return _assemble(function, options, dump, observer)


def run_passes(function: Function, options: Options) -> Iterator[str]:
    """Edits `function`. Yields "read" at the start, and then the name of each pass once it has run."""
    function.constants.update(function.inputs[n] for n in options.constants)
    function.constants.update(tensor for tensor in graph.in_order(function.outputs) if tensor.data is not None)
    if options.inside_plugin:
        reason = "inside the GPU plugin a kernel has one output, and is launched in every call"
        function.refuse("fuse_prologues, launch_together", (), reason)
    yield "read"
    for run in PASSES:
        run(function, options)
        yield run.__name__


class _Emitted(NamedTuple):
    kernel: Kernel
    groups: Expr
    cases: int  # that its job has
    is_draft: bool


@lru_cache(maxsize=1024)
def _kernel(spec: KernelSpec, target: Target) -> _Emitted:
    """Equal layers are scheduled once."""
    scheduled = schedule(spec, target)
    return _Emitted(emit(scheduled, target), scheduled.groups, scheduled.cases, scheduled.is_draft)


@lru_cache(maxsize=1024)
def _groups(groups: Expr, sizes: tuple[Expr, ...], only_if: Expr) -> Expr:
    return only_if * groups.substitute({size_argument(n).symbol: value for n, value in enumerate(sizes)})


def _cases(spec: KernelSpec, options: Options) -> list[KernelSpec]:
    if options.inside_plugin:
        return [spec]
    return [replace(spec, case=n) for n in range(_kernel(replace(spec, case=0), options.target).cases)]


def _launch(
    spec: KernelSpec,
    target: Target,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    sizes: tuple[Expr, ...],
    only_if: Expr,
    origins: tuple[str, ...],
    variant: int,
) -> Launch:
    kernel, groups, *_ = _kernel(replace(spec, variant=variant), target)
    return Launch(kernel, inputs, outputs[0], _groups(groups, sizes, only_if), sizes, origins, outputs[1:])


def _watched(job: Job, results: Container[Tensor]) -> tuple[bool, ...]:
    """For each of the job's results, whether its range is watched. Empty if the kernel takes no notes at all."""
    watched = tuple(result in results for result in job.results)
    multiplies_in_f16 = any(kernel.operand_type is DType.F16 for kernel in products_in(job.computation))
    return watched if multiplies_in_f16 or any(watched) else ()


def _as_compiled(state: State, function: Function) -> State:
    if (argument := state.argument) is None:
        return state
    update = Update.APPEND if argument in function.appends else Update.REPLACE
    update = Update.WINDOW if argument in function.drops else Update.PAGED if argument in function.pools else update
    stored_as = function.storage[function.inputs[argument]]
    return replace(state, update=update, stored_as=stored_as, outliers=function.outliers.get(argument, 0))


def _program(
    function: Function, options: Options, numbers: dict[Tensor, int], setup: list[Launch], launches: list[Launch]
) -> Program:
    """The program of these launches. A result that none of them writes yet has no buffer."""
    return Program(
        function.interface,
        buffers=tuple(Buffer(function.storage[tensor], tensor.elements, tensor.data) for tensor in numbers),
        outputs=tuple(numbers.get(tensor, -1) for tensor in function.outputs),
        constants=frozenset(numbers[tensor] for tensor in function.constants if tensor in numbers),
        setup=tuple(setup),
        launches=tuple(launches),
        index_ranges=(),
        target=options.target.name,
        states=tuple(_as_compiled(state, function) for state in options.states),
        drops=tuple(function.drops.values()),
        refusals=tuple(function.refusals),
    )


def _assemble(
    function: Function, options: Options, dump: Dump | None, observer: Observer | None
) -> tuple[Program, Variants]:
    """Schedules and emits each job, and numbers the buffers."""
    interface, storage, fixed = function.interface, function.storage, function.fixed_tensors()
    unsigned = {tensor for tensor, port in zip(function.outputs, interface.outputs, strict=True) if port.unsigned}
    numbers = {tensor: n for n, tensor in enumerate(function.inputs)}
    setup: list[Launch] = []
    launches: list[Launch] = []
    candidates: list[Candidate] = []
    variants, tuned, is_draft = Variants(), dict(options.variants), False
    kernels, reported = set[Kernel](), 0
    to_watch = results_to_watch(function) if options.f16_range is F16Range.WATCHED else None
    for position, job in enumerate(function.jobs):
        # Our own launcher tests the job's condition. In the GPU plugin, the kernel has to.
        bound, only_if = (job, ONE) if options.inside_plugin else (replace(job, only_if=ONE), job.only_if)
        spec, sources, sizes = bind_arguments(bound, storage, job.result in unsigned)
        spec = replace(spec, is_exact=not function.exact.isdisjoint(job.results), may_draft=options.is_draft)
        spec = replace(spec, watched=_watched(job, to_watch)) if to_watch is not None else spec
        inputs, outputs = (tuple(numbers.setdefault(t, len(numbers)) for t in side) for side in (sources, job.results))
        progress.now(f"compiling kernels, {position + 1} of {len(function.jobs)}")
        for case in (cases := _cases(spec, options)):
            is_draft |= options.is_draft and _kernel(case, options.target).is_draft
            make = partial(_launch, case, options.target, inputs, outputs, sizes, only_if, job.origins)
            variant = tuned.get(make(0).kernel.digest, 0) if tuned else 0
            variants[launch := make(variant)] = make
            (setup if job.result in fixed else launches).append(launch)
            kernels.add(launch.kernel)
            if len(cases) == 1 and job.result not in fixed and options.target.uses_chains and not options.inside_plugin:
                groups_of = partial(_groups, sizes=sizes, only_if=only_if)
                candidates.append(Candidate(launch, case, groups_of, work_of(job, function)))
            if dump:
                module = schedule(replace(case, variant=variant), options.target, job.origins).module
                dump.write_kernel(position, case.case, launch, mlir.to_text(module))
        if observer and len(kernels) >= reported + _KERNELS_A_REPORT:
            reported = len(kernels)
            observer.has_grown(_program(function, options, numbers, setup, launches))
    ranges = {tensor.elements: None for tensor in [*numbers, *graph.in_order(function.outputs)]}
    program = replace(_program(function, options, numbers, setup, launches), index_ranges=tuple(ranges))
    if options.is_draft:
        return replace(program, is_draft=is_draft or may_have_chains(program, candidates, options.target)), variants
    progress.now("compiling chains of kernels")
    chains = find_chains(program, candidates, options.target)
    for number, chain in enumerate(chains if dump else ()):
        assert dump is not None
        dump.write(f"6-chain-{number}.cl", chain.kernel.source)
    return replace(program, chains=chains), variants
