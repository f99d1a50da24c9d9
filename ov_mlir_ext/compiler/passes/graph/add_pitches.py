"""Lets an input have spare room along one axis, as a KV cache has for later tokens.

    %0: f32[batch, length, 64]    becomes a view of    %1: f32[batch, pitch0, 64]

The launcher passes the pitch as one more run-time size.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.program import pitch_of


def add_pitches(function: Function, options: Options) -> None:
    for position, axis in options.pitched:
        exact = function.inputs[position]
        shape = (*exact.shape[:axis], pitch_of(position), *exact.shape[axis + 1 :])
        padded = Tensor(shape, exact.dtype, used=exact.shape)
        exact.redefine(padded.load(exact.axes))
        function.inputs[position] = padded
