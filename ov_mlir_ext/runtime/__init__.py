"""Builds a `Program`'s kernels and enqueues them. Private. It knows neither MLIR nor OpenVINO."""
