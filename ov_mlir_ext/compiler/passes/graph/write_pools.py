"""Has the kernel that makes a paged cache's new rows write them into their slots. Nothing copies the pool.

    %3 = write_rows(%0, %1, %2); return %3    becomes    %4 = %1, with row i placed at row %2[i]; return %4

As in `append_in_place`, the pool's readers load from %4 past its own rows. That keeps them after its kernel, and lets
%4 join an epilogue like any other result. `place_appends` then gives it the pool's shape.
"""

from __future__ import annotations

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor, rows_placed
from ov_mlir_ext.compiler.options import Options


def write_pools(function: Function, options: Options) -> None:
    order = graph.in_order(function.outputs)
    waiting = {tensor for tensor in order if tensor.rows_of}
    users = graph.users_of(order) if waiting else {}
    for state in options.states:
        if state.argument is None or state.result is None or (written := function.outputs[state.result]) not in waiting:
            continue
        assert written.rows_of is not None
        pool, rows, slots = written.rows_of
        if pool is function.inputs[state.argument] and users[pool] == [written]:
            slots.is_kept = True  # so that no layer computes them again
            added = Tensor(rows.shape, rows.dtype, origin=written.origin)
            added.redefine(rows_placed(rows.load(added.axes), added.shape, slots.load(added.axes[:1]), pool.shape[0]))
            written.redefine(added.load(written.axes))
            function.outputs[state.result] = added
            function.appends[state.argument] = state.result
            function.pools.add(state.argument)
            waiting.remove(written)
    if waiting:
        raise CompileError("write_rows needs a state that nothing else reads, and must give that state's new value")
