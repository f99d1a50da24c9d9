"""What became of each model that a program compiled, for the summary after `install` or `ov-mlir run`."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import openvino as ov

from ov_mlir_ext.base import settings

lines: list[str] = []
is_on = False


def start() -> bool:
    """Starts collecting the report. Returns False if it had been started before."""
    global is_on
    was_on, is_on = is_on, True
    return not was_on


def note(model: Any, device: str, outcome: str) -> None:
    if not is_on:
        return
    lines.append(" ".join(f"{_name_of(model)!r} on {device}: {outcome}".split()))
    if path := settings.variable(settings.REPORT_FILE_VARIABLE):
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:  # a child may outlive the file
            file.write(lines[-1] + "\n")


def _name_of(model: Any) -> str:
    if isinstance(model, ov.Model | ov._pyopenvino.Model):
        return str(model.get_friendly_name())
    return os.fspath(model) if isinstance(model, str | os.PathLike) and "<" not in str(model) else "a model in memory"


def summary(noted: Iterable[str]) -> str:
    counted = [line + f" ({count} times)" * (count > 1) for line, count in Counter(noted).items()]
    nothing = "nothing ran on MLIR: the program compiled no model through OpenVINO's Python Core or openvino-genai"
    return "\n".join(f"ov-mlir: {line}" for line in counted or [nothing])
