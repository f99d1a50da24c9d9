"""The passes between reading and scheduling, in the order in which they run. Each one's file starts with an example."""

from __future__ import annotations

from collections.abc import Callable

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.passes import fuse
from ov_mlir_ext.compiler.passes.graph import (
    add_pitches,
    append_in_place,
    channels_last,
    factor_scales,
    quantise_caches,
    recognise_attention,
    saturate_outputs,
    scale_activations,
    separate_outputs,
    split_projections,
    split_reductions,
    write_pools,
)
from ov_mlir_ext.compiler.passes.kernels import (
    find_visible_keys,
    fuse_column_pairs,
    fuse_head_norms,
    fuse_prologues,
    merge_projections,
    place_appends,
    specialise,
    split_heads,
    split_kv,
)
from ov_mlir_ext.compiler.passes.launches import expand_weights, launch_together, split_depth, store_states_early
from ov_mlir_ext.compiler.passes.storage import (
    assign_storage,
    integer_operands,
    join_kv_copies,
    keep_digits,
    narrow_images,
    narrow_operands,
    narrow_projections,
    pack_weights,
    pad_operands,
    transpose_values,
    widen_range,
)

Pass = Callable[[Function, Options], None]

PASSES: tuple[Pass, ...] = (
    # On the tensor graph
    add_pitches.add_pitches,
    write_pools.write_pools,
    append_in_place.append_in_place,
    separate_outputs.separate_outputs,
    saturate_outputs.saturate_outputs,
    recognise_attention.recognise_attention,
    split_projections.split_projections,
    quantise_caches.quantise_caches,
    scale_activations.scale_activations,
    factor_scales.factor_scales,
    channels_last.channels_last,
    split_reductions.split_reductions,
    # From the graph to kernels
    fuse.fuse,
    # On what the kernels compute
    fuse_column_pairs.fuse_column_pairs,
    place_appends.place_appends,
    merge_projections.merge_projections,
    split_heads.split_heads,
    split_kv.split_kv,
    specialise.specialise,
    fuse_head_norms.fuse_head_norms,
    fuse_prologues.fuse_prologues,
    find_visible_keys.find_visible_keys,
    # On how their tensors are stored
    keep_digits.keep_digits,
    assign_storage.assign_storage,
    integer_operands.integer_operands,
    transpose_values.transpose_values,
    pad_operands.pad_operands,
    narrow_operands.narrow_operands,
    join_kv_copies.join_kv_copies,
    narrow_projections.narrow_projections,
    narrow_images.narrow_images,
    pack_weights.pack_weights,
    # On how they are launched
    expand_weights.expand_weights,
    split_depth.split_depth,
    store_states_early.store_states_early,
    launch_together.launch_together,
    # On a finished program
    widen_range.widen_range,
)
