"""Finds the partitions that the plugin runs faster itself. Equal ones are decided together."""

from __future__ import annotations

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov

from ov_mlir_ext.base.child import Child, ChildError, ChildTimeoutError
from ov_mlir_ext.base.settings import REPORT_FILE_VARIABLE
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.self_check import likely_target
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import Key, Verdict
from ov_mlir_ext.gpu_plugin.compile import options_inside
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.properties import Config, is_gpu
from ov_mlir_ext.runtime.device import Device

_MOST_DIFFERENCE = {"f32": 1e-3, "bf16": 1e-1}  # of a whole model's outputs, by precision
_MOST_DIFFERENCE_IN_16_BITS = 2e-2


@dataclass(frozen=True)
class Comparison:
    """How to compile and feed the model that is timed with a kind of partition on MLIR, and with it native."""

    host: str
    config: Config
    inputs: list[np.ndarray]


# Takes a saved model, and the partition's key. Gives the two times in ms, and the difference of the outputs.
TimeBothWays = Callable[[Path, Comparison, Key], tuple[float, float, float]]


@dataclass(frozen=True)
class TimedPartition:
    """The verdict on one kind of partition.

    The times are the whole model's. `note` says why there are none, or why they don't decide.
    """

    pattern: str
    node: str
    count: int
    mlir_ms: float | None
    native_ms: float | None
    stays_native: bool
    note: str


def options_of_ops(model: ov.Model, host: str, device: Device, runs_in_f16: bool, config: Config) -> dict[int, Options]:
    """The options that each op is compiled with under the OpenVINO device `host`, by the op's instance id."""
    if is_gpu(host):
        return options_inside(model, device, runs_in_f16, config)
    return {op.get_instance_id(): step_options(op.hosted_spec(), likely_target(device)) for op in mlir_ops(model)}


def ops_faster_native(model: ov.Model, host: str, device: Device, runs_in_f16: bool, config: Config) -> list[MLIROp]:
    options, family = options_of_ops(model, host, device, runs_in_f16, config), "GPU" if is_gpu(host) else host
    verdicts = (
        (op, tuning_records.verdict_on(device, family, op.function, options[op.get_instance_id()]))
        for op in mlir_ops(model)
    )
    return [op for op, verdict in verdicts if verdict is not None and verdict.prefers_the_other]


@contextmanager
def deciding(
    model: ov.Model, comparison: Comparison, time_both_ways: TimeBothWays, deadline: float, advance: Callable[[], None]
) -> Iterator[Callable[[str | None, Key], Verdict | None]]:
    """A function that gives the verdict for a precision and a key, or None once the time has run out."""

    def decide(precision: str | None, key: Key) -> Verdict | None:
        if time.monotonic() >= deadline:
            return None
        if not path.exists():
            ov.save_model(model, path, compress_to_fp16=False)
        return _decide(partial(time_both_ways, path, comparison, key), precision, deadline, advance)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.xml")
        yield decide


def time_partitions(
    functions: Sequence[tuple[StoredFunction, Options]],
    device: Device,
    host: str,
    decide: Callable[[str | None, Key], Verdict | None],
    afresh: bool,
) -> list[TimedPartition]:
    groups: dict[Key, list[tuple[StoredFunction, Options]]] = defaultdict(list)
    for function, options in functions:
        groups[tuning_records.partition_key(device, host, function)].append((function, options))
    found = []
    for key, alike in sorted(groups.items(), key=lambda group: -sum(len(f.node_names) for f, _ in group[1])):
        first, options = alike[0]
        known = partial(tuning_records.verdict_on, device, host, first, options)
        verdict = None if afresh else known()
        if verdict is None and (verdict := decide(first.precision, key)):
            tuning_records.keep_verdict(device, host, first, options, verdict)
        verdict = verdict or known() or Verdict(note="the time ran out")
        place = (first.interface.name, "".join(first.node_names[-1:]), len(alike))
        found.append(
            TimedPartition(*place, verdict.default_ms, verdict.other_ms, verdict.prefers_the_other, verdict.note)
        )
    return found


def _decide(
    measure: Callable[[], tuple[float, float, float]],
    precision: str | None,
    deadline: float,
    advance: Callable[[], None],
) -> Verdict | None:
    """Times the model both ways, and gives the verdict, or None if the time runs out.

    It takes a child process, since a slow build can't be interrupted, and a fault in one of the plugin's kernels would
    ruin our OpenCL context.
    """
    child = Child({REPORT_FILE_VARIABLE: ""})
    try:
        mlir, native, difference = child.call(measure, seconds=deadline - time.monotonic(), tick=advance)
    except ChildTimeoutError:
        return None
    except ChildError as error:
        return Verdict(note=f"the comparison failed: {error}")
    finally:
        child.stop()
    if difference > _MOST_DIFFERENCE.get(precision or "", _MOST_DIFFERENCE_IN_16_BITS):
        how_much = f"by {difference:.1e}" if math.isfinite(difference) else "in what is finite"
        return Verdict(mlir, native, note=f"the plugin's results differ {how_much}")
    return Verdict(mlir, native)
