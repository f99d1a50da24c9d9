"""Checks the rules that the middle IR must keep after every pass. A breach is a bug of ours, not of the input."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import ANCHORS, Tensor
from ov_mlir_ext.compiler.ir.kernels import (
    Attention,
    Choice,
    Computation,
    Contraction,
    HorizontalFusion,
    Lines,
    Map,
    Store,
    Window,
)
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import PRODUCTS, Scalar
from ov_mlir_ext.compiler.ir.scalar_ops import SCALAR_OPS
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import axes
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr


def verify(function: Function, stage: str) -> None:
    """Raises if the IR is invalid. `stage` names what produced this IR."""
    problems = _in_jobs(function) if function.jobs else _in_graph(function)
    for tensor, problem in (*_in_outputs(function), *problems):
        raise CompileError(f"the compiler's IR is invalid after {stage}: the tensor from {tensor.origin!r} {problem}")


def _in_outputs(function: Function) -> Iterator[tuple[Tensor, str]]:
    for n, (tensor, port) in enumerate(zip(function.outputs, function.interface.outputs, strict=True)):
        is_quantised_cache = n in function.appends.values() and tensor.dtype is DType.I32
        if len(tensor.shape) != len(port.shape) or not (tensor.dtype is port.dtype or is_quantised_cache):
            yield tensor, "differs in type or rank from the result that it stands for"


def _in_graph(function: Function) -> Iterator[tuple[Tensor, str]]:
    """The problems of the tensor graph, from a depth-first walk.

    `is_finished` is False for the tensors on the current path.
    """
    given, is_finished = {*function.inputs, *function.constants}, dict[Tensor, bool]()
    stack = [(tensor, False) for tensor in function.outputs]
    while stack:
        tensor, is_leaving = stack.pop()
        if is_leaving:
            is_finished[tensor] = True
        elif tensor in is_finished:
            if not is_finished[tensor]:
                yield tensor, "depends on itself"
        elif tensor.body is None:
            is_finished[tensor] = True
            if tensor not in given:
                yield tensor, "has no body, and is neither an input nor a constant"
        else:
            is_finished[tensor] = False
            stack += [(tensor, True), *((source, False) for source in tensor.sources)]
            products = PRODUCTS[:1] if tensor.body.op == "attention" else ()
            problems = _in_scalar(tensor.body, tensor.axes, products, tensor.body.op == "recurrence", is_graph=True)
            yield from ((tensor, problem) for problem in problems)


def _in_jobs(function: Function) -> Iterator[tuple[Tensor, str]]:
    written = {tensor: [ONE] for tensor in (*function.inputs, *function.constants)}  # under which conditions
    for job in function.jobs:
        if not written.keys() >= set(job.sources):
            yield job.result, "reads a tensor that no earlier kernel writes"
        for result in job.results:
            if any(ONE in (earlier, job.only_if) or earlier is job.only_if for earlier in written.get(result, ())):
                yield result, "is written twice"
            if function.storage and result not in function.storage:
                yield result, "has no storage type"
            written.setdefault(result, []).append(job.only_if)
        yield from ((job.result, problem) for problem in _in_kernel(job.computation))
    yield from ((tensor, "is an output that no kernel writes") for tensor in function.outputs if tensor not in written)


def _in_kernel(kernel: Computation) -> Iterator[str]:
    if isinstance(kernel, Choice):
        yield from (*_in_kernel(kernel.then), *_in_kernel(kernel.otherwise))
    elif isinstance(kernel, HorizontalFusion):
        yield from (problem for part in kernel.parts for problem in _in_kernel(part))
    elif isinstance(kernel, Lines):
        for operand in kernel.operands:
            yield from _in_scalar(operand, [kernel.line, kernel.position], reduces=kernel.op == "sort")
    elif isinstance(kernel, Recurrence):
        for own in (*kernel.slots, *kernel.outputs):
            variables = [kernel.line, kernel.step, own.position]
            yield from _in_store(Store(own.value, own.offset), variables, reduces=own in kernel.stages)
    elif isinstance(kernel, Map):
        yield from _in_store(kernel.store, axes(kernel.shape))
    elif isinstance(kernel, Contraction):
        yield from _in_scalar(kernel.left, [kernel.batch, kernel.row, kernel.depth], reduces=kernel.is_gemv)
        for right in kernel.rights:
            yield from _in_scalar(right, [kernel.batch, kernel.column, kernel.depth])
        for part in kernel.ranges:
            for store in part.stores:
                yield from _in_store(store, [kernel.batch, kernel.row, part.column], PRODUCTS[: len(kernel.rights)])
    elif isinstance(kernel, Attention):
        yield from _in_attention(kernel)
    else:
        more = [kernel.pixel, kernel.channel] if isinstance(kernel, Window) else []
        yield from _in_store(kernel.store, [kernel.row, kernel.column, *more], reduces=True)
        if any(reduction.depends_on(kernel.column) for reduction in kernel.store.value.find("reduce")):
            yield "has a row reduction that depends on the column"


def _in_attention(kernel: Attention) -> Iterator[str]:
    row, position, sequences = kernel.row, kernel.position, kernel.sequences
    outer = [kernel.batch, *(sequences.variables if sequences else ())]
    yield from _in_scalar(kernel.query, [*outer, row, kernel.depth], reduces=kernel.is_short)
    if fresh := kernel.fresh:
        yield from _in_scalar(fresh.key, [*outer, fresh.number, kernel.depth], reduces=True)
    yield from _in_scalar(kernel.key, [*outer, position, kernel.depth])
    yield from _in_scalar(kernel.value, [*outer, position, kernel.column])
    yield from _in_scalar(kernel.score, [*outer, row, position], PRODUCTS[:1])
    yield from _in_scalar(kernel.sink, [*outer, row])
    if visible := kernel.visible:
        yield from (problem for limit in visible.limits for problem in _in_scalar(limit, [*outer, visible.block]))
        yield from _in_scalar(visible.clear_score, [*outer, row, position], PRODUCTS[:1])
    for lookup in sequences.lookups if sequences else ():
        yield from _in_scalar(lookup.value, [*outer, position])
    part_of_keys = kernel.split.part if kernel.split else ZERO
    yield from _in_store(kernel.store, [*outer, row, kernel.column, part_of_keys], PRODUCTS[:1])


def _in_store(
    store: Store, variables: Iterable[Expr], products: Collection[Scalar] = (), reduces: bool = False
) -> Iterator[str]:
    yield from _unbound(store.offset, variables)
    yield from _in_scalar(store.value, variables, products, reduces=reduces)


def _unbound(value: Scalar | Expr, variables: Iterable[Expr]) -> Iterator[str]:
    """The problems of variables that nothing binds.

    Symbols without an extent are run-time sizes, which any formula may use.
    """
    bound = {variable.symbol for variable in variables if variable is not ZERO}
    yield from (f"uses the variable {symbol}, which nothing binds" for symbol in value.symbols - bound if symbol.extent)


def _in_scalar(
    value: Scalar,
    variables: Iterable[Expr],
    products: Collection[Scalar] = (),
    reduces: bool = False,
    is_graph: bool = False,
) -> Iterator[str]:
    yield from _unbound(value, variables)
    for scalar in value.walk():
        if scalar.op not in SCALAR_OPS:
            yield f"has the unknown op {scalar.op}"
        elif scalar.op == "load" and len(scalar.indices) != len(scalar.detail.shape):
            yield f"loads a tensor of rank {len(scalar.detail.shape)} with {len(scalar.indices)} indices"
        elif scalar.op == "product" and scalar not in products:
            yield "uses a matrix product where there is none"
        elif scalar.op in ANCHORS and not ((is_graph and scalar is value) or (reduces and scalar.op == "reduce")):
            yield f"has a {scalar.op} where none can run"
