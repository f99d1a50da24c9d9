"""The rule for `scf.for` over tensors. It reads the body once, with a variable for the step."""

from __future__ import annotations

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.reader import Reader, reads
from ov_mlir_ext.compiler.read.recurrence import LoopBody, UnsupportedLoopError, results_of
from ov_mlir_ext.compiler.read.scalars import origin_of, refuse
from ov_mlir_ext.compiler.read.tensor import slice_limits
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, equal, maximum


@reads("scf.for")
def _for(reader: Reader, operation: Operation) -> list[Tensor]:
    first, end, stride = (reader.size(value, operation) for value in list(operation.operands)[:3])
    if first is not ZERO or stride is not ONE or operation.parent.name != "func.func":
        raise refuse(operation, "a loop must count from 0 in steps of 1, and may not lie in another")
    block, step = mlir.body(operation), reader.fresh_variable(maximum(end, 0))
    (counter, *arguments), initial = block.arguments, [*map(reader.tensor, list(operation.operands)[3:])]
    if not all(tensor.dtype.is_float for tensor in initial):
        raise refuse(operation, "a loop may carry only tensors of floats")
    carried = [Tensor(tensor.shape, tensor.dtype) for tensor in initial]
    reader.meanings.update({counter: step, **dict(zip(arguments, carried, strict=True))})
    *operations, terminator = mlir.operations(block)
    yielded = list(terminator.operands)
    insertions = {
        n: x for n, pair in enumerate(zip(arguments, yielded, strict=True)) if (x := _insertion(*pair, counter))
    }
    for inner in (inner for inner in operations if inner not in insertions.values()):
        reader.read_op(inner)
    body = LoopBody(step, origin_of(operation))
    for n, (start, old) in enumerate(zip(initial, carried, strict=True)):
        if n in insertions:
            body.outputs.append(_inserted(reader, insertions[n], start, step))
            continue
        for before, after in zip(old.shape, (new := reader.tensor(yielded[n])).shape, strict=True):
            reader.require(equal(before, after), operation, "a loop changes the shape of a tensor that it carries")
        body.states.append((start, old, new))
    try:
        if any(check.depends_on(step) for check in reader.checks):
            raise UnsupportedLoopError("a size or the bounds of a slice depend on the step")
        last, stacked = map(iter, results_of(body, reader.fresh_variable))
    except UnsupportedLoopError as error:
        raise refuse(operation, str(error)) from None
    return [next(stacked if n in insertions else last) for n in range(len(initial))]


def _insertion(argument: mlir.Value, yielded: mlir.Value, counter: mlir.Value) -> Operation | None:
    """The `tensor.insert_slice` at the step's number along the first axis, if the loop only collects in this tensor."""
    users = [use.owner.operation for use in argument.uses if use.owner.operation.name != "tensor.dim"]
    if len(users) != 1 or users[0].name != "tensor.insert_slice" or users[0].results[0] != yielded:
        return None
    starts_at_the_step = ir.ShapedType.is_dynamic_size(users[0].attributes["static_offsets"][0])
    is_only_yielded = len([*yielded.uses]) == 1 and users[0].operands[1] == argument
    return users[0] if starts_at_the_step and is_only_yielded and users[0].operands[2] == counter else None


def _inserted(reader: Reader, insertion: Operation, whole: Tensor, step: Expr) -> Tensor:
    """What one step puts into the `whole`, with the shape of that less its first axis."""
    offsets, sizes, strides = slice_limits(reader, insertion, list(insertion.operands)[2:])
    part, message = reader.tensor(insertion.operands[0]), "each step must fill one whole entry of the first axis"
    given, wanted = (whole.shape[0], *sizes, *offsets[1:]), (step.extent, ONE, *whole.shape[1:])
    if len(part.shape) != len(sizes) - 1 or any(stride is not ONE for stride in strides):
        raise refuse(insertion, message)
    pairs = zip((*given, *part.shape), (*wanted, *[ZERO] * len(part.shape), *whole.shape[1:]), strict=True)
    for pair in pairs:
        reader.require(equal(*pair), insertion, message)
    return part
