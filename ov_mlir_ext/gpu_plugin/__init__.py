"""Runs a `Program`'s kernels inside the GPU plugin's graph, as custom layers. Private."""
