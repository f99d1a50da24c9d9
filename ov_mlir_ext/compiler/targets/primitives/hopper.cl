/* Hopper's wgmma. hopper_twin.cl says what each primitive does. hopper.py spells out the products, one for each width.
 * No build option selects the PTX target of these instructions, but a directive inside a kernel may raise it. */
#define MLIR_SM90A ".target sm_90a\n"

#define mlir_publish_tiles() __asm__ volatile(MLIR_SM90A "fence.proxy.async.shared::cta;" ::: "memory")
#define mlir_begin_products() __asm__ volatile(MLIR_SM90A "wgmma.fence.sync.aligned;" ::: "memory")
#define mlir_commit_products() __asm__ volatile(MLIR_SM90A "wgmma.commit_group.sync.aligned;" ::: "memory")
#define mlir_await_products(pending) \
  __asm__ volatile(MLIR_SM90A "wgmma.wait_group.sync.aligned %0;" ::"n"((int)(pending)) : "memory")

#define mlir_pin_sums(sums, count) \
  MLIR_UNROLL for (int n = 0; n < count; n++) __asm__ volatile("" : "+f"(sums[n])::"memory")
#define mlir_pin_integers(sums, count) \
  MLIR_UNROLL for (int n = 0; n < count; n++) __asm__ volatile("" : "+r"(sums[n])::"memory")
#define mlir_pin_fragments(fragments, count) \
  MLIR_UNROLL for (int n = 0; n < count; n++) { \
    int a = fragments[n].x, b = fragments[n].y, c = fragments[n].z, d = fragments[n].w; \
    __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d)::"memory"); \
    fragments[n] = (int4)(a, b, c, d); \
  }

/* The assembler moves a wait to the top of its basic block. This loop, which never repeats, starts a new one. */
#define mlir_compute_first(sum) \
  __asm__ volatile("{ .reg .pred never; again: setp.lt.f32 never, %0, 0f00000000; @never bra again; }" ::"f"(sum))

/* From a shuffle, the assembler knows that a warp's lanes agree, and keeps descriptors in its uniform registers. */
MLIR_INLINE mlir_index mlir_same_in_warp(mlir_index x) {
  int first;
  __asm__ volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(first) : "r"((int)x));
  return first;
}

MLIR_INLINE long mlir_describe(const __local ushort* tile, mlir_index piece, int low, int high) {
  return as_long((int2)((int)(MLIR_SHARED(tile) >> 4) + (int)piece + low, high));
}
