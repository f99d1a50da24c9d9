"""Copies host memory on several threads. One core moves about a fifth of what a GPU's bus does."""

from __future__ import annotations

import os
from concurrent.futures import Future
from functools import cache, partial

import numpy as np

from ov_mlir_ext.base.worker import Workers

_MOST_THREADS = 8


def _copy(destination: np.ndarray, source: np.ndarray) -> np.ndarray:
    np.copyto(destination, source, casting="unsafe")
    return destination


@cache
def _workers() -> Workers:
    return Workers(min(os.cpu_count() or 1, _MOST_THREADS), "ov_mlir_ext copies")


class Copies:
    """A batch of copies, on threads or not, all of which have ended when the `with` block does."""

    def __init__(self, is_parallel: bool) -> None:
        self._is_parallel, self._started = is_parallel, list[Future[np.ndarray]]()

    def start(self, destination: np.ndarray, source: np.ndarray) -> Future[np.ndarray]:
        """Starts a copy. The future's result is `destination`."""
        if self._is_parallel:
            done = _workers().submit(partial(_copy, destination, source))
        else:
            done = Future[np.ndarray]()
            done.set_result(_copy(destination, source))
        self._started.append(done)
        return done

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *_: object) -> None:
        for error in filter(None, [done.exception() for done in self._started]):
            raise error
