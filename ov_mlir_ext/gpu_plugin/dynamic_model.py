"""Wraps a compiled model with dynamic layers, so that its requests raise the errors that shape inference mustn't."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError, RunError

_MOST_REMEMBERED = 1024
InputShapes = tuple[tuple[int, tuple[int, ...]], ...]


class Failures(dict[InputShapes, tuple[str, bool]]):
    """Failed checks, by the shapes of the model inputs that they saw. The plugin doesn't ask again if those repeat."""

    def add(self, shapes: Mapping[int, tuple[int, ...]], message: str, is_lasting: bool) -> None:
        """A failure that also depends on other tensors, such as a state, isn't lasting: it is raised once and
        forgotten.
        """
        self[tuple(shapes.items())] = message, is_lasting
        for oldest in list(self)[:-_MOST_REMEMBERED]:
            self.pop(oldest, None)

    def raise_for(self, request: ov.InferRequest) -> None:
        given = [tuple(request.get_tensor(port).get_shape()) for port in request.model_inputs]
        for shapes, (message, is_lasting) in list(self.items()):
            if all(given[n] == shape for n, shape in shapes):
                if not is_lasting:
                    self.pop(shapes, None)
                raise RunError(f"{message} (input shapes: {', '.join(str(list(shape)) for shape in given)})")


class DynamicModel(ov.CompiledModel):  # type: ignore[misc]
    def __init__(self, other: ov.CompiledModel, failures: Failures) -> None:
        super().__init__(other)
        self._failures = failures

    def create_infer_request(self) -> ov.InferRequest:
        request = _Request(super().create_infer_request())
        request._failures = self._failures
        return request

    def export_model(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "the GPU plugin can't export MLIR kernels that have dynamic shapes: "
            "reshape the model to static ones, or save it with `ov-mlir convert`"
        )


class _Request(ov.InferRequest):  # type: ignore[misc]
    _failures: Failures

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        results = super().infer(*args, **kwargs)
        if self._failures:
            self._failures.raise_for(self)
        return results

    def wait(self) -> None:
        super().wait()
        self._failures.raise_for(self)

    def wait_for(self, timeout: int) -> bool:
        if is_done := bool(super().wait_for(timeout)):
            self._failures.raise_for(self)
        return is_done

    def get_compiled_model(self) -> DynamicModel:
        return DynamicModel(super().get_compiled_model(), self._failures)
