"""`ov-mlir report`."""

from __future__ import annotations

import platform
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from typing import TextIO

import click
import openvino as ov

from ov_mlir_ext.base.child import Child, ChildError
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.cli import options, trials
from ov_mlir_ext.cli.sides import TOLERANCES, Sides
from ov_mlir_ext.cli.trials import Outcome
from ov_mlir_ext.samples.kernels import KERNELS
from ov_mlir_ext.samples.networks import NETWORKS

_SIDES = ("reference", "stock", "ours")
_SHRINK = 8
_LONGEST_WAIT = 600  # seconds
_NOISE = 1.05  # a smaller ratio of times isn't called slower


@dataclass(frozen=True)
class _Row:
    """One model's results. A side that failed has its message in place of an outcome."""

    name: str
    reference: Outcome | str
    stock: Outcome | str
    ours: Outcome | str

    def error(self, side: Outcome | str) -> float | None:
        if isinstance(side, str) or isinstance(self.reference, str):
            return None
        return relative_error(side.result.astype(float), self.reference.result.astype(float))

    @property
    def is_right(self) -> bool:
        return (error := self.error(self.ours)) is not None and error <= TOLERANCES["f16"]

    @property
    def ratio(self) -> float | None:
        if isinstance(self.ours, str) or isinstance(self.stock, str):
            return None
        return self.ours.milliseconds / self.stock.milliseconds

    @property
    def is_slower(self) -> bool:
        return self.ratio is not None and self.ratio > _NOISE

    def cells(self) -> list[str]:
        sides = self.stock, self.ours
        times = ["failed" if isinstance(side, str) else f"{side.milliseconds:.3f}" for side in sides]
        errors = ["" if error is None else f"{error:.0e}" for error in map(self.error, sides)]
        verdict = "**not right**" if not self.is_right else "**slower**" if self.is_slower else ""
        return [self.name, *times, "" if self.ratio is None else f"{self.ratio:.3g}x", *errors, verdict]

    def failures(self) -> list[str]:
        sides = ((side, getattr(self, side)) for side in _SIDES)
        return [f"- {self.name}, {side}: {_plain(said)}" for side, said in sides if isinstance(said, str)]


@click.command(epilog=options.examples("report --out report.md", "report --device GPU.1 --small"))
@options.device_option
@click.option("--out", type=click.File("w", encoding="utf-8", lazy=False), default="-", help="[default: the terminal]")
@click.option("--small", is_flag=True, help="Small sizes, which check the results but say little about speed.")
def report(device: str | None, out: TextIO, small: bool) -> None:
    """Check and time each kind of kernel, and a few whole models, beside stock OpenVINO.

    It downloads nothing, and writes Markdown for a bug tracker. The exit status is 1 unless all our results are right.
    """
    Sides.on(device, None, None)  # refuses an unknown device
    children = {side: Child({"OV_MLIR_STRICT": "1"}) for side in _SIDES}

    def trial(side: str, name: str) -> Outcome | str:
        arguments = (_SHRINK, device, 0) if small else (1, device, 0.5)
        try:
            return children[side].call(trials.run, side, name, *arguments, seconds=_LONGEST_WAIT)
        except ChildError as error:
            return f"the process ended ({error})"

    with ExitStack() as stack:
        for child in children.values():
            stack.callback(child.stop)
        try:
            facts = children["ours"].call(trials.facts_about, device, seconds=_LONGEST_WAIT)
        except ChildError as error:
            facts = {"device": f"failed its self-check ({error})"}
        rows, bar = [], stack.enter_context(options.progress(len(KERNELS | NETWORKS), "Measuring"))
        for name in KERNELS | NETWORKS:
            rows.append(_Row(name, *(trial(side, name) for side in _SIDES)))
            bar.update(1)
    click.echo(_markdown(facts | {"sizes": "small" if small else "full"}, rows), out)
    sys.exit(0 if all(row.is_right for row in rows) else 1)


def _plain(text: str) -> str:
    """Escapes a driver's words, so that they aren't read as Markdown."""
    return re.sub(r"([\\`*<\[|])", r"\\\1", " ".join(text.split()))


def _markdown(facts: dict[str, str], rows: list[_Row]) -> str:
    software = f"OpenVINO {ov.__version__}, Python {platform.python_version()}, {platform.platform()}"
    lines = [f"### ov-mlir-ext {version('ov-mlir-ext')}", ""]
    lines += [f"- {name}: {_plain(fact)}" for name, fact in (facts | {"software": software}).items()]
    header = ["", "stock, ms", "ours, ms", "ours over stock", "stock's error", "our error", ""]
    lines += [
        "",
        *(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *map(_Row.cells, rows))),
        "",
    ]
    lines += ["Errors are relative to the CPU plugin in f32. Only the whole models' times include host copies.", ""]
    if failures := [line for row in rows for line in row.failures()]:
        lines += [*failures, ""]
    right, slower = sum(row.is_right for row in rows), sum(row.is_slower for row in rows)
    lines.append(f"{right} of {len(rows)} results are right, and {slower} are slower than stock.")
    if slower:
        lines.append("`ov-mlir bench` times your own model, and `ov-mlir tune` leaves it native where that is faster.")
    return "\n".join(lines)
