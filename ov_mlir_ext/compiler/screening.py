"""Reads text that we didn't just generate in a child process first, since MLIR's parser can crash on it."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from functools import lru_cache

from ov_mlir_ext import _cache
from ov_mlir_ext._errors import CompileError
from ov_mlir_ext.compiler.pipeline import read_interface

LONGEST_TEXT = 64 * 2**20
DEEPEST_NESTING = 128
_SECONDS = 60  # and this much again for each MiB
_MEMORY = 4 * 2**30

_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|[<>]=|([(\[{<])|([)\]}>])')
_READY = "ready"


@lru_cache(maxsize=256)
def screen(text: str) -> None:
    """Raises unless the text is safe to compile in this process."""
    if len(text) > LONGEST_TEXT:
        raise CompileError(f"the MLIR text has {len(text)} characters, but may have at most {LONGEST_TEXT}")
    if _cache.load("screened", [text]):
        return
    depth = 0
    for opens, closes in (match.groups() for match in _BRACKETS.finditer(text)):
        if (depth := max(depth + bool(opens) - bool(closes), 0)) > DEEPEST_NESTING:
            raise CompileError(f"the MLIR text nests brackets more than {DEEPEST_NESTING} deep")
    if refusal := _child.ask(text):
        raise CompileError(refusal)
    _cache.store("screened", [text], True)


class _Child:
    """One process serves all texts, as long as it survives them. Each question and answer is a line of JSON."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._owner, self._lock = os.getpid(), threading.Lock()
        atexit.register(self._stop)

    def ask(self, text: str) -> str:
        """The reason to refuse the text, if any."""
        seconds = _SECONDS * (1 + len(text) // 2**20)
        with self._lock:
            process = self._running()
            assert process.stdin
            assert process.stdout
            timer, answer = threading.Timer(seconds, process.kill), ""
            timer.start()
            try:
                with contextlib.suppress(OSError):
                    print(json.dumps(text), file=process.stdin, flush=True)
                    answer = process.stdout.readline()
            finally:
                is_late = timer.finished.is_set()
                timer.cancel()
                if not answer:  # also after Ctrl-C, when the answer would go to the next question
                    self._stop()
        failure = f"takes more than {seconds} s" if is_late else "crashes MLIR, or exhausts its memory"
        return str(json.loads(answer)) if answer else f"the MLIR text is not valid: reading it {failure}"

    def _running(self) -> subprocess.Popen[str]:
        if self._process and self._owner == os.getpid() and self._process.poll() is None:
            return self._process
        folders = json.dumps([*map(str, sys.path)])
        code = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as own; own.serve()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, folders],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its threads' buffers would count against the limit
                text=True,
            )
        except OSError as error:
            raise CompileError(f"MLIR text is checked in a child process, which can't be started: {error}") from None
        self._owner = os.getpid()
        if not any(line.strip() == _READY for line in self._process.stdout or ()):  # a sitecustomize may print
            raise CompileError(f"MLIR text is checked in a child process, but {sys.executable} can't import us")
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process and self._owner == os.getpid():
            process.kill()
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass


_child = _Child()


def serve() -> None:
    _limit_resources()
    print(f"\n{_READY}", flush=True)
    for line in sys.stdin:
        try:
            read_interface(json.loads(line))
            refusal = ""
        except CompileError as error:
            refusal = str(error)
        except Exception as error:
            refusal = f"the MLIR text is not valid: {type(error).__name__}: {error}"
        print(json.dumps(refusal), flush=True)


def _limit_resources() -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
