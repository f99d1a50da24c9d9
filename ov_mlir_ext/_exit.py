"""Lets the process end cleanly. It aborts if a thread of OpenVINO's calls a Python op while the interpreter closes."""

from __future__ import annotations

import atexit
import contextlib
import gc
from functools import cache

import openvino as ov


@cache
def guard() -> None:
    atexit.register(_finish_requests)


def _finish_requests() -> None:
    for found in gc.get_objects():
        with contextlib.suppress(RuntimeError):  # a request's failure is no longer anyone's concern
            if issubclass(type(found), ov.AsyncInferQueue):
                found.wait_all()
            elif issubclass(type(found), ov.InferRequest):
                found.wait()
