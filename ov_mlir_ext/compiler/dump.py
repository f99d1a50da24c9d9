"""Writes each stage of a compilation into a folder."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.printer import Printer
from ov_mlir_ext.program.program import Launch
from ov_mlir_ext.program.shapes import describe


def _quoted(origins: Sequence[str]) -> str:
    """Names as one line of ASCII that can't end, or continue, the comment around it."""
    return json.dumps(list(origins)).replace("*/", "*\\u002f").replace("??", "?\\u003f")


class Dump:
    """A subfolder of `root`, named after the function and a hash of `identity`."""

    def __init__(self, root: Path, name: str, identity: str) -> None:
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self.folder = root / f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:64]}-{digest}"
        self._printer, self._stages = Printer(), itertools.count()

    def write(self, name: str, text: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8")

    def write_ir(self, stage: str, function: Function) -> None:
        self.write(f"3-{next(self._stages):02}-{stage}.ir", self._printer.text(function))

    def write_summary(self, function: Function) -> None:
        """Writes a line for each kernel, and one for each fusion that was refused."""
        jobs, storage = function.jobs, function.storage
        lines = (
            f"{n}: {type(job.computation).__name__} -> {storage[job.result].value}{describe(job.result.shape)} "
            f"from {_quoted(job.origins)}\n"
            for n, job in enumerate(jobs)
        )
        self.write("3-fused.txt", "".join(lines))
        self.write(
            "3-refused.txt", "".join(f"{x.rule} at {_quoted(x.origins)}: {x.reason}\n" for x in function.refusals)
        )

    def write_kernel(self, position: int, case: int | None, launch: Launch, scheduled: str) -> None:
        stem = f"{position:03}-{launch.kernel.kind}" + (f"-{case}" if case else "")
        self.write(f"4-scheduled-{stem}.mlir", scheduled)
        self.write(f"5-kernel-{stem}.cl", f"// from {_quoted(launch.origins)}\n{launch.kernel.source}")
