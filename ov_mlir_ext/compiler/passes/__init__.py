"""The passes between reading and scheduling, in the order in which they run. Each one's file starts with an example."""

from __future__ import annotations

from collections.abc import Callable

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.passes import (
    add_pitches,
    assign_storage,
    fuse,
    fuse_column_pairs,
    join_kv_copies,
    merge_projections,
    narrow_operands,
    narrow_projections,
    pack_weights,
    recognise_attention,
    saturate_outputs,
    scale_activations,
    separate_outputs,
    split_kv,
)

Pass = Callable[[Function, Options], None]

PASSES: tuple[Pass, ...] = (
    # On the tensor graph
    add_pitches.add_pitches,
    separate_outputs.separate_outputs,
    saturate_outputs.saturate_outputs,
    recognise_attention.recognise_attention,
    scale_activations.scale_activations,
    # From the graph to kernels
    fuse.fuse,
    # On what the kernels compute
    fuse_column_pairs.fuse_column_pairs,
    merge_projections.merge_projections,
    split_kv.split_kv,
    # On how their tensors are stored
    assign_storage.assign_storage,
    narrow_operands.narrow_operands,
    join_kv_copies.join_kv_copies,
    narrow_projections.narrow_projections,
    pack_weights.pack_weights,
)
