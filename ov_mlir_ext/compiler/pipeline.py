"""The whole compiler on one page: simplify, read, fuse, schedule, emit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from ov_mlir_ext._cache import cached
from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._program import Buffer, Interface, Kernel, Launch, Program, pitch_of
from ov_mlir_ext._symbolic import Expr
from ov_mlir_ext.compiler import graph, mlir, read_linalg, read_tensor  # noqa: F401  (they register their rules)
from ov_mlir_ext.compiler.arguments import Request, bind_arguments
from ov_mlir_ext.compiler.decoding import split_keys
from ov_mlir_ext.compiler.dump import Dump
from ov_mlir_ext.compiler.emit import emit
from ov_mlir_ext.compiler.fuse import fuse
from ov_mlir_ext.compiler.graph import Function, Tensor
from ov_mlir_ext.compiler.idioms import recognise_attention
from ov_mlir_ext.compiler.kernels import Job, Map, RowReduction
from ov_mlir_ext.compiler.operands import narrow_operands
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.outline import outline
from ov_mlir_ext.compiler.packing import pack_weights
from ov_mlir_ext.compiler.pairs import fuse_pairs
from ov_mlir_ext.compiler.read import read
from ov_mlir_ext.compiler.saturate_outputs import saturate_outputs
from ov_mlir_ext.compiler.scale_activations import scale_activations
from ov_mlir_ext.compiler.schedules import schedule
from ov_mlir_ext.compiler.siblings import merge_siblings
from ov_mlir_ext.compiler.simplify import simplify
from ov_mlir_ext.compiler.size_names import own_size
from ov_mlir_ext.compiler.targets import Target

Variants = dict[Launch, Callable[[int], Launch]]  # for each launch, what makes its others


def read_interface(text: str) -> Interface:
    """The function's ports and shape rules. This needs no device."""
    return read(simplify(text)).interface


@lru_cache(maxsize=256)
def interface_of(text: str) -> Interface:
    return cached("interfaces", (text,), lambda: read_interface(text))


@lru_cache(maxsize=256)
def compile_cached(text: str, options: Options) -> Program:
    return cached("programs", (text, options), lambda: compile_text(text, options))


def compile_text(text: str, options: Options, dump: Dump | None = None) -> Program:
    return compile_with_variants(text, options, dump)[0]


def compile_with_variants(text: str, options: Options, dump: Dump | None = None) -> tuple[Program, Variants]:
    module = simplify(text)
    if dump:
        dump.write("1-input.mlir", text)
        dump.write("2-simplified.mlir", mlir.to_text(module))
    function = read(module)
    _add_pitches(function, options)
    _separate_outputs(function)
    if options.output_types:
        saturate_outputs(function, options.output_types)
    recognise_attention(function)

    constants = {function.inputs[n] for n in options.constants}
    constants.update(tensor for tensor in graph.in_order(function.outputs) if tensor.data is not None)
    if options.activation_scale:
        scale_activations(function, constants, options.activation_scale)
    jobs = fuse_pairs(outline(fuse(function, constants)), function.outputs)
    jobs = merge_siblings(jobs, function.outputs, _fixed(jobs, constants, function))
    jobs = split_keys(jobs, options.target)
    fixed = _fixed(jobs, constants, function)
    storage, ports = (
        _storage(function, jobs, constants, fixed, options),
        {*function.inputs, *function.outputs, *constants},
    )
    kept = _read_twice(jobs, fixed) | {function.inputs[n] for n in options.shared}
    jobs = narrow_operands(jobs, storage, ports, fixed, kept, options)
    jobs = pack_weights(jobs, storage, _fixed(jobs, constants, function), kept, options.target)
    if dump:
        dump.write_jobs("3-fused.txt", jobs, storage)
    return _assemble(function, jobs, storage, constants, options, dump)


def _add_pitches(function: Function, options: Options) -> None:
    for position, axis in options.pitched:
        exact = function.inputs[position]
        roomy = Tensor(
            (*exact.shape[:axis], pitch_of(position), *exact.shape[axis + 1 :]), exact.dtype, used=exact.shape
        )
        exact.redefine(roomy.load(exact.axes))
        function.inputs[position] = roomy


def _read_twice(jobs: Sequence[Job], fixed: Collection[Tensor]) -> set[Tensor]:
    """Weights such as a tied embedding, which would exist twice if a contraction had its own form of them."""
    others = (job for job in jobs if isinstance(job.computation, Map | RowReduction) and job.result not in fixed)
    return {source for job in others for source in job.sources if source in fixed}


