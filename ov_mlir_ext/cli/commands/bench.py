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
from functools import partial
from typing import TextIO

import click
import openvino as ov

from ov_mlir_ext.api.execution import summary, what_runs
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.sides import Sides, inputs_option, read_inputs, run_once, tolerance_for
from ov_mlir_ext.rewrite.explain import table
from ov_mlir_ext.tuning.sample_inputs import as_float64

_LEAST_RUNS = 3
_SIDES = {"mlir": "MLIR", "stock": "stock"}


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
@options.route_option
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
    route: str | None,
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
    options.refuse_converted(source)
    inputs, timings, requests = read_inputs(source, inputs_file), {}, {}
    with options.progress(4, "Timing") as bar, options.variable_set("OV_MLIR_STRICT", "1"):
        for name, compile_ in (("mlir", partial(sides.ours, MLIR_ROUTE=route)), ("stock", sides.stock)):
            timings[name], requests[name] = _time(compile_, source, inputs, seconds, top, lambda: bar.update(1))
            taken = options.route_of(requests["mlir"].get_compiled_model())
    difference, tolerance = _error(requests["mlir"], requests["stock"]), tolerance_for(source, precision)
    errors: dict[str, float] = {}
    if difference > tolerance:
        reference = run_once(sides.reference(source), inputs)
        errors = {name: _error(request, reference) for name, request in requests.items()}
    wrong = [name for name, error in errors.items() if error > tolerance]
    speedup = timings["stock"].latency_ms / timings["mlir"].latency_ms
    if json_file:
        found = {"device": sides.host, "route": taken, "speedup": speedup, "difference": _finite(difference)}
        found |= {"errors": {name: _finite(error) for name, error in errors.items()}, "wrong": wrong}
        json.dump(found | {name: asdict(timing) for name, timing in timings.items()}, json_file, indent=1)
        return
    click.echo(f"{sides.host}: {summary(what_runs(requests['mlir'].get_compiled_model()))}\n")
    click.echo(_report(timings, sides.host))
    click.echo(f"\nMLIR is {speedup:.2f}x as fast as stock, and its results differ by {difference:.1e}")
    if errors:
        verdict = (
            f"{_SIDES[wrong[0]]} is wrong" if len(wrong) == 1 else f"{'both are' if wrong else 'neither is'} wrong"
        )
        listed = " and ".join(f"{_SIDES[name]}'s is {error:.1e}" for name, error in errors.items())
        click.echo(f"{verdict}: against the reference in f32, the error may be {tolerance:g}; {listed}")


def _error(request: ov.InferRequest, reference: ov.InferRequest) -> float:
    actual, expected = ([*map(as_float64, side.output_tensors)] for side in (request, reference))
    return max(map(relative_error, actual, expected), default=0.0)


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _time(
    compile_: Callable[..., ov.CompiledModel],
    model: ov.Model,
    inputs: list[ov.Tensor],
    seconds: float,
    top: int,
    advance: Callable[[], None],
) -> tuple[_Timing, ov.InferRequest]:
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
    return timing, request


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
