"""The cost model's choice against the fastest candidate, in f16. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import ov_mlir_ext
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.pipeline import Variants, compile_with_variants
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.program.program import Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.tuning.trial import Trial

Case = tuple[str, tuple[int, ...]]
CASES: list[Case] = [
    ("MatMul", (4096, 4096, 4096)),
    ("MatMul", (8858, 1536, 6144)),
    ("MatMul", (1024, 1536, 1536)),
    ("MatMul", (6304, 768, 2304)),
    ("MatMul", (128, 3072, 768)),
    ("MatMul", (33, 4096, 4096)),
    ("MatMul", (777, 1000, 1208)),
    ("MatMul, GELU", (6304, 768, 3072)),
    ("MatMul, GELU", (1500, 512, 2048)),
    ("MatMul, GELU", (666, 1536, 6144)),
    ("MatMul, residual", (6304, 768, 768)),
    ("MatMul, residual", (4096, 3072, 768)),
    ("MatMul, residual", (8192, 1536, 1536)),
    ("MatMul, residual", (197, 384, 384)),
    ("attention", (2, 24, 4429, 64)),
    ("attention", (1, 24, 4608, 128)),
    ("attention", (32, 12, 197, 64)),
    ("attention", (1, 8, 1500, 64)),
    ("attention", (1, 12, 129, 64)),
    ("attention", (2, 16, 3000, 80)),
    ("masked attention", (8, 12, 512, 64)),
    ("causal attention", (2, 8, 4096, 256)),
    ("causal attention", (4, 32, 2048, 128)),
    ("causal attention", (1, 7, 999, 96)),
    ("softmax", (4099, 1000)),
    ("LayerNorm", (6304, 768)),
]


def model_of(kind: str, sizes: tuple[int, ...]) -> ov.Model:
    parameters = []

    def given(*shape: int) -> ov.Node:
        parameters.append(ops.parameter(list(shape), np.float16))
        return parameters[-1]

    if kind.startswith("MatMul"):
        m, k, n = sizes
        result = ops.matmul(given(m, k), given(n, k), False, True)
        if kind != "MatMul":
            result = ops.gelu(result + given(n), "erf") if kind.endswith("GELU") else result + given(n) + given(m, n)
    elif kind.endswith("attention"):
        shapes = [sizes] * 3 + [(sizes[0], 1, sizes[2], sizes[2])] * kind.startswith("masked")
        result = ops.scaled_dot_product_attention(*(given(*own) for own in shapes), causal=kind.startswith("causal"))
    elif kind == "softmax":
        result = ops.softmax(given(*sizes), -1)
    else:
        result = ops.mvn(given(*sizes), np.array([-1]), True, 1e-5, "inside_sqrt") * given(sizes[-1])
    return ov.Model([result], parameters)


@cache
def compiled(case: Case, target: str | None = None) -> tuple[Program, Variants]:
    (op,) = mlir_ops(ov_mlir_ext.transform(model_of(*case), "*"))
    own = choose_target(default_device().info, target) if target else target_for(default_device())
    return compile_with_variants(op.function.text, Options(own))


def candidates(case: Case) -> tuple[Program, tuple[str, ...]]:
    """The program for the device's target, and the names of `nvidia`'s candidates, which are among its own."""
    (narrow,) = compiled(case, "nvidia")[0].launches
    return compiled(case)[0], narrow.kernel.variants


def built(case: Case, variant: int) -> Launch:
    """Builds a variant in a worker. Its binary reaches the timing process through the cache."""
    (make,) = compiled(case)[1].values()
    launch = make(variant)
    default_device().try_to_build([launch.kernel], wide_index=False)
    return launch


def sweep(pool: Executor, cases: list[Case]) -> Iterator[tuple[dict[str, float], tuple[str, ...]]]:
    """Each candidate's time, the default first, and `nvidia`'s candidates."""
    found = list(pool.map(candidates, cases))
    counts = [len(program.launches[0].kernel.variants) for program, _ in found]
    jobs = [[pool.submit(built, case, n) for n in range(count)] for case, count in zip(cases, counts, strict=True)]
    launches = [[job.result() for job in own] for own in jobs]
    pool.shutdown()
    device = default_device().with_profiling()
    for case, (program, narrow), (default, *others) in zip(cases, found, launches, strict=True):
        trial, names = Trial(device, program, default, SizeValues({})), default.kernel.variants
        times = {names[0]: trial.milliseconds(default)}
        for name, launch in zip(names[1:], others, strict=True):
            ratio, rejection = trial.ratio(launch)
            times[name] = ratio * times[names[0]]
            if rejection:
                print(f"{case}: {name} is rejected: {rejection}")
        yield times, narrow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=Path, help="a file for every candidate's time, to fit the cost model to")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = list(sweep(pool, CASES))
    if arguments.times:
        arguments.times.write_text(json.dumps([[*case, own] for case, (own, _) in zip(CASES, results, strict=True)]))
    if any(math.inf in times.values() for times, _ in results):
        raise SystemExit("wrong result")
    rows, losses = [], []
    for (kind, sizes), (times, narrow) in zip(CASES, results, strict=True):
        pairs = [(times[names[0]], min(map(times.get, names))) for names in (list(times), narrow)]
        losses.append([default / best for default, best in pairs])
        cells = [text for own, best in pairs for text in (f"{own:.4f} ({own / best:.2f}×)", f"{best:.4f}")]
        rows.append([f"{kind} {'×'.join(map(str, sizes))}", *cells])
    means = [f"{statistics.geometric_mean(column):.2f}×" for column in zip(*losses, strict=True)]
    from harness import print_table  # not at the top, where each worker would import PyTorch

    header = ["kernel", "`hopper`, default", "tuned", "`nvidia`, default", "tuned"]
    print_table(header, [*rows, ["geometric mean", means[0], "", means[1], ""]])


if __name__ == "__main__":
    main()
