"""Plausible inputs for a model, for comparing and timing it."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import openvino as ov

_DYNAMIC_SIZE = 16  # but 1 for the first axis, which is a batch
_KEEP_VALUES = ("Convert", "Reshape", "Squeeze", "Unsqueeze")


def sample_inputs(model: ov.Model) -> list[ov.Tensor]:
    """Plausible inputs for the model.

    Floats are normal. Integers are valid rows of a table that they index, or else ones, as in a mask.
    """
    rng, tensors = np.random.default_rng(0), []
    for port in model.inputs:
        type_, shape = port.get_element_type(), sample_shape(port.get_partial_shape())
        if type_.is_real():
            values: np.ndarray = rng.standard_normal(shape, np.float32)
        else:
            rows = min(_rows_indexed_by(port), default=0)
            values = rng.integers(0, rows, shape) if rows else np.ones(shape, np.int64)
        tensors.append(tensor_like(port, values))
    return tensors


def tensor_like(port: ov.Output, values: np.ndarray) -> ov.Tensor:
    tensor = ov.Tensor(port.get_element_type(), ov.Shape(values.shape))
    array_of(tensor)[...] = values
    return tensor


def as_float64(tensor: ov.Tensor) -> np.ndarray:
    return array_of(tensor).astype(np.float64)


def array_of(tensor: ov.Tensor) -> np.ndarray:
    data: np.ndarray = tensor.data
    return data.view(ml_dtypes.bfloat16) if tensor.get_element_type() == ov.Type.bf16 else data


def sample_shape(shape: ov.PartialShape) -> list[int]:
    def size(axis: int, dimension: ov.Dimension) -> int:
        wanted = max(_DYNAMIC_SIZE if axis else 1, int(dimension.get_min_length()))
        return wanted if dimension.get_max_length() < 0 else min(wanted, int(dimension.get_max_length()))

    return [size(*item) for item in enumerate(shape)] if shape.rank.is_static else [1]


def _rows_indexed_by(port: ov.Output) -> list[int]:
    rows = []
    for reader in port.get_target_inputs():
        node = reader.get_node()
        if node.get_type_name() in _KEEP_VALUES and reader.get_index() == 0:
            rows += _rows_indexed_by(node.output(0))
        elif node.get_type_name() == "Gather" and reader.get_index() == 1:
            table, axis = node.get_input_partial_shape(0), node.input_value(2).get_node()
            is_known = table.rank.is_static and isinstance(axis, ov.op.Constant)
            rows.append(max(table[int(axis.get_data().item())].get_min_length(), 1) if is_known else 1)
    return rows
