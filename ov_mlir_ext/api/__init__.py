"""What users call. The package's `__init__` exports the public names."""

from ov_mlir_ext.runtime import before_opencl  # noqa: F401  (it must come before anything imports pyopencl)
