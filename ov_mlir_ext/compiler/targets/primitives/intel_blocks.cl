
/* From cl_intel_subgroup_local_block_io. intel_blocks_twin.cl says what it does. */
#if MLIR_SUB_GROUP == 16
#define mlir_read_block(tile, first, at) as_short8(intel_sub_group_block_read_us8(tile + first + at))
#elif defined MLIR_HAS_XMX
/* The compiler would take two messages for these 256 bytes. This is the one that it makes of a read of 4 longs. */
MLIR_INLINE int8 mlir_read_block(const __local ushort* tile, mlir_index first, mlir_index at) {
  int8 block;
  __asm__ volatile("lsc_load.slm (M1_NM, 1) %0:d64x32t flat[%1]:a32" : "=rw"(block) : "rw.u"(tile + first + at) : "memory");
  return block;
}
#else
#define mlir_read_block(tile, first, at) as_int8(intel_sub_group_block_read8((const __local uint*)(tile + first + at)))
#endif
