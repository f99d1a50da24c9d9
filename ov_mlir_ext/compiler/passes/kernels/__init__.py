"""The passes that change what the fused kernels compute."""
