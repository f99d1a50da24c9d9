"""Copies host memory on several threads. One core moves about a fifth of what a GPU's bus does."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue

import numpy as np

_MOST_THREADS = 8
_Task = tuple[np.ndarray, np.ndarray, "Future[np.ndarray]"]


def _copy(destination: np.ndarray, source: np.ndarray, done: Future[np.ndarray]) -> None:
    try:
        np.copyto(destination, source, casting="unsafe")
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(destination)


def _serve(tasks: SimpleQueue[_Task]) -> None:
    while True:
        _copy(*tasks.get())


@cache
def _tasks() -> SimpleQueue[_Task]:
    """A ThreadPoolExecutor refuses work once the main thread has ended, while a server's threads may go on calling."""
    tasks = SimpleQueue[_Task]()
    for _ in range(min(os.cpu_count() or 1, _MOST_THREADS)):
        threading.Thread(target=_serve, args=(tasks,), name="ov_mlir_ext copies", daemon=True).start()
    return tasks


class Copies:
    """A batch of `count` copies, all of which have ended when the `with` block does. A single one needs no thread."""

    def __init__(self, count: int) -> None:
        self._is_parallel, self._started = count > 1, list[Future[np.ndarray]]()

    def start(self, destination: np.ndarray, source: np.ndarray) -> Future[np.ndarray]:
        """The future's result is `destination`."""
        done = Future[np.ndarray]()
        if self._is_parallel:
            _tasks().put((destination, source, done))
        else:
            _copy(destination, source, done)
        self._started.append(done)
        return done

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *_: object) -> None:
        for error in filter(None, [done.exception() for done in self._started]):
            raise error
