"""`ov-mlir bench`."""

from __future__ import annotations

import json
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TextIO

import click
import openvino as ov

from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.sides import Sides, inputs_option, read_inputs, run_once
from ov_mlir_ext.rewrite.explain import table
from ov_mlir_ext.tuning.sample_inputs import as_float64

_LEAST_RUNS = 3


@dataclass(frozen=True)
class _KernelTime:
    kernel: str
    calls: int
    total_ms: float
    slowest_node: str


@dataclass(frozen=True)
class _Timing:
    compile_s: float
    first_run_ms: float
    latency_ms: float
    runs: int
    top_kernels: list[_KernelTime]


@click.command(
    epilog=options.examples(
        "bench model.xml --patterns '*' --precision f16 --shape [8,512]", "bench model.onnx --device GPU.1 --json -"
    )
)
@options.model_argument
@options.shape_option
@options.patterns_option
@options.precision_option
@options.device_option
@inputs_option
@click.option("--seconds", type=click.FloatRange(0), default=3, show_default=True, help="How long to run each side.")
@click.option("--top", type=click.IntRange(0), default=5, show_default=True, help="How many kernels to list.")
@options.json_option
def bench(
    model: str,
    shape: str | None,
    patterns: str | None,
    precision: str | None,
    device: str | None,
    inputs_file: str | None,
    seconds: float,
    top: int,
    json_file: TextIO | None,
) -> None:
    """Time stock OpenVINO and MLIR side by side.

    MODEL is an IR or ONNX file. The latency is the median, with host inputs and outputs, and states reset.
    """
    source, sides = options.read_model(model, shape), Sides.on(device, patterns, precision)
    options.matching_of(source, patterns)
    inputs, timings, results = read_inputs(source, inputs_file), {}, {}
    with options.progress(4, "Timing") as bar, options.variable_set("OV_MLIR_STRICT", "1"):
        for name, compile_ in (("mlir", sides.ours), ("stock", sides.stock)):
            timings[name], results[name] = _time(compile_, source, inputs, seconds, top, lambda: bar.update(1))
    error = max(map(relative_error, *([*map(as_float64, results[name])] for name in ("mlir", "stock"))), default=0.0)
    speedup = timings["stock"].latency_ms / timings["mlir"].latency_ms
    if json_file:
        found = {"device": sides.host, "speedup": speedup, "difference": error if math.isfinite(error) else None}
        json.dump(found | {name: asdict(timing) for name, timing in timings.items()}, json_file, indent=1)
    else:
        click.echo(_report(timings, sides.host))
        click.echo(f"\nMLIR is {speedup:.2f}× as fast as stock, and its results differ by {error:.1e}")


def _time(
    compile_: Callable[..., ov.CompiledModel],
    model: ov.Model,
    inputs: list[ov.Tensor],
    seconds: float,
    top: int,
    advance: Callable[[], None],
) -> tuple[_Timing, list[ov.Tensor]]:
    start = time.perf_counter()
    request = compile_(model).create_infer_request()
    compile_time, times = time.perf_counter() - start, list[float]()
    request.set_input_tensors(dict(enumerate(inputs)))
    while len(times) <= _LEAST_RUNS or sum(times[1:]) < seconds:
        request.reset_state()
        start = time.perf_counter()
        request.infer(share_outputs=True)
        times.append(time.perf_counter() - start)
    advance()
    kernels = _kernel_times(compile_(model, PERF_COUNT=True), inputs)[:top] if top else []  # profiling costs time
    advance()
    timing = _Timing(compile_time, times[0] * 1e3, statistics.median(times[1:]) * 1e3, len(times) - 1, kernels)
    return timing, request.output_tensors


def _kernel_times(compiled: ov.CompiledModel, inputs: list[ov.Tensor]) -> list[_KernelTime]:
    request, groups = run_once(compiled, inputs), defaultdict(list)
    request.reset_state()
    request.infer(inputs)
    origins = getattr(compiled, "_origins", {})
    for info in request.get_profiling_info():
        if milliseconds := info.real_time.total_seconds() * 1e3:
            is_ours = info.exec_type.startswith("mlir_")
            kernel = re.sub("__.*", "", info.exec_type) if is_ours else f"{info.node_type} ({info.exec_type})"
            groups[kernel].append((milliseconds, origins.get(info.node_name, info.node_name)))
    times = (_KernelTime(name, len(runs), sum(t for t, _ in runs), max(runs)[1]) for name, runs in groups.items())
    return sorted(times, key=lambda runs: -runs.total_ms)


def _report(timings: dict[str, _Timing], device: str) -> str:
    sides = [timings["stock"], timings["mlir"]]
    tables = [
        [
            (device, "stock", "mlir"),
            ("compile, s", *(f"{side.compile_s:.2f}" for side in sides)),
            ("first run, ms", *(f"{side.first_run_ms:.3f}" for side in sides)),
            ("latency, ms", *(f"{side.latency_ms:.3f}" for side in sides)),
        ]
    ]
    for name, side in zip(("stock", "mlir"), sides, strict=True):
        rows = [(k.kernel, str(k.calls), f"{k.total_ms:.3f}", k.slowest_node) for k in side.top_kernels]
        tables += [[(f"top kernels, {name}", "calls", "ms", "slowest at"), *rows]] if rows else []
    return "\n\n".join(map(table, tables))
