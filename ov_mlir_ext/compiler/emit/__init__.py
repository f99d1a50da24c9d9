"""Prints scheduled MLIR as OpenCL C."""
