"""The package imports this before anything imports pyopencl."""

from ov_mlir_ext import _bundled_pocl
from ov_mlir_ext._folders import redirect_other_caches

redirect_other_caches()
_bundled_pocl.repair()
