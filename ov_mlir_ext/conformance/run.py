"""Runs the cases, for each type that the registry claims."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base.errors import MLIRError
from ov_mlir_ext.conformance.case import Array, Case
from ov_mlir_ext.conformance.cases import CASES
from ov_mlir_ext.converters.elements import ELEMENTS, numbers_in, type_name
from ov_mlir_ext.converters.registry import ANY, REGISTRY
from ov_mlir_ext.rewrite.explain import explain
from ov_mlir_ext.rewrite.transform import transform

Runner = Callable[[ov.Model, Sequence[ov.Tensor]], Sequence[ov.Tensor]]
# The relative L2 error that each float type allows. Other types must be exact.
TOLERANCES = {"f32": 2e-5, "f16": 2e-3, "bf16": 1.6e-2}


@dataclass(frozen=True)
class Variant:
    case: Case
    type: str
    is_dynamic: bool

    def __str__(self) -> str:
        return f"{self.case.op}-{self.type}-{'dynamic' if self.is_dynamic else 'static'}"


def variants(*, quick: bool = False) -> Iterator[Variant]:
    """Each case in each of its types.

    A quick run takes each case in its first type, and in one other type with dynamic shapes.
    """
    for number, case in enumerate(CASES):
        types = [name for name in REGISTRY[case.op].types if name in ANY]
        if quick:
            yield Variant(case, types[0], is_dynamic=False)
            yield Variant(case, types[number % len(types)], is_dynamic=True)
        else:
            yield from (Variant(case, name, is_dynamic) for name in types for is_dynamic in (False, True))


def evaluate(model: ov.Model, inputs: Sequence[ov.Tensor]) -> Sequence[ov.Tensor]:
    """Runs the model through Model.evaluate, the one host that keeps every element type."""
    outputs = ov.TensorVector([ov.Tensor(port.get_element_type(), [0]) for port in model.outputs])
    transform(model, "*").evaluate(outputs, list(inputs))
    return list(outputs)


def _numpy_type(name: str) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = np.dtype(ml_dtypes.bfloat16 if name == "bf16" else ELEMENTS[name].ov_type.to_dtype())
    return dtype


def _sample(rng: np.random.Generator, shape: tuple[int, ...], name: str, values: str) -> Array:
    element = ELEMENTS[name]
    if name == "boolean":
        return rng.random(shape) < 0.5
    drawn = rng.standard_normal(shape) if element.is_float else rng.integers(-5, 6, shape)
    if values != "any":
        drawn = np.where(abs(drawn) < 0.1, 1, drawn)
    return np.asarray(abs(drawn) if values == "positive" or element.unsigned else drawn).astype(_numpy_type(name))


def tensor_of(array: Array) -> ov.Tensor:
    if array.dtype != ml_dtypes.bfloat16:
        return ov.Tensor(np.array(array))
    tensor = ov.Tensor(ov.Type.bf16, ov.Shape(array.shape))
    tensor.data.view(np.uint16)[...] = array.view(np.uint16)
    return tensor


def _widened(array: Array) -> Array:
    return array if array.dtype == bool else array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)


def failure_of(variant: Variant, runner: Runner = evaluate) -> str | None:
    """What is wrong with this variant's result, or None."""
    case, rng = variant.case, np.random.default_rng(0)
    arrays = [*(_sample(rng, shape, variant.type, case.values) for shape in case.shapes), *case.extra]
    inputs, parameters = [tensor_of(array) for array in arrays], []
    for tensor in inputs:
        shape = list(tensor.get_shape())
        dynamic = max(len(shape) - case.static, 0) if variant.is_dynamic else 0
        parameters.append(ops.parameter([-1] * dynamic + shape[dynamic:], tensor.get_element_type()))
    try:
        built, wanted = case.build(*parameters), case.reference(*map(_widened, arrays))
    except RuntimeError as error:
        return f"this OpenVINO can't build the case: {error}"
    model = ov.Model([ops.result(node) for node in (built if isinstance(built, list) else [built])], parameters)
    if native := [node for node in explain(model, "*").nodes if node.reason]:
        return f"{native[0].type} stays native: {native[0].reason}"
    try:
        outputs = runner(model, inputs)
    except (MLIRError, RuntimeError) as error:
        return str(error)
    pairs = zip(outputs, wanted if isinstance(wanted, list) else [wanted], strict=True)
    return next(filter(None, (_difference(output, np.asarray(expected)) for output, expected in pairs)), None)


def _difference(output: ov.Tensor, expected: Array) -> str | None:
    name = type_name(output.get_element_type())
    actual = numbers_in(output.data, ELEMENTS[name])
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    if name not in TOLERANCES:
        wrong = np.count_nonzero(actual != expected.astype(np.int64).astype(actual.dtype))  # integers wrap
        return f"{wrong} of {actual.size} elements differ" if wrong else None
    error = np.linalg.norm(actual - expected.astype(np.float64)) / (np.linalg.norm(expected.astype(np.float64)) or 1)
    return None if error <= TOLERANCES[name] else f"the relative error is {error:.1e}, above {TOLERANCES[name]:.0e}"
