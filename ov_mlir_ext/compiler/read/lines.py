"""Rules for our ops along the lines of a matrix: scan, sort and scatter. docs/architecture.md defines them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ov_mlir_ext.compiler.ir import scalar
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.reader import Reader, reads
from ov_mlir_ext.compiler.read.scalars import refuse
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ZERO, equal

_WORDS = (DType.F32, DType.I32, DType.I64)
_COMBINERS = {"addf", "mulf", "minimumf", "maximumf", "addi", "muli", "xori", "minsi", "maxsi", "minui", "maxui"}


def _matrices(reader: Reader, operation: Operation, types: Sequence[Collection[DType]]) -> list[Tensor]:
    """The operands, each of one of its `types`. The result is like the last."""
    given = list(operation.operands)
    are_matrices = all(isinstance(v.type, ir.RankedTensorType) and v.type.rank == 2 for v in given)
    if len(given) != len(types) or not are_matrices or [r.type for r in operation.results] != [given[-1].type]:
        raise refuse(operation, f"it takes {len(types)} matrices, and gives one of the last one's type")
    tensors = [*map(reader.tensor, given)]
    for n, (tensor, allowed) in enumerate(zip(tensors, types, strict=True)):
        if tensor.dtype not in allowed:
            raise refuse(operation, f"operand {n} must be of {' or '.join(dtype.value for dtype in allowed)}")
        reader.require(equal(tensor.shape[0], tensors[0].shape[0]), operation, "its operands differ in their lines")
    return tensors


def _along_lines(
    reader: Reader, operation: Operation, sources: Sequence[Tensor], like: Tensor, combiner: str
) -> Tensor:
    position = reader.fresh_variable(sources[0].shape[1])

    def body(at: Indices) -> scalar.Scalar:
        elements = [source.load([at[0], position]) for source in sources]
        return scalar.node(operation.name.partition(".")[2], like.dtype, elements, [position], combiner)

    return reader.define(operation, like.shape, body)


@reads("ov_mlir_ext.scan")
def _scan(reader: Reader, operation: Operation) -> Tensor:
    (lines,) = _matrices(reader, operation, [_WORDS])
    return _along_lines(reader, operation, [lines], lines, "arith.addf" if lines.dtype.is_float else "arith.addi")


@reads("ov_mlir_ext.sort")
def _sort(reader: Reader, operation: Operation) -> Tensor:
    """Reads a sort.

    A sort and a scatter work in their results' memory. Another tensor follows, whose storage may be changed.
    """
    (lines,) = _matrices(reader, operation, [[DType.I64]])
    ordered = _along_lines(reader, operation, [lines], lines, "arith.maxsi")
    return reader.define(operation, lines.shape, lambda at: scalar.arithmetic("arith.ori", *[ordered.load(at)] * 2))


@reads("ov_mlir_ext.scatter")
def _scatter(reader: Reader, operation: Operation) -> Tensor:
    targets, values, init = _matrices(reader, operation, [[DType.I64], _WORDS, _WORDS])
    name = str(operation.attributes.get("combiner", "")).strip('"')
    if name not in _COMBINERS or name.endswith("f") != init.dtype.is_float or values.dtype is not init.dtype:
        raise refuse(operation, f"values and init need one type, and a combiner for it among {sorted(_COMBINERS)}")
    reader.require(equal(targets.shape[1], values.shape[1]), operation, "it needs one target for each value")
    if targets.shape[1] is ZERO:
        return init
    totals = _along_lines(reader, operation, [targets, values], init, combiner := f"arith.{name}")
    return reader.define(operation, init.shape, lambda at: scalar.arithmetic(combiner, init.load(at), totals.load(at)))
