/* nvidia.cl in plain OpenCL, with the same lane layouts, so that tests run the GPU's kernels on any device.
 * Lanes meet in local memory, so the whole work-group must make each call together. */
#undef MLIR_UNROLL
#define MLIR_UNROLL _Pragma("nounroll")
#define MLIR_BEGIN_KERNEL(group_size) __local int mlir_board[8 * group_size];

#define MLIR_LANE ((int)get_local_id(0) % 32)
#define MLIR_SLOT(lane) (board + 8 * ((int)get_local_id(0) - MLIR_LANE + (lane)))
#define MLIR_MEET barrier(CLK_LOCAL_MEM_FENCE)

/* c += a * b, for a of 16x16, b of 16x8 and c of 16x8. With g = lane / 4 and t = lane % 4, a lane holds
 *   of a, pairs of columns at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8),
 *   of b, pairs of rows at (2t, g) and (2t + 8, g),
 *   of c, pairs of columns at (g, 2t) and (g + 8, 2t). */
#define MLIR_MATRIX_PRIMITIVES(type) \
  MLIR_INLINE float4 mlir_twin_mma_##type(__local int* board, int4 a, int b0, int b1, float4 c) { \
    vstore8((int8)(a, b0, b1, 0, 0), 0, MLIR_SLOT(MLIR_LANE)); \
    MLIR_MEET; \
    for (int t = 0; t < 4; t++) { \
      float8 rows = mlir_from_##type##_8(as_ushort8(vload4(0, MLIR_SLOT(MLIR_LANE / 4 * 4 + t)))); \
      float4 even = mlir_from_##type##_4(as_ushort4(vload2(2, MLIR_SLOT(MLIR_LANE % 4 * 8 + t)))); \
      float4 odd = mlir_from_##type##_4(as_ushort4(vload2(2, MLIR_SLOT(MLIR_LANE % 4 * 8 + 4 + t)))); \
      c += (float4)(dot(rows.s0145, even), dot(rows.s0145, odd), dot(rows.s2367, even), dot(rows.s2367, odd)); \
    } \
    MLIR_MEET; \
    return c; \
  } \
  MLIR_INLINE int mlir_pack_##type(float low, float high) { return as_int(mlir_to_##type##_2((float2)(low, high))); }
MLIR_MATRIX_PRIMITIVES(f16)
MLIR_MATRIX_PRIMITIVES(bf16)
#define mlir_mma_f16(a, b0, b1, c) mlir_twin_mma_f16(mlir_board, a, b0, b1, c)
#define mlir_mma_bf16(a, b0, b1, c) mlir_twin_mma_bf16(mlir_board, a, b0, b1, c)

/* The same for bytes, 32 deep, with two in the place of each half. Those of b are signed, or the same floats as a's. */
MLIR_INLINE int mlir_twin_dot(int4 a, int b) {
  int4 terms = a * convert_int4(as_char4(b));
  return terms.x + terms.y + terms.z + terms.w;
}
MLIR_INLINE float4 mlir_twin_e5m2(int codes) { return mlir_from_f16_4(convert_ushort4(as_uchar4(codes)) << 8); }
MLIR_INLINE float4 mlir_twin_e4m3(int codes) {
  int4 bits = convert_int4(as_uchar4(codes)), size = bits & 127;
  float4 value = ldexp(convert_float4((size & 7) + (8 & size > 7)), max(size >> 3, 1) - 10);
  return select(select(value, -value, bits > 127), (float4)NAN, size == 127);
}
#define mlir_twin_dot_s8(a, b) mlir_twin_dot(convert_int4(as_char4((int)(a))), b)
#define mlir_twin_dot_u8(a, b) mlir_twin_dot(convert_int4(as_uchar4((int)(a))), b)
#define mlir_twin_dot_e4m3(a, b) dot(mlir_twin_e4m3(a), mlir_twin_e4m3(b))
#define mlir_twin_dot_e5m2(a, b) dot(mlir_twin_e5m2(a), mlir_twin_e5m2(b))
#define MLIR_BYTE_PRODUCT(type, sum) \
  MLIR_INLINE sum##4 mlir_twin_mma_##type(__local int* board, int4 a, int b0, int b1, sum##4 c) { \
    vstore8((int8)(a, b0, b1, 0, 0), 0, MLIR_SLOT(MLIR_LANE)); \
    MLIR_MEET; \
    sum sums[4] = {0}; \
    for (int n = 0; n < 32; n++) { \
      int place = n % 4, t = n / 4 % 4, later = n / 16; \
      int row = MLIR_SLOT(MLIR_LANE / 4 * 4 + t)[2 * later + place / 2]; \
      sums[place] += mlir_twin_dot_##type(row, MLIR_SLOT(MLIR_LANE % 4 * 8 + place % 2 * 4 + t)[4 + later]); \
    } \
    MLIR_MEET; \
    return c + vload4(0, sums); \
  }
