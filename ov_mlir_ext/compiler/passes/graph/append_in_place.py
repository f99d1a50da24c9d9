"""Makes a KV cache grow in place: the function computes only the new positions, and nothing copies the old ones.

    %2 = concat(%0, %1); return %2    becomes    %3 = %1, with its positions outermost; return %3

With the positions outermost, an append is a write behind the old data, whatever room the buffer has. Readers of the
whole cache load from %3, and reach the old positions at negative indices. That keeps them after its kernel, and lets %3
join an epilogue like any other result. `place_appends` then moves the indices to the buffer's start.

If the function returns a slice of %2, the cache is a sliding window. Its buffer then starts with the positions that
earlier calls dropped, and the launcher passes their number as one more run-time size.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.states import dropped_of
from ov_mlir_ext.program.symbolic import ZERO, Expr


def append_in_place(function: Function, options: Options) -> None:
    for state in options.states:
        if state.axis is None or state.argument is None or state.result is None or state.argument in function.pools:
            continue
        axis, past, kept = state.axis, function.inputs[state.argument], function.outputs[state.result]
        present, first_kept = _unsliced(kept, axis)
        parts, along = present.concat_of or ((), None)
        if along != axis or len(parts) != 2 or _original(parts[0]) is not past:
            reason = "the state's new value isn't its old one with positions appended, or a slice of those positions"
            function.refuse("append_in_place", [kept.origin], reason)
            continue
        is_window = first_kept is not ZERO or kept.shape[axis] is not present.shape[axis]
        dropped, (length, *inner) = dropped_of(state.argument) if is_window else ZERO, _outermost(past.shape, axis)
        stored = Tensor((dropped + length, *inner), past.dtype)
        added = Tensor((parts[1].shape[axis], *inner), past.dtype, origin=present.origin)
        position, *others = added.axes
        added.redefine(parts[1].load([*others[:axis], position, *others[axis:]]))
        position, *others = _outermost(present.axes, axis)
        present.redefine(added.load([position - length, *others]))
        position, *others = _outermost(past.axes, axis)
        past.redefine(stored.load([dropped + position, *others]))
        function.inputs[state.argument], function.outputs[state.result] = stored, added
        function.appends[state.argument] = state.result
        if is_window:
            function.drops[state.argument] = first_kept


def _outermost(values: Indices, axis: int) -> Indices:
    return values[axis], *values[:axis], *values[axis + 1 :]


def _unsliced(tensor: Tensor, axis: int) -> tuple[Tensor, Expr]:
    """The tensor of which this one is a run of positions along `axis`, and the first of those positions."""
    body = tensor.body
    if body is None or body.op != "load" or tensor.concat_of or len(body.indices) != len(tensor.shape):
        return tensor, ZERO
    start, *shifts = _outermost(tuple(i - own for i, own in zip(body.indices, tensor.axes, strict=True)), axis)
    keeps_the_rest = _outermost(body.detail.shape, axis)[1:] == _outermost(tensor.shape, axis)[1:]
    if not keeps_the_rest or any(shift is not ZERO for shift in shifts) or any(map(start.depends_on, tensor.axes)):
        return tensor, ZERO
    source, before = _unsliced(body.detail, axis)
    return source, before + start


def _original(tensor: Tensor) -> Tensor:
    """The tensor behind any reshapes that only respell a size."""
    body = tensor.body
    is_same = body is not None and body.op == "load" and body.detail.shape == tensor.shape
    return _original(body.detail) if body is not None and is_same and body.indices == tensor.axes else tensor
