"""Wraps a compiled model with dynamic layers, so that its requests raise the errors that shape inference mustn't."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError, RunError
from ov_mlir_ext.op.openvino_patches import patch_infer_queue

T = TypeVar("T")
_MOST_REMEMBERED = 1024
InputShapes = tuple[tuple[int, tuple[int, ...]], ...]


class Failures(dict[InputShapes, tuple[str, bool]]):
    """Failed checks, by the shapes of the model inputs that they saw. The plugin doesn't ask again if those repeat."""

    def add(self, shapes: Mapping[int, tuple[int, ...]], message: str, is_lasting: bool) -> None:
        """Records a failed check.

        A failure that also depends on other tensors, such as a state, isn't lasting: it is raised once and forgotten.
        """
        self[tuple(shapes.items())] = message, is_lasting
        for oldest in list(self)[:-_MOST_REMEMBERED]:
            self.pop(oldest, None)

    def of(self, request: ov.InferRequest) -> InputShapes | None:
        """The key of the failure that the request's last call has met, if any."""
        given = _input_shapes(request) if self else []
        return next((shapes for shapes in list(self) if all(given[n] == x for n, x in shapes)), None)

    def raise_for(self, request: ov.InferRequest) -> None:
        if (shapes := self.of(request)) is not None and (found := self.get(shapes)):
            message, is_lasting = found
            if not is_lasting:
                self.pop(shapes, None)
            raise RunError(f"{message} (input shapes: {', '.join(str(list(x)) for x in _input_shapes(request))})")


def _input_shapes(request: ov.InferRequest) -> list[tuple[int, ...]]:
    return [tuple(request.get_tensor(port).get_shape()) for port in request.model_inputs]


class DynamicModel(ov.CompiledModel):  # type: ignore[misc]
    def __init__(self, other: ov.CompiledModel, failures: Failures) -> None:
        super().__init__(other)
        self._failures = failures
        patch_infer_queue(DynamicModel, _Queue, _Queue._open)

    def create_infer_request(self) -> ov.InferRequest:
        return _Request(super().create_infer_request(), self._failures)

    def export_model(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "the GPU plugin can't export MLIR kernels that have dynamic shapes: "
            "reshape the model to static ones, or save it with `ov-mlir convert`"
        )


class _Request(ov.InferRequest):  # type: ignore[misc]
    def __init__(self, other: ov.InferRequest, failures: Failures) -> None:
        super().__init__(other)
        self._failures = failures

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        results = super().infer(*args, **kwargs)
        if self._failures:
            self._failures.raise_for(self)
        return results

    def set_callback(self, callback: Callable[[Any], object], userdata: Any) -> None:
        """As in the plugins, a call that has failed gets no callback."""
        request, failures = weakref.ref(self), self._failures

        def unless_failed(userdata: Any) -> None:
            if (alive := request()) is None or failures.of(alive) is None:
                callback(userdata)

        super().set_callback(unless_failed, userdata)

    def wait(self) -> None:
        super().wait()
        self._failures.raise_for(self)

    def wait_for(self, timeout: int) -> bool:
        if is_done := bool(super().wait_for(timeout)):
            self._failures.raise_for(self)
        return is_done

    def get_compiled_model(self) -> DynamicModel:
        return DynamicModel(super().get_compiled_model(), self._failures)


class _Queue(ov.AsyncInferQueue):  # type: ignore[misc]
    """A stock queue becomes one of these as it is made. Its requests are made in C++, so a callback checks them."""

    def _open(self, model: DynamicModel, jobs: int) -> None:
        self._failures, self._errors = model._failures, deque[RunError]()
        self.set_callback(lambda *_: None)

    def set_callback(self, callback: Callable[[ov.InferRequest, Any], object]) -> None:
        failures, errors = self._failures, self._errors

        def unless_failed(request: ov.InferRequest, userdata: Any) -> None:
            try:
                failures.raise_for(request)
            except RunError as error:  # raised from here, OpenVINO would keep it and raise it for ever
                errors.append(error.with_traceback(None))
            else:
                callback(request, userdata)

        super().set_callback(unless_failed)

    def _checked(self, result: T) -> T:
        if self._errors:
            raise self._errors.popleft()
        return result

    def wait_all(self) -> None:
        self._checked(super().wait_all())

    def is_ready(self) -> bool:
        return self._checked(bool(super().is_ready()))

    def get_idle_request_id(self) -> int:
        """Raises what an earlier call has met, since `start_async` begins with this method."""
        return self._checked(int(super().get_idle_request_id()))

    def __getitem__(self, i: int) -> ov.InferRequest:
        return _Request(super().__getitem__(i), self._failures)

    def __iter__(self) -> Iterator[ov.InferRequest]:
        return (_Request(request, self._failures) for request in super().__iter__())
