
/* From cl_intel_subgroup_matrix_multiply_accumulate. intel_matrix_twin.cl says what it does. */
#define mlir_mma_f16 intel_sub_group_f16_f16_matrix_mad_k16
#define mlir_mma_bf16 intel_sub_group_bf16_bf16_matrix_mad_k16
#define mlir_mma_s8 intel_sub_group_i8_i8_matrix_mad_k32
#define mlir_mma_u8(a, b, c) intel_sub_group_i8_u8_matrix_mad_k32(a, as_uint8(b), c)
