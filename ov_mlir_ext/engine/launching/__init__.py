"""Places a program's tensors in device memory, and launches its kernels."""
