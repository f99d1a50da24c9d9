"""Stores the KV caches that attention reads in 8 bits, if the options ask for that.

    %3: f32[new, head, 64]    becomes    %4: i32[new, head, 18] = 64 bytes, then a scale and a minimum as f32

`program/quantised_cache.py` has the layout. Attention dequantises as it loads.
"""

from __future__ import annotations

from functools import reduce

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, index_value, node, only_where
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.quantised_cache import STATISTICS, TOP_LEVEL, WORD, words_for
from ov_mlir_ext.program.shapes import Indices, axes
from ov_mlir_ext.program.symbolic import expr, less, minimum, variable


def quantise_caches(function: Function, options: Options) -> None:
    if options.cache_type is not DType.I8:
        return
    users = graph.users_of(graph.in_order(function.outputs))
    for source, result in function.appends.items():
        old, added = function.inputs[source], function.outputs[result]
        channels = added.shape[-1].constant
        if added.dtype.is_float and channels and channels % WORD == 0 and _reaches_attention(added, users):
            function.outputs[result] = packed = _quantised(added)
            function.inputs[source] = Tensor((old.shape[0], *packed.shape[1:]), DType.I32)
            for tensor, words in ((added, packed), (old, function.inputs[source])):
                for user in users.get(tensor, ()):
                    _read_from(user, tensor, words)


def _reaches_attention(tensor: Tensor, users: dict[Tensor, list[Tensor]]) -> bool:
    return any(
        (user.body is not None and user.body.op == "attention") or (user.is_view and _reaches_attention(user, users))
        for user in users[tensor]
    )


def _read_from(user: Tensor, cache: Tensor, words: Tensor) -> None:
    def dequantised(load: Scalar) -> Scalar:
        if load.op != "load" or load.detail is not cache:
            return load
        *outer, channel = load.indices
        place = index_value(channel % WORD * 8, DType.I32)
        shifted = arithmetic("arith.shrui", words.load([*outer, channel // WORD]), place)
        level = node("arith.sitofp", DType.F32, [arithmetic("arith.andi", shifted, constant(TOP_LEVEL, DType.I32))])
        behind = {name: words.load([*outer, cache.shape[-1] // WORD + n]) for n, name in enumerate(STATISTICS)}
        scale, least = (node("arith.bitcast", DType.F32, [behind[name]]) for name in ("scale", "least"))
        value = arithmetic("multiply_add", level, scale, least)
        return value if cache.dtype is DType.F32 else node("retype", cache.dtype, [value])

    assert user.body is not None
    user.redefine(user.body.rewrite(dequantised))
    user.is_dequantised = True


def _quantised(added: Tensor) -> Tensor:
    *leading, channels = added.shape
    count = channels // WORD

    def element(at: Indices) -> Scalar:
        load = added.load(at)
        return load if load.dtype is DType.F32 else node("arith.extf", DType.F32, [load])

    def extreme(name: str) -> Tensor:
        over = variable(f"{name}_channel", channels)
        body = node("reduce", DType.F32, [element((*axes(leading), over))], [over], f"arith.{name}f")
        return Tensor(tuple(leading), DType.F32, body, added.origin)

    *outer, word = axes(shape := (*leading, expr(words_for(channels.constant or 0))))
    least, most = (extreme(name).load(outer) for name in ("minimum", "maximum"))
    scale = arithmetic("arith.divf", arithmetic("arith.subf", most, least), constant(TOP_LEVEL, DType.F32))

    def byte(n: int) -> Scalar:
        """The level of a word's nth channel, shifted into its place.

        Where the scale is 0, NaN converts to the level 0.
        """
        value = element((*outer, minimum(word, count - 1) * WORD + n))
        level = arithmetic("math.roundeven", arithmetic("arith.divf", arithmetic("arith.subf", value, least), scale))
        whole = arithmetic("arith.minsi", node("arith.fptosi", DType.I32, [level]), constant(TOP_LEVEL, DType.I32))
        return arithmetic("arith.shli", whole, constant(8 * n, DType.I32))

    levels = reduce(lambda a, b: arithmetic("arith.ori", a, b), map(byte, range(WORD)))
    first, second = ({"scale": scale, "least": least}[name] for name in STATISTICS)
    statistic = node("arith.bitcast", DType.I32, [only_where(less(word, count + 1), first, second)])
    added.is_kept = True  # so that the projection's epilogue writes it
    return Tensor(shape, DType.I32, only_where(less(word, count), levels, statistic), added.origin)
