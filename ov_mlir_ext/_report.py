"""What became of each model that a program compiled, for the summary after `install` or `ov-mlir run`."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import openvino as ov

from ov_mlir_ext import _settings as settings
from ov_mlir_ext._matching import match
from ov_mlir_ext._op import mlir_ops
from ov_mlir_ext.patterns.spec import Pattern

FILE_VARIABLE = "_OV_MLIR_REPORT_FILE"  # all processes under `ov-mlir run` append to it

lines: list[str] = []
is_on = False


def start() -> bool:
    """False if it had been started before."""
    global is_on
    was_on, is_on = is_on, True
    return not was_on


def note(model: Any, device: str, outcome: str) -> None:
    if not is_on:
        return
    lines.append(" ".join(f"{_name_of(model)!r} on {device}: {outcome}".split()))
    if path := settings.variable(FILE_VARIABLE):
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:  # a child may outlive the file
            file.write(lines[-1] + "\n")


def _name_of(model: Any) -> str:
    if isinstance(model, ov.Model | ov._pyopenvino.Model):
        return str(model.get_friendly_name())
    return os.fspath(model) if isinstance(model, str | os.PathLike) and "<" not in str(model) else "a model in memory"


def outcome(rewritten: ov.Model, patterns: list[Pattern]) -> str:
    stored = [op._stored for op in mlir_ops(rewritten)]
    if not stored:
        return f"no MLIR, since {_why_none(rewritten, patterns)}" if is_on else ""
    counts = Counter(own.interface.name for own in stored)
    partitions = ", ".join(f"{count} × {name!r}" for name, count in counts.items())
    return f"{len({name for own in stored for name in own.node_names})} nodes on MLIR, as {partitions}"


def _why_none(model: ov.Model, patterns: list[Pattern]) -> str:
    matching = match(model, patterns)
    if matching.partitions:
        return "what matches failed to build, or tuning found it faster native"
    for node, reason in matching.refused():
        return f"nothing matches the patterns: {node.get_type_name()} stays native, as {reason}"
    return "nothing matches the patterns; OV_MLIR_PATTERNS=* takes every supported op"


def summary(noted: Iterable[str]) -> str:
    counted = [line + f" ({count} times)" * (count > 1) for line, count in Counter(noted).items()]
    nothing = "nothing ran on MLIR: the program compiled no model through OpenVINO's Python Core"
    return "\n".join(f"ov-mlir: {line}" for line in counted or [nothing])
