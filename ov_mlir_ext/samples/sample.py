"""A model with its calls, and the layers that the samples share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.samples.llama import in_f16


@dataclass(frozen=True)
class Sample:
    """A model, and the inputs of some calls.

    `calls` follow a reset. The first `untimed` of them only fill the states.
    """

    model: ov.Model
    calls: list[list[np.ndarray]]
    untimed: int = 0


def sample_of(build: Callable[..., ov.Node], *shapes: tuple[int, ...]) -> Sample:
    parameters, rng = [ops.parameter(shape, np.float32) for shape in shapes], np.random.default_rng(0)
    model = ov.Model([build(*parameters)], parameters)
    for n, port in enumerate([*model.inputs, *model.outputs]):
        port.get_tensor().set_names({f"port{n}"})  # remote tensors are set by name
    return Sample(model, [[rng.standard_normal(shape, np.float32) for shape in shapes]])


class Layers:
    """Builds layers with random weights, which keep the size of their activations."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(1)

    def weight(self, *shape: int) -> np.ndarray:
        return np.asarray(self._rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5))

    def bias(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32) / 8

    def linear(self, x: ov.Node, columns: int) -> ov.Node:
        return ops.matmul(x, in_f16(self.weight(columns, size_of(x, -1))), False, True) + self.bias(columns)

    def layer_norm(self, x: ov.Node) -> ov.Node:
        normal = ops.mvn(x, np.array([-1]), True, 1e-5, "inside_sqrt")
        return normal * (1 + self.bias(size_of(x, -1))) + self.bias(size_of(x, -1))

    def convolution(self, x: ov.Node, channels: int, side: int = 1, stride: int = 1) -> ov.Node:
        filters, padding = in_f16(self.weight(channels, size_of(x, 1), side, side)), [side // 2] * 2
        return ops.convolution(x, filters, [stride] * 2, padding, padding, [1, 1]) + self.bias(1, channels, 1, 1)


def size_of(x: ov.Node | ov.Output, axis: int) -> int:
    return int(list(x.shape)[axis])
