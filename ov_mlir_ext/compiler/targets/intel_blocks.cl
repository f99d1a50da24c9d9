
/* From cl_intel_subgroup_local_block_io. intel_blocks_twin.cl says what it does. */
#if MLIR_SUB_GROUP == 16
#define mlir_read_block(tile, at) as_short8(intel_sub_group_block_read_us8(tile + at))
#else
#define mlir_read_block(tile, at) as_int8(intel_sub_group_block_read8((const __local uint*)(tile + at)))
#endif
