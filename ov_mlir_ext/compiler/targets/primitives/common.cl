#ifdef WIDE_INDEX
typedef long mlir_index;
typedef ulong mlir_uindex;
#else
typedef int mlir_index;
typedef uint mlir_uindex;
#endif

#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif

#ifndef MLIR_UNROLL
#define MLIR_UNROLL _Pragma("unroll")
#endif
#define MLIR_INLINE static inline __attribute__((always_inline))

#ifdef POCL_DEVICE_ADDRESS_BITS /* its mad is a call, and isn't fused */
#define MLIR_MAD(a, b, c) (a * b + c)
#else
#define MLIR_MAD mad
#endif

MLIR_INLINE mlir_index mlir_floor_divide(mlir_index a, mlir_index b) { return a / b - (a % b != 0 && (a ^ b) < 0); }

#define MLIR_LOAD(type, pointer) (*(const __global type*)(pointer))
#define MLIR_LOAD_ONE(type, pointer) (*(pointer)) /* inside the plugin, the sizes are a private array */

/* The GPU plugin may hand over a float input as half, and any buffer at an odd offset. */
#define MLIR_HALVES(in, at) ((const __global half*)in + at)
#define MLIR_READ(type, access, n, in, at) \
  (in##_ALIGNED ? as_##type(MLIR_LOAD(access, in + at)) : vload##n(0, in + at))
#define MLIR_STREAM(pointer) (*(pointer))
#define MLIR_READ_ONCE(type, n, in, at) \
  (in##_ALIGNED ? as_##type(MLIR_STREAM((const __global uint4*)(in + at))) : vload##n(0, in + at))
#define MLIR_WRITE(access, n, at, value) \
  (out_ALIGNED ? (void)(*(__global access*)(out + at) = as_##access(value)) : vstore##n(value, 0, out + at))
#define MLIR_READ_FLOAT(in, at) (in##_HALF ? vload_half(0, MLIR_HALVES(in, at)) : MLIR_LOAD_ONE(float, in + at))
#define MLIR_READ_FLOATS(n, in, at) \
  (in##_HALF ? vload_half##n(0, MLIR_HALVES(in, at)) : MLIR_READ(float##n, float##n, n, in, at))

/* Conversions between float and the bits of f16 and bf16. They round to nearest even and keep NaN. */
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define MLIR_F16_CONVERSIONS(width, n) \
  MLIR_INLINE float##n mlir_from_f16_##width(ushort##n bits) { return convert_float##n(as_half##n(bits)); } \
  MLIR_INLINE ushort##n mlir_to_f16_##width(float##n x) { return as_ushort##n(convert_half##n(x)); }
#else
#define MLIR_F16_CONVERSIONS(width, n) \
  MLIR_INLINE float##n mlir_from_f16_##width(ushort##n bits) { return vload_half##n(0, (const half*)&bits); } \
  MLIR_INLINE ushort##n mlir_to_f16_##width(float##n x) { \
    ushort##n bits; \
    vstore_half##n(x, 0, (half*)&bits); \
    return bits; \
  }
#endif
#define MLIR_CONVERSIONS(width, n) \
  MLIR_F16_CONVERSIONS(width, n) \
  MLIR_INLINE float##n mlir_from_bf16_##width(ushort##n bits) { return as_float##n(convert_uint##n(bits) << 16); } \
  MLIR_INLINE ushort##n mlir_to_bf16_##width(float##n x) { \
    uint##n bits = as_uint##n(x); \
    return convert_ushort##n(select(bits + 0x7fffu + (bits >> 16 & 1u), bits | 0x400000u, isnan(x)) >> 16); \
  }
MLIR_CONVERSIONS(1, )
MLIR_CONVERSIONS(2, 2)
MLIR_CONVERSIONS(4, 4)
MLIR_CONVERSIONS(8, 8)
MLIR_CONVERSIONS(16, 16)
