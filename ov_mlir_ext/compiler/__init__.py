"""From MLIR linalg text to OpenCL kernels. Private. `pipeline.py` shows all the stages on one page."""
