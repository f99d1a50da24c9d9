/* Tensor-core primitives in PTX, for compute capability 8.0 and up. nvidia_twin.cl says what each one does. */
#define MLIR_BEGIN_KERNEL(group_size)
#define MLIR_SHARED(pointer) ((uint)(size_t)(pointer))

#define MLIR_MATRIX_PRIMITIVES(type) \
  MLIR_INLINE float4 mlir_mma_##type(int4 a, int b0, int b1, float4 c) { \
    float c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w; \
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32" \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1)); \
    return (float4)(c0, c1, c2, c3); \
  } \
  MLIR_INLINE int mlir_pack_##type(float low, float high) { \
    int packed; \
    __asm__("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low)); \
    return packed; \
  }
MLIR_MATRIX_PRIMITIVES(f16)
MLIR_MATRIX_PRIMITIVES(bf16)

#define MLIR_BYTE_PRODUCT(type) \
  MLIR_INLINE int4 mlir_mma_##type(int4 a, int b0, int b1, int4 c) { \
    int c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w; \
    __asm__("mma.sync.aligned.m16n8k32.row.col.s32." #type ".s8.s32" \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1)); \
    return (int4)(c0, c1, c2, c3); \
  }
MLIR_BYTE_PRODUCT(s8)
MLIR_BYTE_PRODUCT(u8)

/* From compute capability 8.9 on. The instruction adds with only 14 bits, so it isn't given the running sums. */
#define MLIR_FP8_PRODUCT(type) \
  MLIR_INLINE float4 mlir_mma_##type(int4 a, int b0, int b1, float4 c) { \
    float c0, c1, c2, c3; \
    __asm__("mma.sync.aligned.m16n8k32.row.col.f32." #type "." #type ".f32" \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};" \
            : "=f"(c0), "=f"(c1), "=f"(c2), "=f"(c3) \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "f"(0.0f)); \
    return c + (float4)(c0, c1, c2, c3); \
  }
MLIR_FP8_PRODUCT(e4m3)
MLIR_FP8_PRODUCT(e5m2)

#define MLIR_LOAD_MATRICES(name, flag) \
  MLIR_INLINE int4 name(const __local ushort* tile, mlir_index at) { \
    int a, b, c, d; \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" flag ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) \
                     : "r"(MLIR_SHARED(tile) + 2 * (uint)at) \
                     : "memory"); \
    return (int4)(a, b, c, d); \
  }
MLIR_LOAD_MATRICES(mlir_load_matrices, "")
MLIR_LOAD_MATRICES(mlir_load_matrices_transposed, ".trans")

MLIR_INLINE void mlir_copy_async(__local ushort* tile, mlir_index to, const __global ushort* in, mlir_index from,
                                 int inside) {
  __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :
                   : "r"(MLIR_SHARED(tile) + 2 * (uint)to), "l"(in + from), "r"(inside ? 16 : 0)
                   : "memory");
}
/* Once an `asm` has seen a pointer, the compiler no longer knows that its buffer is only read, and keeps each load from
 * it behind the stores before it. The other tensors of an arena would suffer that, so their loads say it themselves. */
MLIR_INLINE void mlir_load(__private void* to, const __global char* from, int size) {
  __private uint* words = to;
  ushort bits;
  if (size <= 2) {
    if (size == 1) __asm__("ld.global.nc.u8 %0, [%1];" : "=h"(bits) : "l"(from));
    if (size == 2) __asm__("ld.global.nc.u16 %0, [%1];" : "=h"(bits) : "l"(from));
    __builtin_memcpy(to, &bits, size);
  }
  if (size == 4) __asm__("ld.global.nc.u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if (size == 8) __asm__("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
  MLIR_UNROLL for (int n = 0; n < size / 16 * 4; n += 4) {
    __asm__("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[n]), "=r"(words[n + 1]), "=r"(words[n + 2]), "=r"(words[n + 3])
            : "l"(from + 4 * n));
  }
}
#ifdef MLIR_HAS_ARENAS
#undef MLIR_LOAD
#undef MLIR_LOAD_ONE
#define MLIR_LOAD_ONE MLIR_LOAD
#define MLIR_LOAD(type, pointer) \
  ({ \
    union { type value; uint words[(sizeof(type) + 3) / 4]; } loaded; \
    mlir_load(loaded.words, (const __global char*)(pointer), sizeof(type)); \
    loaded.value; \
  })
#endif

MLIR_INLINE uint4 mlir_stream(const __global uint4* from) {
  uint a, b, c, d;
  __asm__ volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "l"(from));
  return (uint4)(a, b, c, d);
}
#undef MLIR_STREAM
#define MLIR_STREAM mlir_stream

#define mlir_prefetch(in, at) __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(in + at))

#define mlir_commit_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define mlir_await_copies(pending) __asm__ volatile("cp.async.wait_group %0;" ::"n"((int)(pending)) : "memory")

MLIR_INLINE float mlir_exchange(float x, mlir_index distance) {
  float other;
  __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(x), "r"((int)distance));
  return other;
}

MLIR_INLINE int mlir_and_xor(int x, int mask, int flips) {
  int result;
  __asm__("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(x), "r"(mask), "r"(flips));
  return result;
}

MLIR_INLINE int mlir_pick_halves(int a, int b, mlir_index of_a, mlir_index of_b) {
  int pair;
  __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"((int)(0x5410 + 0x22 * of_a + 0x2200 * of_b)));
  return pair;
}

MLIR_INLINE int mlir_subtract_pairs(int a, int b) {
  int difference;
  __asm__("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

MLIR_INLINE int mlir_multiply_pairs(int a, int b) {
  int product;
  __asm__("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

#define MLIR_KEEPING_NAN(name, instruction) \
  MLIR_INLINE float name(float a, float b) { \
    float result; \
    __asm__(instruction ".NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result; \
  }
MLIR_KEEPING_NAN(mlir_maximumf, "max")
MLIR_KEEPING_NAN(mlir_minimumf, "min")

MLIR_INLINE float mlir_fast_exp2(float x) {
  float power;
  __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
#define mlir_fast_reciprocal native_recip
