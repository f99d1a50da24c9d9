"""How matching and rewriting grow with the graph, beside OpenVINO's own clone of it. Needs no device."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import ov_mlir_ext

BLOCKS_A_PARTITION = 10


def residual_chain(nodes: int) -> ov.Model:
    """A chain of blocks of five ops. In every tenth, one op is native and has a skip connection around it."""
    x = parameter = ops.parameter([-1, 16], np.float32)
    for block in range(nodes // 5):
        inner = ops.tanh(ops.multiply(x, ops.sigmoid(x)))
        x = ops.add(x, ops.relu(inner) if (block + 1) % BLOCKS_A_PARTITION else ops.grn(inner, 1))
    return ov.Model([x], [parameter])


def seconds(function: Callable[[], object]) -> str:
    started = time.process_time()
    function()
    return f"{time.process_time() - started:.2f}"


def main() -> None:
    print("| nodes | partitions | clone | explain `*` | explain, named | transform `*` |\n" + "| --- " * 6 + "|")
    for nodes in (2_000, 20_000):
        model, expected = residual_chain(nodes), nodes // 5 // BLOCKS_A_PARTITION + 1
        if len(ov_mlir_ext.explain(model, "*").partitions) != expected:
            raise SystemExit("wrong number of partitions")
        explain = partial(ov_mlir_ext.explain, model)
        jobs = [
            model.clone,
            partial(explain, "*"),
            partial(explain, "a=Sigmoid,Multiply,Tanh"),
            partial(ov_mlir_ext.transform, model, "*"),
        ]
        print(f"| {nodes:,} | {expected} | {' | '.join(map(seconds, jobs))} |")


if __name__ == "__main__":
    main()