MLIR_BYTE_PRODUCT(s8, int)
MLIR_BYTE_PRODUCT(u8, int)
MLIR_BYTE_PRODUCT(e4m3, float)
MLIR_BYTE_PRODUCT(e5m2, float)
#define mlir_mma_s8(a, b0, b1, c) mlir_twin_mma_s8(mlir_board, a, b0, b1, c)
#define mlir_mma_u8(a, b0, b1, c) mlir_twin_mma_u8(mlir_board, a, b0, b1, c)
#define mlir_mma_e4m3(a, b0, b1, c) mlir_twin_mma_e4m3(mlir_board, a, b0, b1, c)
#define mlir_mma_e5m2(a, b0, b1, c) mlir_twin_mma_e5m2(mlir_board, a, b0, b1, c)

/* The hardware faults on a row that isn't aligned to 16 bytes. The twins give NaN for one. */
MLIR_INLINE ushort mlir_twin_element(const __local ushort* tile, int row_start, int column) {
  return row_start % 8 ? (ushort)0xffff : tile[row_start + column];
}

/* Four 8x8 matrices. Lane 8m + r says where row r of matrix m starts, and each lane gets (g, 2t) and (g, 2t + 1). */
MLIR_INLINE int4 mlir_twin_load(__local int* board, const __local ushort* tile, int at, int transposed) {
  *MLIR_SLOT(MLIR_LANE) = at;
  MLIR_MEET;
  ushort elements[8];
  for (int n = 0; n < 8; n++) {
    int row = MLIR_LANE / 4, column = MLIR_LANE % 4 * 2 + n % 2;
    elements[n] = mlir_twin_element(tile, *MLIR_SLOT(n / 2 * 8 + (transposed ? column : row)), transposed ? row : column);
  }
  MLIR_MEET;
  return as_int4(vload8(0, elements));
}
#define mlir_load_matrices(tile, at) mlir_twin_load(mlir_board, tile, at, 0)
#define mlir_load_matrices_transposed(tile, at) mlir_twin_load(mlir_board, tile, at, 1)

/* Copies 16 bytes, or writes zeros and reads nothing. On the GPU they arrive only by mlir_await_copies, which
 * waits until at most `pending` committed batches are still on their way. */
MLIR_INLINE void mlir_copy_async(__local ushort* tile, mlir_index to, const __global ushort* in, mlir_index from,
                                 int inside) {
  ushort8 run = 0;
  if (inside) run = (from | to) % 8 ? (ushort8)0xffff : vload8(0, in + from);
  vstore8(run, 0, tile + to);
}
#define mlir_commit_copies()
#define mlir_await_copies(pending)

/* The value of the lane whose number differs from ours in the bits of `distance`. */
MLIR_INLINE float mlir_twin_exchange(__local int* board, float x, int distance) {
  *MLIR_SLOT(MLIR_LANE) = as_int(x);
  MLIR_MEET;
  float other = as_float(*MLIR_SLOT(MLIR_LANE ^ distance));
  MLIR_MEET;
  return other;
}
#define mlir_exchange(x, distance) mlir_twin_exchange(mlir_board, x, distance)

/* A hint to bring an element into the last-level cache. */
#define mlir_prefetch(in, at)

/* One instruction, which the GPU's compiler doesn't find for two constants. */
#define mlir_and_xor(x, mask, flips) ((x) & (mask) ^ (flips))

/* A pair of one half of each word: 0 is the lower, and 1 the upper. */
#define mlir_pick_halves(a, b, of_a, of_b) as_int((ushort2)((uint)(a) >> 16 * (of_a), (uint)(b) >> 16 * (of_b)))

/* On two f16 in each word. */
MLIR_INLINE int mlir_subtract_pairs(int a, int b) {
  return as_int(mlir_to_f16_2(mlir_from_f16_2(as_ushort2(a)) - mlir_from_f16_2(as_ushort2(b))));
}
MLIR_INLINE int mlir_multiply_pairs(int a, int b) {
  return as_int(mlir_to_f16_2(mlir_from_f16_2(as_ushort2(a)) * mlir_from_f16_2(as_ushort2(b))));
}

/* NaN if either operand is. */
MLIR_INLINE float mlir_maximumf(float a, float b) { return isunordered(a, b) ? NAN : fmax(a, b); }
MLIR_INLINE float mlir_minimumf(float a, float b) { return isunordered(a, b) ? NAN : fmin(a, b); }

/* These two may be a few units in the last place off. */
#define mlir_fast_exp2 exp2
#define mlir_fast_reciprocal(x) (1 / (x))
