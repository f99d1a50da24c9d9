"""Makes a KV cache grow in place: the function computes only the new positions, and nothing copies the old ones.

    %2 = concat(%0, %1); return %2    becomes    %3 = %1, with its positions outermost; return %3

With the positions outermost, an append is a write behind the old data, whatever room the buffer has. Readers of the
whole cache load from %3, and reach the old positions at negative indices. That keeps them after its kernel, and lets %3
join an epilogue like any other result. `place_appends` then moves the indices to the buffer's start.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import Indices


def append_in_place(function: Function, options: Options) -> None:
    for state in options.states:
        if state.axis is None or state.output is None:
            continue
        axis, past, present = state.axis, function.inputs[state.input], function.outputs[state.output]
        parts, along = present.concat_of or ((), None)
        if along != axis or len(parts) != 2 or _original(parts[0]) is not past:
            continue
        stored = Tensor(_outermost(past.shape, axis), past.dtype)
        added = Tensor((parts[1].shape[axis], *stored.shape[1:]), past.dtype, origin=present.origin)
        position, *others = added.axes
        added.redefine(parts[1].load([*others[:axis], position, *others[axis:]]))
        position, *others = _outermost(present.axes, axis)
        present.redefine(added.load([position - past.shape[axis], *others]))
        past.redefine(stored.load(_outermost(past.axes, axis)))
        function.inputs[state.input], function.outputs[state.output] = stored, added
        function.appends[state.input] = state.output


def _outermost(values: Indices, axis: int) -> Indices:
    return values[axis], *values[:axis], *values[axis + 1 :]


def _original(tensor: Tensor) -> Tensor:
    """Past the reshapes that only respell a size."""
    body = tensor.body
    is_same = body is not None and body.op == "load" and body.detail.shape == tensor.shape
    return _original(body.detail) if body is not None and is_same and body.indices == tensor.axes else tensor
