/* A chain's counters in OpenCL C 3.0. Whoever sees a count also sees all that its work-groups wrote before counting. */
MLIR_INLINE uint mlir_acquire(volatile __global uint* counter) {
  return atomic_load_explicit((volatile __global atomic_uint*)counter, memory_order_acquire, memory_scope_device);
}

MLIR_INLINE void mlir_release(volatile __global uint* counter) {
  atomic_fetch_add_explicit((volatile __global atomic_uint*)counter, 1u, memory_order_release, memory_scope_device);
}
