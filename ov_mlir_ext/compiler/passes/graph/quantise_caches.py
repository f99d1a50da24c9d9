"""Stores the KV caches that attention reads in 8 bits, if the options ask for that.

    %3: f32[new, head, 64]    becomes    %4: i32[new, head, 18] = 64 bytes, then a scale and a minimum as f32

Keys get a few more words, for their outliers. `program/quantised_cache.py` has the layout. Attention dequantises as
it loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor, rows_placed
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, index_value, node, only_where
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.quantised_cache import KEY_OUTLIERS, LEVELS, STATISTICS, WORD, words_for
from ov_mlir_ext.program.shapes import Indices, axes
from ov_mlir_ext.program.symbolic import expr, less, minimum, variable

_KEY = 1  # among attention's operands
_UNSIGNED_LESS = 6  # arith.cmpi's predicate
_word = partial(constant, dtype=DType.I32)
_select = partial(arithmetic, "arith.select")


def quantise_caches(function: Function, options: Options) -> None:
    if options.cache_type is not DType.I8:
        return
    users = graph.users_of(graph.in_order(function.outputs))
    for source, result in function.appends.items():
        old, added = function.inputs[source], function.outputs[result]
        channels, roles = added.shape[-1].constant, set(_operands_of_attention(added, users))
        if added.dtype.is_float and channels and channels % WORD == 0 and roles:
            function.outliers[source] = outliers = KEY_OUTLIERS * (_KEY in roles)
            function.outputs[result] = packed = _quantised(added, outliers)
            if added.body is not None and added.body.op == "placed":
                slot, value = added.body.operands
                added.redefine(value)
                packed.redefine(rows_placed(packed.element(packed.axes), packed.shape, slot, old.shape[0]))
            function.inputs[source] = Tensor((old.shape[0], *packed.shape[1:]), DType.I32)
            for tensor, words in ((added, packed), (old, function.inputs[source])):
                for user in users.get(tensor, ()):
                    _read_from(user, tensor, words, outliers)


def _operands_of_attention(tensor: Tensor, users: dict[Tensor, list[Tensor]]) -> Iterator[int]:
    """The numbers of the operands as which attention reads the tensor, or a view of it."""
    for user in users[tensor]:
        if user.is_view:
            yield from _operands_of_attention(user, users)
        elif user.body is not None and user.body.op == "attention":
            operands = enumerate(user.body.operands)
            yield from (n for n, operand in operands if any(x.detail is tensor for x in operand.find("load")))


def _is_below(a: Scalar, b: Scalar) -> Scalar:
    return node("arith.cmpi", DType.BOOL, [a, b], detail=_UNSIGNED_LESS)


def _read_from(user: Tensor, cache: Tensor, words: Tensor, outliers: int) -> None:
    def dequantised(load: Scalar) -> Scalar:
        if load.op != "load" or load.detail is not cache:
            return load
        *outer, channel = load.indices
        place = index_value(channel % WORD * 8, DType.I32)
        shifted = arithmetic("arith.shrui", words.load([*outer, channel // WORD]), place)
        level = arithmetic("arith.andi", shifted, _word(LEVELS - 1))
        behind = (words.load([*outer, cache.shape[-1] // WORD + n]) for n in range(STATISTICS + outliers))
        scale, least, *whole = (node("arith.bitcast", DType.F32, [word]) for word in behind)
        value = arithmetic("multiply_add", node("arith.sitofp", DType.F32, [level]), scale, least)
        for own_level, outlier in enumerate(whole, LEVELS - outliers):
            value = _select(_is_below(level, _word(own_level)), value, outlier)
        return value if cache.dtype is DType.F32 else node("retype", cache.dtype, [value])

    assert user.body is not None
    user.redefine(user.body.rewrite(dequantised))
    user.is_dequantised = True


def _rotated(word: Scalar, left: int) -> Scalar:
    high, low = arithmetic("arith.shli", word, _word(left)), arithmetic("arith.shrui", word, _word(32 - left))
    return arithmetic("arith.ori", high, low)


def _rank(value: Scalar) -> Scalar:
    """A float's bits with the sign last. As unsigned integers, those order floats by magnitude."""
    return _rotated(node("arith.bitcast", DType.I32, [value]), 1)


def _quantised(added: Tensor, outliers: int) -> Tensor:
    *leading, channels = added.shape
    *outer, word = axes(shape := (*leading, expr(words_for(channels.constant or 0, outliers))))
    count, top = channels // WORD, LEVELS - outliers - 1
    ranks: list[Scalar] = []  # of the outliers, the largest first

    def element(at: Indices) -> Scalar:
        load = added.load(at)
        return load if load.dtype is DType.F32 else node("arith.extf", DType.F32, [load])

    def extreme(name: str, combiner: str, term: Callable[[Scalar], Scalar], nothing: Scalar) -> Scalar:
        """Reduces a head's channels, other than the outliers that are known so far."""
        value = element((*outer, over := variable(f"{name}_channel", channels)))
        counted = _select(_is_below(_rank(value), ranks[-1]), term(value), nothing) if ranks else term(value)
        body = node("reduce", nothing.dtype, [counted], [over], combiner)
        return Tensor(tuple(leading), nothing.dtype, body, added.origin).load(outer)

    for n in range(outliers):
        ranks.append(extreme(f"outlier{n}", "arith.maxui", _rank, _word(0)))
    least = extreme("minimum", "arith.minimumf", lambda value: value, constant(math.inf, DType.F32))
    most = extreme("maximum", "arith.maximumf", lambda value: value, constant(-math.inf, DType.F32))
    scale = arithmetic("arith.divf", arithmetic("arith.subf", most, least), constant(top, DType.F32))

    def byte(n: int) -> Scalar:
        """The level of a word's nth channel, shifted into its place.

        Where the scale is 0, NaN converts to the level 0.
        """
        value = element((*outer, minimum(word, count - 1) * WORD + n))
        steps = arithmetic("math.roundeven", arithmetic("arith.divf", arithmetic("arith.subf", value, least), scale))
        level = arithmetic("arith.minsi", node("arith.fptosi", DType.I32, [steps]), _word(top))
        for own_level, rank in reversed(list(enumerate(ranks, top + 1))):
            level = _select(_is_below(_rank(value), rank), level, _word(own_level))
        return arithmetic("arith.shli", level, _word(8 * n))

    behind = [*(node("arith.bitcast", DType.I32, [x]) for x in (scale, least)), *(_rotated(x, 31) for x in ranks)]
    *earlier, body = [reduce(partial(arithmetic, "arith.ori"), map(byte, range(WORD))), *behind]
    for n, value in reversed(list(enumerate(earlier))):
        body = only_where(less(word, count + n), value, body)
    added.is_kept = True  # so that the projection's epilogue writes it
    return Tensor(shape, DType.I32, body, added.origin)
