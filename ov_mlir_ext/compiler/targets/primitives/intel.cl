/* Sub-group primitives that Intel's GPUs and its CPU runtime share. MLIR_SUB_GROUP is 8 or 16. */
#define MLIR_BEGIN_KERNEL(group_size)
#define mlir_exchange(x, distance) intel_sub_group_shuffle_xor(x, (uint)(distance))
#define mlir_in_any_lane(x) (sub_group_any(x) != 0)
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

/* Lane n gets the 8-byte pieces n, n + size, n + 2 * size and n + 3 * size. The address must be aligned to 4 bytes. */
MLIR_INLINE int8 mlir_gather_codes(const __global uchar* from) {
  int2 pieces[4];
  for (int n = 0; n < 4; n++) pieces[n] = as_int2(vload8(n * MLIR_SUB_GROUP + get_sub_group_local_id(), from));
  return (int8)(pieces[0], pieces[1], pieces[2], pieces[3]);
}
#define mlir_read_codes_i8(in, at) (in##_ALIGNED ? as_int8(intel_sub_group_block_read_ul4((const __global ulong*)(in + at))) \
                                                 : mlir_gather_codes((const __global uchar*)(in + at)))
#define mlir_read_codes_i32 mlir_read_codes_i8
