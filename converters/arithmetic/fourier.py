"""The DFT family, STFT and ISTFT. A complex tensor has a last axis of 2.

A transform is Stockham's FFT, in f32. Each stage is elementwise, and multiplies the length that is done by a radix:

    next[k, m] = Σ root^(q·k) · done[k % length, m + q·rest]    for q below the radix
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import F32
from ov_mlir_ext.converters.indexing.padding import NONE, padded
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, attribute, converts
from ov_mlir_ext.converters.writing.linalg import (
    elementwise,
    generate,
    permuted,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
    sliced,
    sum_generated,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Expr,
    ceil_divide,
    equal,
    expr,
    less,
    maximum,
    minimum,
    product,
)

_TWO = expr(2)
_LARGEST_SPELLED_RADIX = 10
_LARGEST_RADIX = 4096  # a stage takes so many steps for each element
_LENGTHS = f"A transform's length is static, and has no prime factor above {_LARGEST_RADIX}."
_SIGNAL_SIZES = f"The axes and the signal sizes are constant. {_LENGTHS}"
_FRAMES = f"The frames' size and step are constant. {_LENGTHS}"


def _radices(length: Expr) -> list[Expr]:
    """The largest first, where the product of two indices is still small."""
    if (rest := length.constant) is None:
        raise Refusal("the length of its transform is dynamic")
    radices = []
    for radix in (*range(_LARGEST_SPELLED_RADIX, 1, -1), *range(_LARGEST_SPELLED_RADIX, _LARGEST_RADIX)):
        while rest > 1 and rest % radix == 0:
            radices.append(radix)
            rest //= radix
    radices.sort(reverse=True)
    if rest > 1 or any(radix * math.prod(radices[: n + 1]) > LARGEST_SIZE for n, radix in enumerate(radices)):
        raise Refusal("the length of its transform has prime factors that are too large")
    return [*map(expr, radices)]


def _roots(like: Value, length: Expr, is_inverse: bool) -> Value:
    """The powers of the root of unity. Angles stay within half a turn, where f32 has more digits for them."""
    number = functools.partial(Number.of_size, like.writer, element=F32)

    def element(at: Indices) -> Number:
        turns = number(at[0] - length * less(length, 2 * at[0])) / number(length)
        angle = turns * (math.tau if is_inverse else -math.tau)
        return angle.apply("math.sin").where(Number.truth(like.writer, at[1]), angle.apply("math.cos"))

    return generate([like], [length, _TWO], F32, element)


def _stage(x: Value, roots: Value, done: Expr, radix: Expr) -> Value:
    """`x` and the result are [before, done × rest, after, 2]."""
    before, length, after, _ = x.shape
    grown, rest = done * radix, length // (done * radix)
    x = reshape(x, [before, done, radix, rest, after, _TWO])

    def term(at: Indices, taps: Indices) -> Number:
        (line, k, m, inner, part), (q,) = at, taps
        own, other = (x.at(line, k % done, q, m, inner, side) for side in (part, 1 - part))
        if q is ZERO:
            return own
        cos, sin = (roots.at(q * k % grown * rest, expr(n)) for n in range(2))
        return own * cos + other * sin.where(Number.truth(x.writer, part), -sin)

    result = sum_generated([x, roots], [before, grown, rest, after, _TWO], radix, term, _LARGEST_SPELLED_RADIX)
    return reshape(result, [before, length, after, _TWO])


def _transformed(x: Value, axis: int, is_inverse: bool = False) -> Value:
    length, done = x.shape[axis], ONE
    lines = reshape(x, [product(x.shape[:axis]), length, product(x.shape[axis + 1 : -1]), _TWO])
    roots = _roots(lines, length, is_inverse)
    for radix in _radices(length):
        lines, done = _stage(lines, roots, done, radix), done * radix
    if is_inverse:
        lines = elementwise(lambda v: v / Number.of_size(x.writer, length, F32), lines)
    return reshape(lines, x.shape)


def _resized(x: Value, sizes: dict[int, Expr]) -> Value:
    """Cut, or padded with zeros, at the end of these axes."""
    return padded(x, [(ZERO, sizes[n] - extent) if n in sizes else NONE for n, extent in enumerate(x.shape)])


def _complex(x: Value) -> Value:
    return retyped(require_shape(x, [*x.shape[:-1], _TWO], "a complex tensor's last axis isn't 2 long"), F32)


def _from_real(x: Value, axes: Sequence[int]) -> Value:
    """The spectrum. Along the last of the axes, it has only the half that the other one mirrors."""
    real = retyped(x, F32)
    spectrum = generate(
        [real], [*x.shape, _TWO], F32, lambda at: real.at(*at[:-1]).where(Number.truth(x.writer, 1 - at[-1]), 0)
    )
    *others, last = axes
    whole, length = _transformed(spectrum, last), x.shape[last]

    def element(at: Indices) -> Number:
        """The middle bin is real. Rounding would leave it a small imaginary part, whose sign flips its phase."""
        return whole.at(*at).where(Number.truth(x.writer, 1 - at[-1] * equal(2 * at[last], length)), 0)

    half = generate([whole], [*whole.shape[:last], length // 2 + 1, *whole.shape[last + 1 :]], F32, element)
    return functools.reduce(_transformed, others, half)


def _to_real(half: Value, axis: int, length: Expr) -> Value:
    """The signal of this length, whose spectrum along the axis starts with `half`."""
    half = _resized(half, {axis: length // 2 + 1})

    def element(at: Indices) -> Number:
        value = half.at(*at[:axis], minimum(at[axis], length - at[axis]), *at[axis + 1 :])
        return (-value).where(Number.truth(half.writer, at[-1] * less(length // 2, at[axis])), value)

    whole = generate([half], [*half.shape[:axis], length, *half.shape[axis + 1 :]], F32, element)
    signal = _transformed(whole, axis, is_inverse=True)
    return reshape(sliced(signal, {signal.rank - 1: (ZERO, ONE, 1)}), signal.shape[:-1])


def _signal_sizes(axes: Sequence[int], sizes: Value | None) -> dict[int, Expr]:
    given = zip(axes, sizes.sizes("signal size"), strict=True) if sizes else ()
    return {axis: size for axis, size in given if size.constant != -1}


@converts("DFT", "IDFT", types=FLOAT, limits=_SIGNAL_SIZES)
def dft(node: Node, x: Value, axes: Value, sizes: Value | None = None) -> Value:
    chosen = axes.axes(x.rank - 1)
    result = _resized(_complex(x), _signal_sizes(chosen, sizes))
    for axis in chosen:
        result = _transformed(result, axis, is_inverse=node.get_type_name() == "IDFT")
    return retyped(result, x.element)


@converts("RDFT", types=FLOAT, limits=_SIGNAL_SIZES)
def real_dft(node: Node, x: Value, axes: Value, sizes: Value | None = None) -> Value:
    chosen = axes.axes(x.rank)
    return retyped(_from_real(_resized(x, _signal_sizes(chosen, sizes)), chosen), x.element)


@converts("IRDFT", types=FLOAT, limits=_SIGNAL_SIZES)
def inverse_real_dft(node: Node, x: Value, axes: Value, sizes: Value | None = None) -> Value:
    *others, last = chosen = axes.axes(x.rank - 1)
    wanted = _signal_sizes(chosen, sizes)
    length = wanted.pop(last, 2 * (x.shape[last] - 1))
    result = _resized(_complex(x), wanted)
    for axis in others:
        result = _transformed(result, axis, is_inverse=True)
    return retyped(_to_real(result, last, length), x.element)


def _framing(window: Value, frame_size: Value, frame_step: Value) -> tuple[Value, int, int]:
    """The window in the middle of a frame, and the frames' size and step."""
    (size,), (step,) = frame_size.integers("frame size"), frame_step.integers("frame step")
    spare = size - window.shape[0]
    window.writer.require(less(-1, spare), "a window is longer than its frames")
    return padded(retyped(window, F32), [(spare // 2, spare - spare // 2)]), size, step


def _bins_first(x: Value) -> Value:
    """Swaps the frames and the bins."""
    return permuted(x, [*range(x.rank - 3), x.rank - 2, x.rank - 3, x.rank - 1])


@converts("STFT", types=FLOAT, limits=_FRAMES)
def stft(node: Node, signal: Value, *framing: Value) -> Value:
    (window, size, step), (*batch, length) = _framing(*framing), signal.shape
    signal.writer.require(less(size - 1, length), "an STFT's signal is shorter than a frame")

    def element(at: Indices) -> Number:
        return signal.at(*at[:-2], at[-2] * step + at[-1]).to(F32) * window.at(at[-1])

    frames = generate([signal, window], [*batch, (length - size) // step + 1, expr(size)], F32, element)
    spectra = _from_real(frames, [frames.rank - 1])
    return retyped(_bins_first(spectra) if attribute(node, "transpose_frames") else spectra, signal.element)


@converts("ISTFT", types=FLOAT, limits=f"The signal's length {FROM_SHAPES} {_FRAMES}")
def istft(
    node: Node, x: Value, given: Value, frame_size: Value, frame_step: Value, wanted: Value | None = None
) -> Value:
    (window, size, step), (*batch, _, count, _) = _framing(given, frame_size, frame_step), x.shape
    spectra = require_shape(x, [*batch, expr(size // 2 + 1), count, _TWO], "an ISTFT's bins don't fit its frames")
    frames = _to_real(_bins_first(_complex(spectra)), x.rank - 2, expr(size))
    margin, gain = size // 2 * attribute(node, "center"), math.sqrt(size) if attribute(node, "normalized") else 1
    (length,) = wanted.sizes("signal length") if wanted else [(count - 1) * step + size - 2 * margin]

    def overlaid(sources: list[Value], shape: list[Expr]) -> Value:
        """The sum of the windowed frames, or of the window's squares."""

        def term(at: Indices, taps: Indices) -> Number:
            frame, place = (at[-1] + margin) // step - taps[0], (at[-1] + margin) % step + taps[0] * step
            nearest, weight = minimum(maximum(frame, 0), count - 1), window.at(inside := minimum(place, size - 1))
            value = frames.at(*at[:-1], nearest, inside) if frames in sources else weight
            counts = less(-1, frame) * less(frame, count) * less(place, size)
            return (value * weight).where(Number.truth(x.writer, counts), 0)

        return reduce_generated(sources, shape, [ceil_divide(expr(size), step)], F32, term, operator.add, 0)

    def normalised(total: Number, weight: Number) -> Number:
        return (total * gain / weight).where(weight.compare("ne", 0), 0)

    x.writer.require(less(0, count), "an ISTFT has no frames")
    totals, weights = overlaid([frames, window], [*batch, length]), overlaid([window], [length])
    return retyped(elementwise(normalised, totals, weights), x.element)
