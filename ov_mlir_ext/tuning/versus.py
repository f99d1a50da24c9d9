"""Times a model with one kind of partition on MLIR, and with it native. This is a process's whole work.

The whole model is timed, since a native partition may fuse with its neighbours. A fault in a plugin's kernel would
ruin the context for the rest of a process, and a slow build can't be interrupted.
"""

from __future__ import annotations

import json
import pickle
import statistics
import sys
import time
from pathlib import Path

import openvino as ov

from ov_mlir_ext._core import Core
from ov_mlir_ext._difference import relative_error
from ov_mlir_ext._sample_inputs import as_float64, tensor_like
from ov_mlir_ext.tuning import records
from ov_mlir_ext.tuning.partitions import Contest

_SECONDS = 1
_LEAST_ROUNDS = 3


def _milliseconds(request: ov.InferRequest) -> float:
    request.reset_state()
    start = time.perf_counter()
    request.infer(share_outputs=True)
    return (time.perf_counter() - start) * 1e3


def main(folder: Path) -> None:
    contest: Contest = pickle.loads((folder / "contest").read_bytes())
    core, requests = Core(), []
    model = core.read_model(folder / "model.xml")
    inputs = dict(enumerate(map(tensor_like, model.inputs, contest.inputs)))
    for is_native in (False, True):
        records.assume(contest.key, is_native)
        requests.append(core.compile_model(model, contest.host, contest.config).create_infer_request())
        requests[-1].set_input_tensors(inputs)
        _milliseconds(requests[-1])
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < _SECONDS * 1e3:
        rounds.append([*map(_milliseconds, requests)])
    ours, native = ([*map(as_float64, request.output_tensors)] for request in requests)
    found = [*map(statistics.median, zip(*rounds, strict=True)), max(map(relative_error, native, ours), default=0)]
    (folder / "result").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
