/* hopper.cl in plain OpenCL, after the PTX manual's matrix descriptors and canonical layouts. */

/* On the GPU, products run in the background. They start after mlir_begin_products, read the tiles that were published
 * before a barrier, and are done when mlir_await_products leaves at most `pending` newer batches. The pins keep the
 * compiler from moving the registers' other uses across those calls. */
#define mlir_publish_tiles()
#define mlir_begin_products()
#define mlir_commit_products()
#define mlir_await_products(pending)
#define mlir_pin_sums(sums, count)
#define mlir_pin_integers(sums, count)
#define mlir_pin_fragments(fragments, count)

/* What follows waits until this value, which is not negative, has been computed. */
#define mlir_compute_first(sum)

#define mlir_same_in_warp(x) (x)

/* In units of 16 bytes: bits 0-13 have the start, 16-29 the distance between blocks of a line, and 32-45 that between
 * eight lines and the next. Bits 62-63 are 1, 2 or 3 for blocks that are 128, 64 or 32 bytes wide. */
#define mlir_describe(tile, piece, low, high) \
  as_long((int2)((int)((__local uint4*)tile - local_memory) + (int)(piece) + (low), high))

MLIR_INLINE ushort mlir_twin_described(const __local uint4* memory, long matrix, int transposed, int outer, int k) {
  int width = 256 >> (matrix >> 62 & 3), line = transposed ? k : outer, position = 2 * (transposed ? outer : k);
  int pieces = (matrix & 0x3fff) + position / width * (matrix >> 16 & 0x3fff) + line / 8 * (matrix >> 32 & 0x3fff);
  int address = 16 * pieces + line % 8 * width + position % width;
  return ((const __local ushort*)memory)[(address ^ (address >> 3 & (width - 16))) / 2];
}

/* Four warps multiply 64x16 by 16 x columns, each for 16 rows. The left operand is described, or else is in `own`.
 * That and the sums have the lane layouts of mma.sync, with a lane's second row after its first. */
MLIR_INLINE void mlir_twin_product(__local int* board, const __local uint4* memory, int is_bf16, int columns,
                                   float* sums, int adds, int4 own, long left, int left_transposed, long right,
                                   int right_transposed) {
  vstore4(own, 0, MLIR_SLOT(MLIR_LANE));
  MLIR_MEET;
  for (int n = 0; n < columns / 2; n++) {
    int i = n / (columns / 4), c = n % (columns / 4);
    int row = get_local_id(0) / 32 % 4 * 16 + i * 8 + MLIR_LANE / 4, column = c / 2 * 8 + MLIR_LANE % 4 * 2 + c % 2;
    float sum = adds ? sums[n] : 0;
    for (int k = 0; k < 16; k++) {
      ushort held = MLIR_SLOT(MLIR_LANE / 4 * 4 + k % 8 / 2)[k / 8 * 2 + i] >> k % 2 * 16;
      ushort2 pair = (ushort2)(left ? mlir_twin_described(memory, left, left_transposed, row, k) : held,
                               mlir_twin_described(memory, right, right_transposed, column, k));
      float2 factors = is_bf16 ? mlir_from_bf16_2(pair) : mlir_from_f16_2(pair);
      sum += factors.x * factors.y;
    }
    sums[n] = sum;
  }
  MLIR_MEET;
}

/* The same for bytes, two in the place of each half. Both operands are described, and neither can be transposed. */
#define MLIR_TWIN_BYTE_PRODUCT(type, columns, sums, adds, left, right) \
  for (int n = 0; n < columns / 2; n++) { \
    int i = n / (columns / 4), c = n % (columns / 4); \
    int row = get_local_id(0) / 32 % 4 * 16 + i * 8 + MLIR_LANE / 4, column = c / 2 * 8 + MLIR_LANE % 4 * 2 + c % 2; \
    if (!adds) sums[n] = 0; \
    for (int k = 0; k < 16; k++) { \
      sums[n] += mlir_twin_dot_##type(mlir_twin_described(local_memory, left, 0, row, k), \
                                      mlir_twin_described(local_memory, right, 0, column, k)); \
    } \
  }
