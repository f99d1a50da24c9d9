/* counters.cl in PTX, since NVIDIA's OpenCL C has no ordered atomics. */
MLIR_INLINE uint mlir_acquire(volatile __global uint* counter) {
  uint count;
  __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

MLIR_INLINE void mlir_release(volatile __global uint* counter) {
  __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}
