"""Reads text that we didn't just generate in a child process first, since MLIR's parser can crash on it."""

from __future__ import annotations

import contextlib
import re
import sys
from functools import lru_cache

from ov_mlir_ext.base import disk_cache
from ov_mlir_ext.base.child import Child, ChildError, ChildStartError, ChildTimeoutError
from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.read import read_interface

if sys.platform != "win32":
    import resource

LONGEST_TEXT = 64 * 2**20
DEEPEST_NESTING = 128
_SECONDS = 60  # and this much again for each MiB
_MEMORY = 4 * 2**30

_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|[<>]=|([(\[{<])|([)\]}>])')
_child = Child({"OPENBLAS_NUM_THREADS": "1"})  # its threads' buffers would count against the memory limit


@lru_cache(maxsize=256)
def screen(text: str) -> None:
    """Raises unless the text is safe to compile in this process."""
    if len(text) > LONGEST_TEXT:
        raise CompileError(f"the MLIR text has {len(text)} characters, but may have at most {LONGEST_TEXT}")
    if disk_cache.load("screened", [text]):
        return
    depth = 0
    for opens, closes in (match.groups() for match in _BRACKETS.finditer(text)):
        if (depth := max(depth + bool(opens) - bool(closes), 0)) > DEEPEST_NESTING:
            raise CompileError(f"the MLIR text nests brackets more than {DEEPEST_NESTING} deep")
    if refusal := _refusal_from_child(text):
        raise CompileError(refusal)
    disk_cache.store("screened", [text], True)


def _refusal_from_child(text: str) -> str:
    seconds = _SECONDS * (1 + len(text) // 2**20)
    try:
        return _child.call(_refusal, text, seconds=seconds)
    except ChildStartError as error:
        raise CompileError(f"MLIR text is checked in a child process, which can't be started: {error}") from None
    except ChildTimeoutError:
        return f"the MLIR text is not valid: reading it takes more than {seconds} s"
    except ChildError:
        return "the MLIR text is not valid: reading it crashes MLIR, or exhausts its memory"


def _refusal(text: str) -> str:
    """Parses the text in the child process. Returns why it is refused, or "" if it is fine."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    try:
        read_interface(text)
    except CompileError as error:
        return str(error)
    except Exception as error:
        return f"the MLIR text is not valid: {type(error).__name__}: {error}"
    return ""
