"""Threads that run tasks in turn. A ThreadPoolExecutor refuses work once the main thread has returned, while a
server's other threads go on compiling and calling.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Callable[[], Any], "Future[Any]"]


class Workers:
    """Threads that run tasks. They end when this object is dropped, and don't keep the process alive."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks = SimpleQueue[_Task | None]()
        for _ in range(count):
            threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True).start()
            weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        self._tasks.put((task, done := Future[T]()))
        return done


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while _run(tasks.get()):
        pass


def _run(task: _Task | None) -> bool:
    """Runs a task, and returns whether there was one.

    It is a function of its own, so that an idle thread holds on to nothing.
    """
    if task is not None and task[1].set_running_or_notify_cancel():
        try:
            task[1].set_result(task[0]())
        except BaseException as error:
            task[1].set_exception(error)
    return task is not None
