
/* The 2D block operations in plain OpenCL, for sub-groups of 16. They define what the primitives do, and they serve for
 * a buffer that doesn't begin on a cache line. Sizes count elements. Past a surface's edges lie zeros. */
#define MLIR_SURFACE int width, int height, int pitch, int x, int y
#define MLIR_IS_INSIDE(line, position) (line >= 0 && line < height && position >= 0 && position < width)

MLIR_INLINE uint mlir_half_at(const __global ushort* base, MLIR_SURFACE) {
  return MLIR_IS_INSIDE(y, x) ? base[(mlir_index)y * pitch + x] : 0;
}
#define MLIR_HALF(down, right) mlir_half_at(base, width, height, pitch, x + (right), y + (down))

/* Two blocks of `rows` lines by 16 halves, side by side. A lane gets a column of the first, and then of the second. */
MLIR_INLINE void mlir_plain_rows(const __global ushort* base, MLIR_SURFACE, int rows, ushort* to) {
  MLIR_UNROLL for (int n = 0; n < 2 * rows; n++) to[n] = MLIR_HALF(n % rows, n / rows * 16 + get_sub_group_local_id());
}

/* The same for 32 lines, with two lines to a word. */
MLIR_INLINE void mlir_plain_packed(const __global ushort* base, MLIR_SURFACE, uint* to) {
  MLIR_UNROLL for (int n = 0; n < 32; n++) {
    int down = n % 16 * 2, right = n / 16 * 16 + get_sub_group_local_id();
    to[n] = MLIR_HALF(down, right) | MLIR_HALF(down + 1, right) << 16;
  }
}

/* 16 lines by 16 halves. A lane gets a line, as 8 words. */
MLIR_INLINE void mlir_plain_transposed(const __global ushort* base, MLIR_SURFACE, uint* to) {
  int down = get_sub_group_local_id();
  MLIR_UNROLL for (int n = 0; n < 8; n++) to[n] = MLIR_HALF(down, 2 * n) | MLIR_HALF(down, 2 * n + 1) << 16;
}

/* 8 lines by 16 elements. A lane gives a column. */
#define MLIR_PLAIN_WRITE(type) \
  MLIR_INLINE void mlir_plain_write_##type(__global type* base, MLIR_SURFACE, type* from) { \
    int position = x + get_sub_group_local_id(); \
    MLIR_UNROLL for (int n = 0; n < 8; n++) \
      if (MLIR_IS_INSIDE(y + n, position)) base[(mlir_index)(y + n) * pitch + position] = from[n]; \
  }
MLIR_PLAIN_WRITE(ushort)
MLIR_PLAIN_WRITE(uint)

/* The primitives. `MLIR_2D` names a function of cl_intel_subgroup_2d_block_io, which counts a surface in bytes. */
#define MLIR_BLOCK(name, size, in, start, width, height, pitch, x, y) \
  MLIR_2D(name)((__global void*)(in + start), width * size, height, pitch * size, (int2)(x, y)
#define MLIR_READ_ROWS(rows, in, start, width, height, pitch, x, y, to) \
  if (in##_ON_A_LINE) MLIR_BLOCK(read_16b_##rows##r16x2c, 2, in, start, width, height, pitch, x, y), (__private ushort*)to); \
  else mlir_plain_rows(in + start, width, height, pitch, x, y, rows, (__private ushort*)to)
#define mlir_read_rows_8(...) MLIR_READ_ROWS(8, __VA_ARGS__)
#define mlir_read_rows_16(...) MLIR_READ_ROWS(16, __VA_ARGS__)
#define mlir_read_rows_32(...) MLIR_READ_ROWS(32, __VA_ARGS__)
#define mlir_read_packed(in, start, width, height, pitch, x, y, to) \
  if (in##_ON_A_LINE) MLIR_BLOCK(read_transform_16b_32r16x2c, 2, in, start, width, height, pitch, x, y), (__private uint*)to); \
  else mlir_plain_packed(in + start, width, height, pitch, x, y, (__private uint*)to)
#define mlir_read_transposed(in, start, width, height, pitch, x, y, to) \
  if (in##_ON_A_LINE) \
    MLIR_BLOCK(read_transpose_32b_16r8x1c, 2, in, start, width, height, pitch, x >> 1, y), (__private uint*)to); \
  else mlir_plain_transposed(in + start, width, height, pitch, x, y, (__private uint*)to)
#define MLIR_PREFETCH_ROWS(rows, in, start, width, height, pitch, x, y) \
  if (in##_ON_A_LINE) MLIR_BLOCK(prefetch_16b_##rows##r16x2c, 2, in, start, width, height, pitch, x, y))
#define mlir_prefetch_rows_8(...) MLIR_PREFETCH_ROWS(8, __VA_ARGS__)
#define mlir_prefetch_rows_16(...) MLIR_PREFETCH_ROWS(16, __VA_ARGS__)
#define MLIR_WRITE_BLOCK(type, bits, out, start, width, height, pitch, x, y, values) { \
    type##8 from = as_##type##8(values); \
    if (out##_ON_A_LINE) \
      MLIR_BLOCK(write_##bits##b_8r16x1c, bits / 8, out, start, width, height, pitch, x, y), (__private type*)&from); \
    else mlir_plain_write_##type((__global type*)(out + start), width, height, pitch, x, y, (__private type*)&from); \
  }
#define mlir_write_block_f16(...) MLIR_WRITE_BLOCK(ushort, 16, __VA_ARGS__)
#define mlir_write_block_bf16 mlir_write_block_f16
#define mlir_write_block_f32(...) MLIR_WRITE_BLOCK(uint, 32, __VA_ARGS__)
