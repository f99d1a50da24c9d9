
/* A block read gives lane n the words n, n + size, n + 2 * size, ... The hardware reads something else, silently,
 * if the address isn't aligned to 16 bytes or differs between lanes. The twin gives NaN then. */
#undef MLIR_UNROLL
#define MLIR_UNROLL _Pragma("nounroll")

MLIR_INLINE mlir_block mlir_read_block(const __local ushort* tile, mlir_index first, mlir_index at) {
  at += first;
  const __local mlir_block_word* words = (const __local mlir_block_word*)(tile + at) + get_sub_group_local_id();
  if (sub_group_any((size_t)(tile + at) % 16 != 0 || at != sub_group_broadcast(at, 0))) return -1;
  const int size = MLIR_SUB_GROUP;
  return (mlir_block)(words[0], words[size], words[2 * size], words[3 * size], words[4 * size], words[5 * size],
                      words[6 * size], words[7 * size]);
}
