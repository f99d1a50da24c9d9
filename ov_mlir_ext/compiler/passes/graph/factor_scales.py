"""Takes the scales out of a product of quantised activations and weights, so that it multiplies small integers.

    %2 = (levels * step + least) @ (codes * scale)    becomes    %3 = levels @ codes
                                                                 %2 = (%3 * step + least * sum(codes)) * scale

The integers are still declared as floats, so later passes treat them like any operand, and f16 holds them exactly.
`integer_operands` then stores them as bytes where a matrix instruction can take those. FakeConvert's 8-bit
floats go the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import Product, as_product
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, choose, constant, node
from ov_mlir_ext.compiler.ir.scalar_ops import FP8_OPS
from ov_mlir_ext.compiler.ir.views import as_bytes, guarded_load, root_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, expr

_MIDDLE = 128
_MOST_TAPS = 256  # that are tried, to find one that is never padding
_NEARLY_WHOLE = 1e-3  # of a level, since exporters round the limits to f32


@dataclass(frozen=True)
class _Levels:
    """A tensor that equals `integers * step + least`."""

    integers: Tensor
    step: float
    least: float

    @property
    def conversion(self) -> str:
        assert self.integers.body is not None
        return self.integers.body.op

    def define(self, tensor: Tensor) -> None:
        """Makes the tensor's other readers share the integers."""
        step, least = (constant(x, DType.F32) for x in (self.step, self.least))
        value = _sum(arithmetic("arith.mulf", self.integers.load(tensor.axes), step), least)
        tensor.redefine(value if tensor.dtype is DType.F32 else node("retype", tensor.dtype, [value]))


_Finder = Callable[[Tensor], _Levels | None]


def factor_scales(function: Function, options: Options) -> None:
    if not options.target.has_int8_products or options.narrow_type is None or options.activation_scale:
        return
    order = graph.in_order(function.outputs)
    fixed, found = graph.fixed_among(order, function.constants), dict[Tensor, _Levels | None]()

    def levels_of(tensor: Tensor) -> _Levels | None:
        if tensor not in found:
            found[tensor] = _as_levels(tensor, options.target.has_fp8_products)
        return found[tensor]

    for tensor in order:
        if tensor in fixed or tensor.dtype is not DType.F32:
            continue
        product = as_product(tensor.body, tensor.axes)
        if product and product.rows and product.columns:
            _ = _factor(tensor, product, fixed, levels_of) or _factor(tensor, product.transposed(), fixed, levels_of)
        elif pooled := _largest_levels(tensor, levels_of):
            found[tensor] = pooled
            pooled.define(tensor)


def _largest_levels(tensor: Tensor, levels_of: _Finder) -> _Levels | None:
    """The levels of a max pooling's result. It picks the same elements among the levels as among their values."""
    body = tensor.body
    if body is None or body.op != "reduce" or body.detail != "arith.maximumf" or body.operands[0].op != "load":
        return None
    (load,), (tap,), is_inside = body.operands, body.indices, ONE
    padded = load.detail.element(load.indices) if load.detail.body is not None else load
    if padded.op == "choose" and padded.operands[1].number == -math.inf and padded.operands[0].op == "load":
        load, is_inside = padded.operands[0], padded.indices[0]
    levels, taps = levels_of(load.detail), range(min(tap.extent.constant or 0, _MOST_TAPS))
    is_never_empty = any(is_inside.substitute(binding([tap], [expr(n)])) is ONE for n in taps)
    if levels is None or levels.step < 0 or levels.conversion in FP8_OPS or not is_never_empty:
        return None
    levels.define(load.detail)
    padding = body.operands[0].detail
    if padding is not load.detail:
        (inner,) = padding.body.find("load")
        padded = padding.body.replace(inner, levels.integers.load(inner.indices))
    source = levels.integers if padding is load.detail else Tensor(padding.shape, DType.F32, padded, padding.origin)
    largest = Tensor(tensor.shape, DType.F32, body.with_parts([source.load(body.operands[0].indices)]), tensor.origin)
    narrowing = "arith.fptoui" if levels.conversion == "arith.uitofp" else "arith.fptosi"
    exact = node(levels.conversion, DType.F32, [node(narrowing, DType.I8, [largest.load(tensor.axes)])])
    return replace(levels, integers=Tensor(tensor.shape, DType.F32, exact, tensor.origin))


def _factor(tensor: Tensor, product: Product, fixed: set[Tensor], levels_of: _Finder) -> bool:
    left, right = product.left.unwidened, product.right.unwidened
    if left.op != "load" or right.op != "load" or right.detail not in fixed:
        return False
    source, weights = root_load(left).detail, root_load(right)
    scaled = _codes_and_scale(weights, product)
    if scaled is None or (levels := levels_of(source)) is None:
        return False
    codes, scale = scaled
    factors = [
        _rebased(left, source, levels.integers, may_pad=not levels.least),
        _rebased(right, weights.detail, codes, True),
    ]
    if factors[0] is None or factors[1] is None:
        return False
    step, least = (constant(x, DType.F32) for x in (levels.step, levels.least))
    levels.define(source)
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


def _as_levels(tensor: Tensor, has_fp8: bool) -> _Levels | None:
    """The tensor as integer levels with a step, if it is quantised.

    If level 128 stands for 0, the integers are signed. Zero padding then needs no correction.
    """
    body = tensor.body.operands[0] if tensor.body is not None and tensor.body.op == "retype" else tensor.body
    body, divisor = _without_constant(body, "arith.divf", 1)
    body, least = _without_constant(body, "arith.addf", 0)
    body, step = _without_constant(body, "arith.mulf", 1)
    if body is None or body.op not in ("arith.uitofp", *FP8_OPS * has_fp8) or not (step and divisor):
        return None
    if (body.dtype, body.operands[0].dtype) != (DType.F32, DType.I8):
        return None
    if body.op == "arith.uitofp" and abs(least / step + _MIDDLE) < _NEARLY_WHOLE:
        centred = arithmetic("arith.xori", body.operands[0], constant(-_MIDDLE, DType.I8))
        body, least = node("arith.sitofp", DType.F32, [centred]), 0
    return _Levels(Tensor(tensor.shape, DType.F32, body, tensor.origin), step / divisor, least / divisor)


def _without_constant(value: Scalar | None, op: str, neutral: float) -> tuple[Scalar | None, float]:
    number = value.operands[1].number if value is not None and value.op == op else None
    return (value, neutral) if value is None or number is None else (value.operands[0], number)


def _codes_and_scale(weights: Scalar, product: Product) -> tuple[Tensor, Scalar] | None:
    """The codes and the scale of weights that are signed bytes or 8-bit floats, times a scale which doesn't change
    along the depth.
    """
    tensor: Tensor = weights.detail
    if tensor.body is None or tensor.body.op != "arith.mulf":
        return None
    for codes, scale in ((0, 1), (1, 0)):
        factor, own = tensor.element(weights.indices).operands[scale], tensor.body.operands[codes]
        body = root_load(own.unwidened).detail.body if own.unwidened.op == "load" else None
        found = as_bytes(body) if body is not None else None
        if found and found[1] != "arith.uitofp" and not factor.depends_on(product.depth):
            return Tensor(tensor.shape, tensor.dtype, own, tensor.origin), factor
    return None


def _rebased(load: Scalar, old: Tensor, new: Tensor, may_pad: bool) -> Scalar | None:
    """The same load of `new` in place of `old`, through copies of the views in between.

    None if they pad where they may not.
    """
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
