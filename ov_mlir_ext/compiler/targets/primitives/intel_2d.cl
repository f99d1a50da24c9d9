
#define MLIR_2D(name) intel_sub_group_2d_block_##name
