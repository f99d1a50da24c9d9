"""The package imports this before anything imports pyopencl."""

from ov_mlir_ext.base.folders import redirect_other_caches
from ov_mlir_ext.runtime import bundled_pocl

redirect_other_caches()
bundled_pocl.repair()
