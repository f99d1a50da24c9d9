
/* c += a * b, for a of 8x16, b of 16xN and c of 8xN, where N is the size of the sub-group. Lane n holds
 *   of a, in component m, the 16 / N elements of row m that start at column 16n / N,
 *   of b, column n, two rows to a word,
 *   of c, column n.
 * On a GPU a shuffle from a fixed lane is only a way to address a register, so this is also xe-lp's real kernel. */
#if MLIR_SUB_GROUP == 16
#define MLIR_TERMS(n) c = mad(intel_sub_group_shuffle(rows, 0x##n), column.s##n, c);
#define MLIR_ROWS(type) float8 rows = mlir_from_##type##_8(as_ushort8(a));
#define MLIR_SUM MLIR_TERMS(0) MLIR_TERMS(1) MLIR_TERMS(2) MLIR_TERMS(3) MLIR_TERMS(4) MLIR_TERMS(5) MLIR_TERMS(6) \
  MLIR_TERMS(7) MLIR_TERMS(8) MLIR_TERMS(9) MLIR_TERMS(a) MLIR_TERMS(b) MLIR_TERMS(c) MLIR_TERMS(d) MLIR_TERMS(e) \
  MLIR_TERMS(f)
#else
#define MLIR_TERMS(n) \
  c = mad(intel_sub_group_shuffle(rows.even, n), column.even.s##n, c); \
  c = mad(intel_sub_group_shuffle(rows.odd, n), column.odd.s##n, c);
#define MLIR_ROWS(type) float16 rows = mlir_from_##type##_16(as_ushort16(a));
#define MLIR_SUM MLIR_TERMS(0) MLIR_TERMS(1) MLIR_TERMS(2) MLIR_TERMS(3) MLIR_TERMS(4) MLIR_TERMS(5) MLIR_TERMS(6) \
  MLIR_TERMS(7)
#endif

#define MLIR_MATRIX_PRIMITIVE(type) \
  MLIR_INLINE float8 mlir_mma_##type(mlir_block a, int8 b, float8 c) { \
    MLIR_ROWS(type) \
    float16 column = mlir_from_##type##_16(as_ushort16(b)); \
    MLIR_SUM \
    return c; \
  }
MLIR_MATRIX_PRIMITIVE(f16)
MLIR_MATRIX_PRIMITIVE(bf16)

#define mlir_scale_in_place(sums, factor) (sums * factor)

/* The same for bytes, 32 deep, with two in the place of each half. */
MLIR_INLINE int8 mlir_twin_mma_bytes(mlir_block a, int8 b, int8 c, int unsigned_a, int unsigned_b) {
  int words[8];
  vstore8(b, 0, words);
  const int each = 32 / MLIR_SUB_GROUP;
  for (int k = 0; k < 32; k++) {
    int8 rows = intel_sub_group_shuffle(convert_int8(a), k / each) << 24 - k % each * 8 >> 24;
    if (unsigned_a) rows &= 255;
    int column = words[k / 4] >> k % 4 * 8;
    c += rows * (unsigned_b ? (int)(uchar)column : (int)(char)column);
  }
  return c;
}
#define mlir_mma_s8(a, b, c) mlir_twin_mma_bytes(a, b, c, 0, 0)
#define mlir_mma_u8(a, b, c) mlir_twin_mma_bytes(a, b, c, 0, 1)
#define mlir_mma_u8_s8(a, b, c) mlir_twin_mma_bytes(a, b, c, 1, 0)
