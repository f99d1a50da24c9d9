"""`ov-mlir tune`."""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from typing import TextIO

import click

from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.sides import Sides, inputs_option, read_inputs
from ov_mlir_ext.rewrite.explain import table
from ov_mlir_ext.tuning.chains import TimedChains
from ov_mlir_ext.tuning.kernels import TunedKernel
from ov_mlir_ext.tuning.model import DEFAULT_SECONDS, TuningResult
from ov_mlir_ext.tuning.partitions import TimedPartition

_STEPS = 1000


@click.command(
    epilog=options.examples(
        "tune model.xml --patterns '*' --seconds 600", "tune dynamic.onnx --inputs typical.npz --device GPU.1"
    )
)
@options.model_argument
@options.shape_option
@options.patterns_option
@options.precision_option_with("what compile_model picks, f16 on a GPU")
@options.device_option
@inputs_option
@click.option("--seconds", type=click.FloatRange(0), default=DEFAULT_SECONDS, show_default=True, help="The budget.")
@click.option("--afresh", is_flag=True, help="Measure again what earlier runs have stored.")
@options.json_option
def tune(
    model: str,
    shape: str | None,
    patterns: str | None,
    precision: str | None,
    device: str | None,
    inputs_file: str | None,
    seconds: float,
    afresh: bool,
    json_file: TextIO | None,
) -> None:
    """Find the fastest kernels on this device, and the partitions that are faster left native.

    MODEL is an IR or ONNX file. Later compilations with the same shapes, patterns and precision use what is found.
    A second run goes on where the first ran out of time.
    """
    source, sides = options.read_model(model, shape), Sides.on(device, patterns, precision)
    config = {"MLIR_PATTERNS": patterns, "MLIR_DEVICE": sides.device}
    config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    tuner = sides.core._tuner(source, sides.host, config, read_inputs(source, inputs_file) if inputs_file else None)
    if not tuner.has_work:
        raise click.ClickException(options.NO_MATCH)
    with options.progress(_STEPS, "Tuning") as bar:
        start = time.monotonic()

        def advance() -> None:
            bar.update(min(int(_STEPS * (time.monotonic() - start) / (seconds or 1)), _STEPS) - bar.pos)

        outcome = tuner.run(seconds, advance, afresh)
        bar.update(_STEPS - bar.pos)
    if json_file:
        json.dump({"device": sides.host, "finished": tuner.is_finished, **asdict(outcome)}, json_file, indent=1)
    else:
        click.echo(_report(outcome) + "\n\nthe time ran out: run it again to go on" * (not tuner.is_finished))


def _report(outcome: TuningResult) -> str:
    tables = [
        [("kernel", "at", "calls", "tried", "default, ms", "tuned, ms", "choice"), *map(_kernel_row, outcome.kernels)],
        [("model in chains, ms", "launched singly", "choice"), *map(_chains_row, filter(None, [outcome.chains]))],
        [
            ("partition", "at", "count", "model, ms", "with it native", "choice"),
            *map(_partition_row, outcome.partitions),
        ],
    ]
    return "\n\n".join(table(rows) for rows in tables if len(rows) > 1)


def _kernel_row(kernel: TunedKernel) -> tuple[str, ...]:
    tried = f"{kernel.tried} of {kernel.candidates}" + f", {kernel.rejected} rejected" * bool(kernel.rejected)
    return (
        kernel.kind,
        kernel.node,
        str(kernel.calls),
        tried,
        f"{kernel.default_ms:.4f}",
        f"{kernel.best_ms:.4f}",
        kernel.best,
    )


def _chains_row(chains: TimedChains) -> tuple[str, ...]:
    times = ("" if ms is None else f"{ms:.3f}" for ms in (chains.chained_ms, chains.single_ms))
    return *times, ("chains" if chains.are_used else "singly") + f", since {chains.note}" * bool(chains.note)


def _partition_row(partition: TimedPartition) -> tuple[str, ...]:
    times = ("" if ms is None else f"{ms:.3f}" for ms in (partition.mlir_ms, partition.native_ms))
    choice = "native" if partition.stays_native else "MLIR" + f", since {partition.note}" * bool(partition.note)
    return partition.pattern, partition.node, str(partition.count), *times, choice
