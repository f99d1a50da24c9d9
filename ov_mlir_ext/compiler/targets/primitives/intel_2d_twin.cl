
/* The functions of cl_intel_subgroup_2d_block_io. Where its text leaves the result undefined, the twin refuses: a read
 * gives NaN, and so does a write. A prefetch has no result, so it prints its complaint. */
#define MLIR_2D(name) mlir_twin_##name
#define MLIR_IN_BYTES __global void* base, int width, int height, int pitch, int2 at
#define MLIR_IN_ELEMENTS(size) width / size, height, pitch / size

static bool mlir_is_defined(MLIR_IN_BYTES, int size) {
  const int most = 1 << 24, lowest_bits = (int)(size_t)base;
  bool is_aligned = lowest_bits % 64 == 0 && width % 4 == 0 && pitch % 16 == 0 && at.x * size % 4 == 0;
  bool fits = 64 <= width && width <= pitch && pitch <= most && 0 < height && height <= most;
  int digest = lowest_bits + 3 * width + 5 * height + 7 * pitch + 11 * at.x + 1031 * at.y;
  bool is_uniform = digest == sub_group_broadcast(digest, 0);
  return sub_group_all(get_sub_group_size() == 16 && is_aligned && fits && is_uniform);
}

#define MLIR_TWIN_READ(name, type, count, size, plain) \
  static void mlir_twin_read_##name(MLIR_IN_BYTES, type* to) { \
    if (mlir_is_defined(base, width, height, pitch, at, size)) plain; \
    else for (int n = 0; n < count; n++) to[n] = -1; \
  }
#define MLIR_TWIN_ROWS(rows) \
  MLIR_TWIN_READ(16b_##rows##r16x2c, ushort, 2 * rows, 2, mlir_plain_rows(base, MLIR_IN_ELEMENTS(2), at.x, at.y, rows, to))
MLIR_TWIN_ROWS(8)
MLIR_TWIN_ROWS(16)
MLIR_TWIN_ROWS(32)
MLIR_TWIN_READ(transform_16b_32r16x2c, uint, 32, 2, mlir_plain_packed(base, MLIR_IN_ELEMENTS(2), at.x, at.y, to))
MLIR_TWIN_READ(transpose_32b_16r8x1c, uint, 8, 4, mlir_plain_transposed(base, MLIR_IN_ELEMENTS(2), 2 * at.x, at.y, to))

static void mlir_twin_prefetch_16b_8r16x2c(MLIR_IN_BYTES) {
  if (!mlir_is_defined(base, width, height, pitch, at, 2)) printf("an undefined 2D prefetch\n");
}
#define mlir_twin_prefetch_16b_16r16x2c mlir_twin_prefetch_16b_8r16x2c

#define MLIR_TWIN_WRITE(type, bits) \
  static void mlir_twin_write_##bits##b_8r16x1c(MLIR_IN_BYTES, type* from) { \
    if (!mlir_is_defined(base, width, height, pitch, at, bits / 8)) vstore8((type##8)-1, 0, from); \
    mlir_plain_write_##type(base, MLIR_IN_ELEMENTS((bits / 8)), at.x, at.y, from); \
  }
MLIR_TWIN_WRITE(ushort, 16)
MLIR_TWIN_WRITE(uint, 32)
