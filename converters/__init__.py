"""From OpenVINO nodes to MLIR linalg text. Private. Importing the op modules fills the registry."""

from ov_mlir_ext.converters import (  # noqa: F401
    activations,
    attention,
    convolutions,
    elementwise,
    gathering,
    grid_sample,
    interpolate,
    matrices,
    movement,
    normalisations,
    ordering,
    pooling,
    quantising,
    rearranging,
    reductions,
    scattering,
)
