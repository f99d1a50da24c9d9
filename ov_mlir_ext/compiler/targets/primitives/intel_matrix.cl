
/* From cl_intel_subgroup_matrix_multiply_accumulate. intel_matrix_twin.cl says what it does. */
#define mlir_mma_f16 intel_sub_group_f16_f16_matrix_mad_k16
#define mlir_mma_bf16 intel_sub_group_bf16_bf16_matrix_mad_k16
#define mlir_mma_s8 intel_sub_group_i8_i8_matrix_mad_k32
#define mlir_mma_u8_s8(a, b, c) intel_sub_group_u8_i8_matrix_mad_k32(as_ushort8(a), b, c)
#define mlir_mma_u8(a, b, c) intel_sub_group_i8_u8_matrix_mad_k32(a, as_uint8(b), c)

#if MLIR_SUB_GROUP == 16
#define mlir_scale_in_place(sums, factor) (sums * factor)
#else
/* For these GPUs the compiler copies all of a loop's sums in each step, once it sees arithmetic on their elements. */
#define MLIR_SCALE(n) "mul (M1, 8) %0(" #n ",0)<1> %0(" #n ",0)<1;1,0> %1(0,0)<1;1,0>\n"
MLIR_INLINE float8 mlir_scale_in_place(float8 sums, float factor) {
  __asm__(MLIR_SCALE(0) MLIR_SCALE(1) MLIR_SCALE(2) MLIR_SCALE(3) MLIR_SCALE(4) MLIR_SCALE(5) MLIR_SCALE(6) MLIR_SCALE(7)
          : "+rw"(sums) : "rw"(factor));
  return sums;
}
#endif
