"""From OpenVINO nodes to MLIR linalg text. Private. Importing the op modules fills the registry."""

from ov_mlir_ext.converters import attention, elementwise, matrices, movement, reductions, windows  # noqa: F401
