"""Takes the scales out of a product of quantised activations and weights, so that it multiplies small integers.

    %2 = (levels * step + least) @ (codes * scale)    becomes    %3 = levels @ codes
                                                                 %2 = (%3 * step + least * sum(codes)) * scale

The integers are still declared as floats, so later passes treat them like any operand, and f16 holds them exactly.
`integer_operands` then stores them as bytes where a matrix instruction can take those.
"""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import Product, as_product
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, choose, constant, node
from ov_mlir_ext.compiler.ir.views import guarded_load, root_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, ZERO

_MIDDLE = 128
_NEARLY_WHOLE = 1e-3  # of a level, since exporters round the limits to f32


@dataclass(frozen=True)
class _Levels:
    """A tensor that equals `integers * step + least`."""

    integers: Tensor
    step: float
    least: float


def factor_scales(function: Function, options: Options) -> None:
    if not options.target.has_int8_products or options.narrow_type is None or options.activation_scale:
        return
    order = graph.in_order(function.outputs)
    fixed, found = graph.fixed_among(order, function.constants), dict[Tensor, _Levels]()
    for tensor in order:
        product = as_product(tensor.body, tensor.axes)
        if product and product.rows and product.columns and tensor not in fixed and tensor.dtype is DType.F32:
            _ = _factor(tensor, product, fixed, found) or _factor(tensor, product.transposed(), fixed, found)


def _factor(tensor: Tensor, product: Product, fixed: set[Tensor], found: dict[Tensor, _Levels]) -> bool:
    left, right = product.left.unwidened, product.right.unwidened
    if left.op != "load" or right.op != "load" or right.detail not in fixed:
        return False
    source, weights = root_load(left).detail, root_load(right)
    scaled = _codes_and_scale(weights, product)
    if scaled is None or (levels := found.get(source) or _as_levels(source)) is None:
        return False
    found[source], (codes, scale) = levels, scaled
    factors = [
        _rebased(left, source, levels.integers, may_pad=not levels.least),
        _rebased(right, weights.detail, codes, True),
    ]
    if factors[0] is None or factors[1] is None:
        return False
    step, least = (constant(x, DType.F32) for x in (levels.step, levels.least))
    source.redefine(_sum(arithmetic("arith.mulf", levels.integers.load(source.axes), step), least))
    total = arithmetic("arith.mulf", _summed(tensor, arithmetic("arith.mulf", factors[0], factors[1]), product), step)
    if levels.least:
        total = _sum(total, arithmetic("arith.mulf", _summed(tensor, factors[1], product), least))
    tensor.redefine(arithmetic("arith.mulf", total, _widened(scale)))
    return True


def _sum(a: Scalar, b: Scalar) -> Scalar:
    return a if b.number == 0 else arithmetic("arith.addf", a, b)


def _widened(value: Scalar) -> Scalar:
    return value if value.dtype is DType.F32 else node("arith.extf", DType.F32, [value])


def _summed(like: Tensor, term: Scalar, product: Product) -> Scalar:
    """A load of the term's sum over the depth, from a tensor with just the axes that the term has."""
    indices = [axis if term.depends_on(axis) else ZERO for axis in like.axes]
    body = node("reduce", DType.F32, [term], [product.depth], "arith.addf")
    return Tensor(
        tuple(ONE if index is ZERO else index.extent for index in indices), DType.F32, body, like.origin
    ).load(indices)


def _as_levels(tensor: Tensor) -> _Levels | None:
    """If level 128 stands for 0, the integers are signed. Zero padding then needs no correction."""
    body, least = _without_constant(tensor.body, "arith.addf", 0)
    body, step = _without_constant(body, "arith.mulf", 1)
    if (
        body is None
        or body.op != "arith.uitofp"
        or (body.dtype, body.operands[0].dtype) != (DType.F32, DType.I8)
        or not step
    ):
        return None
    if abs(least / step + _MIDDLE) < _NEARLY_WHOLE:
        centred = arithmetic("arith.xori", body.operands[0], constant(-_MIDDLE, DType.I8))
        body, least = node("arith.sitofp", DType.F32, [centred]), 0
    return _Levels(Tensor(tensor.shape, DType.F32, body, tensor.origin), step, least)


def _without_constant(value: Scalar | None, op: str, neutral: float) -> tuple[Scalar | None, float]:
    number = value.operands[1].number if value is not None and value.op == op else None
    return (value, neutral) if value is None or number is None else (value.operands[0], number)


def _codes_and_scale(weights: Scalar, product: Product) -> tuple[Tensor, Scalar] | None:
    """For weights that are signed bytes times a scale which doesn't change along the depth."""
    tensor: Tensor = weights.detail
    if tensor.body is None or tensor.body.op != "arith.mulf":
        return None
    for codes, scale in ((0, 1), (1, 0)):
        factor, own = tensor.element(weights.indices).operands[scale], tensor.body.operands[codes]
        body = root_load(own.unwidened).detail.body if own.unwidened.op == "load" else None
        are_bytes = body is not None and body.op == "arith.sitofp" and body.operands[0].dtype is DType.I8
        if are_bytes and not factor.depends_on(product.depth):
            return Tensor(tensor.shape, tensor.dtype, own, tensor.origin), factor
    return None


def _rebased(load: Scalar, old: Tensor, new: Tensor, may_pad: bool) -> Scalar | None:
    """The load, through copies of the views that lead to `old`, but of `new`. None if they pad where they may not."""
    tensor: Tensor = load.detail
    if tensor is old:
        return _widened(new.load(load.indices))
    assert tensor.body is not None
    guard, inner = guarded_load(tensor.body) or (ONE, None)
    element = _rebased(inner, old, new, may_pad) if inner is not None and (may_pad or guard is ONE) else None
    if element is None:
        return None
    return Tensor(tensor.shape, DType.F32, choose(guard, element, constant(0, DType.F32)), tensor.origin).load(
        load.indices
    )
