"""Divides a resident model into steps: our kernels, calls of the CPU plugin, and the branches and loops around them."""
