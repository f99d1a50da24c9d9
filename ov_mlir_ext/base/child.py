"""Calls our functions in a child process, for work that may crash, hang, or needs its own copy of a driver.

`multiprocessing` won't do: it would import the user's main script again, and OpenCL doesn't survive a fork.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from ov_mlir_ext.base.child_main import READY

T = TypeVar("T")
_POLL_SECONDS = 0.1


class ChildError(Exception):
    """The child gave no answer. The message is the last line that it printed, or its exit status."""


class ChildStartError(ChildError):
    """The child couldn't be started, or couldn't import the function."""


class ChildTimeoutError(ChildError):
    """The child was killed for taking too long."""


class Child:
    """A child process that serves call after call. It starts with the first, and again after a failure.

    Functions, arguments and results travel by pickle. An exception ends the child, so return errors as values.
    """

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables, self._lock = dict(variables or {}), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._parent = os.getpid()
        self._log: IO[bytes]

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._parent == os.getpid() and self._process.poll() is None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        seconds: float | None = None,
        tick: Callable[[], None] | None = None,
    ) -> T:
        """Calls the function in the child. `tick` is called now and then during the wait."""
        with self._lock:
            deadline = None if seconds is None else time.monotonic() + seconds
            answer: futures.Future[T] = futures.Future()
            process = self._process if self._process and self.is_running else self._start()
            messages = pickle.dumps([*map(str, sys.path)]) + pickle.dumps((function, arguments))
            threading.Thread(target=_exchange, args=(process, messages, answer), daemon=True).start()
            try:
                while not futures.wait([answer], _POLL_SECONDS).done:
                    if deadline is not None and time.monotonic() > deadline:
                        raise ChildTimeoutError(f"no answer within {seconds:g} s")
                    if tick:
                        tick()
            except BaseException:  # also Ctrl-C, after which the answer would go to the next call
                self.stop()
                raise
            if error := answer.exception():
                self._log.seek(0)
                said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                self.stop()
                raise type(error)(said or f"exit status {process.wait()}")
            return answer.result()

    def _start(self) -> subprocess.Popen[bytes]:
        self.stop()
        command, pipe = [sys.executable, "-P", str(Path(__file__).with_name("child_main.py"))], subprocess.PIPE
        # Python's copy of the environment, since some OpenCL loaders cut up the real variables.
        environment = os.environ | self._variables
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
            self._process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            raise ChildStartError(error) from None
        self._parent = os.getpid()
        return self._process

    def stop(self) -> None:
        """Ends the process. An idle child also ends by itself when we do, since its input closes."""
        process, self._process = self._process, None
        if process and self._parent == os.getpid():
            process.kill()
            self._log.close()
            threading.Thread(target=_reap, args=(process,), daemon=True).start()  # a GPU driver lets go slowly


def _exchange(process: subprocess.Popen[bytes], messages: bytes, answer: futures.Future[Any]) -> None:
    assert process.stdin
    assert process.stdout
    is_ready = False
    try:
        process.stdin.write(messages)
        process.stdin.flush()
        is_ready = any(line == READY for line in process.stdout)  # a sitecustomize may print before it
        answer.set_result(pickle.load(process.stdout))
    except Exception:  # a closed pipe, or whatever unpickling half an answer raises
        answer.set_exception(ChildError() if is_ready else ChildStartError())


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # closes the pipes, and waits
        pass
