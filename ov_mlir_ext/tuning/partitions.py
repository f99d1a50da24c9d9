"""Finds the partitions that the plugin runs faster itself. Equal ones are decided together."""

from __future__ import annotations

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov

from ov_mlir_ext import _report as report
from ov_mlir_ext._properties import Config, is_gpu
from ov_mlir_ext._stored import StoredFunction
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning import records

_MOST_DIFFERENCE = {"f32": 1e-3, "bf16": 1e-1}  # of a whole model's outputs, by precision
_MOST_DIFFERENCE_IN_16_BITS = 2e-2


@dataclass(frozen=True)
class Contest:
    """What `versus` is told."""

    host: str
    config: Config
    inputs: list[np.ndarray]
    key: records.Key = ()


@dataclass(frozen=True)
class TimedPartition:
    """The times are the whole model's. `note` says why there are none, or why they don't decide."""

    pattern: str
    node: str
    count: int
    mlir_ms: float | None
    native_ms: float | None
    stays_native: bool
    note: str


def time_partitions(
    model: ov.Model,
    functions: Sequence[StoredFunction],
    device: Device,
    contest: Contest,
    deadline: float,
    advance: Callable[[], None],
    afresh: bool,
) -> list[TimedPartition]:
    groups: dict[records.Key, list[StoredFunction]] = defaultdict(list)
    host = "GPU" if is_gpu(contest.host) else contest.host
    for function in functions:
        groups[records.partition_key(device, host, function)].append(function)
    found = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key, own in sorted(groups.items(), key=lambda group: -sum(len(f.node_names) for f in group[1])):
            verdict = None if afresh else records.verdict_on(device, host, own[0])
            if verdict is None and time.monotonic() < deadline:
                if not (folder / "model.xml").exists():
                    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
                (folder / "contest").write_bytes(
                    pickle.dumps(Contest(contest.host, contest.config, contest.inputs, key))
                )
                if verdict := _decide(folder, own[0].precision, deadline, advance):
                    records.keep_verdict(device, host, own[0], verdict)
            verdict = verdict or records.verdict_on(device, host, own[0]) or records.Verdict(note="the time ran out")
            place = (own[0].interface.name, "".join(own[0].node_names[-1:]), len(own))
            found.append(TimedPartition(*place, verdict.mlir_ms, verdict.native_ms, verdict.is_native, verdict.note))
    return found


def _decide(
    folder: Path, precision: str | None, deadline: float, advance: Callable[[], None]
) -> records.Verdict | None:
    """None if the time runs out."""
    (folder / "result").unlink(missing_ok=True)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), report.FILE_VARIABLE: ""}
    command = [sys.executable, "-P", "-m", "ov_mlir_ext.tuning.versus", str(folder)]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as child:
        try:
            while child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
                advance()
            has_ended = child.poll() is not None
        finally:
            child.kill()
    if not (folder / "result").exists():
        said = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
        return (
            records.Verdict(note=f"the comparison failed: {''.join(said) or child.returncode}") if has_ended else None
        )
    mlir, native, difference = json.loads((folder / "result").read_text())
    if difference > _MOST_DIFFERENCE.get(precision or "", _MOST_DIFFERENCE_IN_16_BITS):
        how_much = f"by {difference:.1e}" if math.isfinite(difference) else "in what is finite"
        return records.Verdict(mlir, native, note=f"the plugin's results differ {how_much}")
    return records.Verdict(mlir, native)
