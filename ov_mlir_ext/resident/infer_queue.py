"""AsyncInferQueue for the resident route. OpenVINO's makes its requests in C++, where ours would never be called."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import openvino as ov

from ov_mlir_ext.resident.request import Request


class InferQueue(ov.AsyncInferQueue):  # type: ignore[misc]
    """A stock queue becomes one of these as it is made. A call is enqueued at once, and a thread waits for it."""

    def _open(self, model: ov.CompiledModel, jobs: int) -> None:
        count = jobs or int(model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._requests: list[Request] = [model.create_infer_request() for _ in range(count)]
        self._userdata: list[Any] = [None] * count
        self._idle, self._changed = deque(range(count)), threading.Condition()
        self._errors: deque[BaseException] = deque()
        self._callback: Callable[[Request, Any], object] | None = None

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __getitem__(self, i: int) -> Request:
        return self._requests[i]

    @property
    def userdata(self) -> list[Any]:
        return list(self._userdata)

    def set_callback(self, callback: Callable[[Request, Any], object]) -> None:
        self._callback = callback

    def _wait_until_idle(self, count: int) -> None:
        """Waits until `count` requests are idle, and raises what an earlier call or its callback raised.

        Hold the condition's lock.
        """
        self._changed.wait_for(lambda: len(self._idle) >= count)
        if self._errors:
            raise self._errors.popleft()

    def is_ready(self) -> bool:
        with self._changed:
            self._wait_until_idle(0)
            return bool(self._idle)

    def get_idle_request_id(self) -> int:
        with self._changed:
            self._wait_until_idle(1)
            return self._idle[0]

    def wait_all(self) -> None:
        with self._changed:
            self._wait_until_idle(len(self._requests))

    def start_async(self, inputs: Any = None, userdata: Any = None, share_inputs: bool = False) -> None:
        with self._changed:
            self._wait_until_idle(1)
            number = self._idle.popleft()
        try:
            self._userdata[number], request = userdata, self._requests[number]
            callback = partial(self._call_back, request, userdata)
            request._start(inputs, share_inputs, callback, partial(self._release, number))
        except BaseException:
            self._release(number)
            raise

    def _call_back(self, request: Request, userdata: Any) -> None:
        if self._callback is not None:
            self._callback(request, userdata)

    def _release(self, number: int, error: BaseException | None = None) -> None:
        with self._changed:
            if error is not None:
                self._errors.append(error)
            if number not in self._idle:  # Ctrl-C may come just after the call was handed on
                self._idle.append(number)
            self._changed.notify_all()

    def __repr__(self) -> str:
        return f"<AsyncInferQueue:\njobs: {len(self)}>"