def _separate_outputs(function: Function) -> None:
    """Each output is a buffer of its own, so an input, or a tensor that is returned twice, is copied."""
    for n, tensor in enumerate(function.outputs):
        if tensor.body is None or tensor in function.outputs[:n]:
            function.outputs[n] = tensor.copy()


def _fixed(jobs: Sequence[Job], constants: Collection[Tensor], function: Function) -> set[Tensor]:
    """The tensors that are the same in every call."""
    fixed = set(constants)
    for job in jobs:
        if fixed.issuperset(job.sources) and not job.depends_on_sizes and job.result not in function.outputs:
            fixed.add(job.result)
    return fixed


def _storage(
    function: Function, jobs: Sequence[Job], constants: Collection[Tensor], fixed: Collection[Tensor], options: Options
) -> dict[Tensor, DType]:
    storage = {tensor: tensor.dtype for tensor in [*function.inputs, *constants]}
    for job in jobs:
        tensor = job.result
        is_bare_sum = (
            tensor.body is not None and tensor.body.op == "reduce" and isinstance(job.computation, RowReduction)
        )
        needs_range = options.precision == "f32" or options.activation_scale is not None
        keeps_f32 = is_bare_sum or (needs_range and tensor not in fixed)
        storage[tensor] = DType.F32 if tensor.dtype.is_float and keeps_f32 else tensor.dtype
    storage = {t: {DType.INDEX: DType.I64}.get(dtype, dtype) for t, dtype in storage.items()}
    storage |= {job.result: DType.I32 for job in jobs if job.result.dtype is DType.I4}
    storage |= zip(function.inputs, options.input_types or [t.dtype for t in function.inputs], strict=True)
    storage |= zip(function.outputs, options.output_types or [t.dtype for t in function.outputs], strict=True)
    return storage


@lru_cache(maxsize=1024)
def _kernel(request: Request, target: Target) -> tuple[Kernel, Expr]:
    """Equal layers, also of different functions, are scheduled once."""
    scheduled = schedule(request, target)
    return emit(scheduled, target), scheduled.groups


def _launch(
    request: Request,
    target: Target,
    inputs: tuple[int, ...],
    output: int,
    sizes: tuple[Expr, ...],
    origins: tuple[str, ...],
    variant: int,
) -> Launch:
    kernel, groups = _kernel(replace(request, variant=variant), target)
    groups = groups.substitute({own_size(n).symbol: value for n, value in enumerate(sizes)})
    return Launch(kernel, inputs, output, groups, sizes, origins)


def _assemble(
    function: Function,
    jobs: Sequence[Job],
    storage: dict[Tensor, DType],
    constants: Collection[Tensor],
    options: Options,
    dump: Dump | None,
) -> tuple[Program, Variants]:
    interface, fixed = function.interface, _fixed(jobs, constants, function)
    unsigned = {tensor for tensor, port in zip(function.outputs, interface.outputs, strict=True) if port.unsigned}
    numbers = {tensor: n for n, tensor in enumerate(function.inputs)}
    setup: list[Launch] = []
    launches: list[Launch] = []
    variants, tuned = Variants(), dict(options.variants)
    for position, job in enumerate(jobs):
        request, sources, sizes = bind_arguments(job, storage, job.result in unsigned)
        *inputs, output = (numbers.setdefault(tensor, len(numbers)) for tensor in [*sources, job.result])
        make = partial(_launch, request, options.target, tuple(inputs), output, sizes, job.origins)
        variant = tuned.get(make(0).kernel.digest, 0) if tuned else 0
        launch, request = make(variant), replace(request, variant=variant)
        variants[launch] = make
        (setup if job.result in fixed else launches).append(launch)
        if dump:
            dump.write_kernel(position, launch, mlir.to_text(schedule(request, options.target, job.origins).module))
    program = Program(
        interface,
        buffers=tuple(Buffer(storage[tensor], tensor.elements, tensor.data) for tensor in numbers),
        outputs=tuple(numbers[tensor] for tensor in function.outputs),
        constants=frozenset(numbers[tensor] for tensor in constants if tensor in numbers),
        setup=tuple(setup),
        launches=tuple(launches),
        index_ranges=tuple({tensor.elements: None for tensor in [*numbers, *graph.in_order(function.outputs)]}),
        target=options.target.name,
    )
    return program, variants
