/* Sub-group primitives that Intel's GPUs and its CPU runtime share. MLIR_SUB_GROUP is 8 or 16. */
#define MLIR_BEGIN_KERNEL(group_size)
#define mlir_exchange(x, distance) intel_sub_group_shuffle_xor(x, (uint)(distance))
#define mlir_fast_exp2 native_exp2
#define mlir_fast_reciprocal native_recip

/* One lane's share of 8 rows of 16 halves: one half of each row, or two. */
#if MLIR_SUB_GROUP == 16
typedef short8 mlir_block;
typedef short mlir_block_word;
#else
typedef int8 mlir_block;
typedef int mlir_block_word;
#endif
