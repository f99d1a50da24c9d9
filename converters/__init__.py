"""From OpenVINO nodes to MLIR linalg text. Private. Importing the op modules fills the registry."""

# ruff: noqa: F401
from ov_mlir_ext.converters.arithmetic import (
    activations,
    attention,
    elementwise,
    fourier,
    grouped_matmul,
    matrices,
    normalisations,
    paged_attention,
    quantising,
    reductions,
)
from ov_mlir_ext.converters.images import bilinear, colours, convolutions, grid_sample, interpolate, pooling
from ov_mlir_ext.converters.indexing import (
    embedding_bags,
    gathering,
    movement,
    ordering,
    rearranging,
    scattering,
    searching,
)
from ov_mlir_ext.converters.recurrent import cells, loops
