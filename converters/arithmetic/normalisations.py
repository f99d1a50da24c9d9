"""Softmax and the normalisations."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.arithmetic.reductions import keeping_dims, mean, squares
from ov_mlir_ext.converters.elements import F32, element_of
from ov_mlir_ext.converters.indexing.padding import NONE, padded
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import CONSTANT_AXES, FLOAT, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    elementwise,
    empty,
    generate,
    in_f32,
    reduce,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, equal, expr


def _mean_keeping_dims(x: Value, axes: Sequence[int]) -> Value:
    return keeping_dims(mean(x, axes), x, axes)


@converts("LogSoftmax", types=FLOAT)
def log_softmax(node: Node, x: Value) -> Value:
    axes = [attribute(node, "axis") % x.rank]
    top = keeping_dims(reduce(x, axes, Number.maximum, -math.inf), x, axes)
    shifted = elementwise(lambda v, largest: v.to(F32) - largest, x, top)
    sums = keeping_dims(reduce(elementwise(lambda v: v.apply("math.exp"), shifted), axes, operator.add, 0), x, axes)
    return retyped(elementwise(operator.sub, shifted, elementwise(lambda v: v.apply("math.log"), sums)), x.element)


@converts("NormalizeL2", types=FLOAT, limits=CONSTANT_AXES)
def normalise_l2(node: Node, x: Value, axes: Value) -> Value:
    reduced, epsilon = axes.axes(x.rank), float(attribute(node, "eps"))
    if not reduced:
        return elementwise(lambda v: v.like(1).where(v.compare("ne", 0), 0), x)
    sums, adds = (
        keeping_dims(reduce(squares(x), reduced, operator.add, 0), x, reduced),
        mode_of(node, "eps_mode") == "add",
    )
    inverse = elementwise(lambda v: 1 / (v + epsilon if adds else v.maximum(epsilon)).apply("math.sqrt"), sums)
    return retyped(elementwise(lambda v, scale: v.to(F32) * scale, x, inverse), x.element)


def _by_channel(x: Value, vector: Value) -> Value:
    vector = require_shape(vector, x.shape[1:2], "a normalisation needs one parameter for each channel")
    return reshape(vector, [x.shape[1], *[ONE] * (x.rank - 2)])


@converts("BatchNormInference", types=FLOAT)
def batch_norm(node: Node, *inputs: Value) -> Value:
    x, *vectors = inputs
    (gamma, beta, centre, variance), epsilon = (_by_channel(x, v) for v in vectors), float(attribute(node, "epsilon"))
    scale = elementwise(lambda g, v: g.to(F32) / (v.to(F32) + epsilon).apply("math.sqrt"), gamma, variance, element=F32)
    return elementwise(in_f32(lambda m, s, b, v: (v - m) * s + b), centre, scale, beta, x)


@converts("GroupNormalization", types=FLOAT)
def group_norm(node: Node, x: Value, gamma: Value, beta: Value) -> Value:
    """Converts GroupNormalization.

    The statistics and the parameters fold into a table of two numbers for each channel of each image.
    """
    (batch, channels, *space), groups = x.shape, expr(attribute(node, "num_groups"))
    x.writer.require(equal(channels % groups, 0), "a GroupNormalization's groups don't divide its channels")
    width, epsilon = channels // groups, float(attribute(node, "epsilon"))
    grouped, gamma, beta = (
        reshape(x, [batch, groups, width, *space]),
        *(reshape(_by_channel(x, v), [groups, width]) for v in (gamma, beta)),
    )
    inner = range(2, grouped.rank)
    centre = mean(grouped, inner)
    distances = elementwise(lambda v, m: v.to(F32) - m, grouped, keeping_dims(centre, grouped, inner))
    variance = mean(squares(distances), inner)

    def entry(at: Indices) -> Number:
        image, is_shift, group, channel = at
        scale = gamma.at(group, channel).to(F32) / (variance.at(image, group) + epsilon).apply("math.sqrt")
        shift = beta.at(group, channel).to(F32) - centre.at(image, group) * scale
        return shift.where(Number.truth(x.writer, is_shift), scale)

    table = generate([gamma, beta, centre, variance], [batch, expr(2), groups, width], F32, entry)
    table = reshape(table, [batch, expr(2), groups * width])

    def element(at: Indices) -> Number:
        scale, shift = (table.at(at[0], n, at[1]) for n in (ZERO, ONE))
        return (x.at(*at).to(F32) * scale + shift).to(x.element, rounds=False)

    return generate([x, table], x.shape, x.element, element)


@converts("Softmax", types=FLOAT)
def softmax(node: Node, x: Value) -> Value:
    if not x.rank:
        raise Refusal("its input is a scalar")
    source, result = x.name, empty(x.writer, x.shape, x.element)
    operands = f"ins({source} : {x.type}) outs({result.name} : {x.type}) -> {x.type}"
    name = x.writer.op(f"linalg.softmax dimension({attribute(node, 'axis') % x.rank}) {operands}")
    return Value.named(x.writer, name, x.element, x.shape)


@converts("MVN", types=FLOAT, limits=CONSTANT_AXES)
def mean_variance_normalisation(node: Node, x: Value, axes: Value | None = None) -> Value:
    if axes is None:  # the first version has its axes as attributes
        first = 1 if attribute(node, "across_channels") else 2
        reduced = list(attribute(node, "reduction_axes") or range(first, x.rank))
    else:
        reduced = axes.axes(x.rank)
    centred = elementwise(lambda v, centre: v.to(F32) - centre, x, _mean_keeping_dims(x, reduced))
    if not attribute(node, "normalize_variance"):
        return retyped(centred, x.element)
    epsilon, is_outside = float(attribute(node, "eps")), mode_of(node, "eps_mode") == "outside_sqrt"
    variance = _mean_keeping_dims(elementwise(lambda v: v * v, centred), reduced)
    inverse = elementwise(
        lambda v: 1 / (v.apply("math.sqrt") + epsilon if is_outside else (v + epsilon).apply("math.sqrt")), variance
    )
    return elementwise(lambda v, scale: (v * scale).to(x.element, rounds=False), centred, inverse, element=x.element)


@converts("LRN", types=FLOAT, limits=CONSTANT_AXES)
def local_response_norm(node: Node, x: Value, axes: Value) -> Value:
    size, chosen = attribute(node, "size"), sorted(set(axes.axes(x.rank)))
    reach, scale = expr((size - 1) // 2), float(attribute(node, "alpha")) / size ** len(chosen)
    wide = padded(x, [(reach, reach) if n in chosen else NONE for n in range(x.rank)])

    def square(at: Indices, taps: Indices) -> Number:
        value = wide.at(*(index + taps[chosen.index(n)] if n in chosen else index for n, index in enumerate(at)))
        return value.to(F32) * value.to(F32)

    def normalised(total: Number, value: Number) -> Number:
        base: Number = total * scale + attribute(node, "bias")
        return value / base.apply("math.powf", attribute(node, "beta"))

    totals = reduce_generated([wide], x.shape, [2 * reach + 1] * len(chosen), F32, square, operator.add, 0)
    return elementwise(in_f32(normalised), totals, x)


@converts(
    "RMS",
    types=FLOAT,
    limits="OpenVINO's internal op, along the last axis. The decomposed form fuses into the same kernel.",
)
def root_mean_square(node: Node, x: Value, gamma: Value | None = None) -> Value:
    epsilon = float(attribute(node, "epsilon"))
    if attribute(node, "axis", -1) not in (-1, x.rank - 1):
        raise Refusal("it normalises along another axis than the last")
    mean_square = _mean_keeping_dims(squares(x), [x.rank - 1])
    result = elementwise(lambda v, m: v.to(F32) * (m + epsilon).apply("math.rsqrt"), x, mean_square)
    if gamma is not None:
        result = elementwise(lambda g, v: v * g.to(F32), gamma, result)
    return retyped(result, element_of(node.get_output_element_type(0)))
