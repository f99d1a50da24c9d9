"""Times a model under each of two verdicts, such as with a partition on MLIR and native. Tuning runs this in a child.

The whole model is timed, since a native partition may fuse with its neighbours.
"""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import openvino as ov

from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.tuning.partitions import Comparison
from ov_mlir_ext.tuning.sample_inputs import as_float64, tensor_like

_SECONDS = 1
_LEAST_ROUNDS = 3


def _milliseconds(request: ov.InferRequest) -> float:
    request.reset_state()
    start = time.perf_counter()
    request.infer(share_outputs=True)
    return (time.perf_counter() - start) * 1e3


def time_both_ways(
    core_class: type[ov.Core], path: Path, comparison: Comparison, key: tuning_records.Key
) -> tuple[float, float, float]:
    """The median times by default and the other way, and the relative difference between their outputs."""
    core, requests, config = core_class(), [], comparison.config | {"MLIR_BACKGROUND": False}
    model = core.read_model(path)
    inputs = dict(enumerate(map(tensor_like, model.inputs, comparison.inputs)))
    for is_the_other in (False, True):
        tuning_records.assume(key, is_the_other)
        requests.append(core.compile_model(model, comparison.host, config).create_infer_request())
        requests[-1].set_input_tensors(inputs)
        _milliseconds(requests[-1])
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < _SECONDS * 1e3:
        rounds.append([*map(_milliseconds, requests)])
    by_default, otherwise = map(statistics.median, zip(*rounds, strict=True))
    ours, theirs = ([*map(as_float64, request.output_tensors)] for request in requests)
    return by_default, otherwise, max(map(relative_error, theirs, ours), default=0)
