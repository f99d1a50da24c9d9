"""`ov-mlir check`."""

from __future__ import annotations

import json
import math
import sys
from dataclasses import asdict, dataclass
from typing import TextIO

import click
import openvino as ov

from ov_mlir_ext.api.execution import summary, what_runs
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.sides import Sides, inputs_option, read_inputs, run_once, tolerance_for
from ov_mlir_ext.rewrite.explain import table
from ov_mlir_ext.rewrite.matching import match, read_patterns
from ov_mlir_ext.tuning.sample_inputs import as_float64

_Place = tuple[int, tuple[int | None, str | None, str]]  # an output's number, and its partition, pattern and node


@dataclass(frozen=True)
class _Compared:
    """A partition's result, or with no `partition`, an output of the model. `error` is None where it is infinite."""

    partition: int | None
    pattern: str | None
    node: str
    error: float | None
    passed: bool

    @property
    def place(self) -> str:
        return "output" if self.partition is None else f"partition {self.partition} ({self.pattern})"


@click.command(
    epilog=options.examples(
        "check model.xml --patterns '*' --precision f16", "check model.onnx --inputs batch.npz --device GPU.1 --json -"
    )
)
@options.model_argument
@options.shape_option
@options.patterns_option
@options.route_option
@options.precision_option
@options.device_option
@inputs_option
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The largest relative L2 error.  [default: 1e-4 if all is f32, 8e-2 with --precision bf16, else 1e-2]",
)
@options.json_option
def check(
    model: str,
    shape: str | None,
    patterns: str | None,
    route: str | None,
    precision: str | None,
    device: str | None,
    inputs_file: str | None,
    tolerance: float | None,
    json_file: TextIO | None,
) -> None:
    """Compare results with stock OpenVINO's, in f32 on the CPU.

    MODEL is an IR or ONNX file. The exit status is 1 if anything differs, and the first such partition is named.
    """
    source, sides = options.read_model(model, shape), Sides.on(device, patterns, precision)
    options.refuse_converted(source)
    inputs = read_inputs(source, inputs_file)
    tolerance = tolerance_for(source, precision) if tolerance is None else tolerance
    with options.progress(2, "Running") as bar, options.variable_set("OV_MLIR_STRICT", "1"):
        compiled = sides.ours(source, MLIR_ROUTE=route)
        taken, reason = options.route_of(compiled), summary(what_runs(compiled))
        places = _outputs_of(source)
        actual = [*run_once(compiled, inputs).output_tensors]
        if taken != "resident":  # a resident model is one partition. More outputs also change what a plugin fuses.
            places[:0] = _expose_partitions(source, patterns)
            actual += run_once(sides.ours(source, MLIR_ROUTE="plugin"), inputs).output_tensors[len(actual) :]
        bar.update(1)
        expected = run_once(sides.reference(source), inputs).output_tensors
        bar.update(1)
    errors = ((relative_error(as_float64(actual[n]), as_float64(expected[n])), place) for n, place in places)
    compared = [_Compared(*place, e if math.isfinite(e) else None, e <= tolerance) for e, place in errors]
    first = next((result for result in compared if not result.passed), None)
    if json_file:
        found = {
            "device": sides.host,
            "route": taken,
            "tolerance": tolerance,
            "first_difference": first and asdict(first),
        }
        json.dump({**found, "passed": not first, "compared": [*map(asdict, compared)]}, json_file, indent=1)
    else:
        rows = ((c.place, c.node, "infinite" if c.error is None else f"{c.error:.1e}") for c in compared)
        click.echo(f"{sides.host}: {reason}\n")
        click.echo(table([("result of", "node", "relative error"), *rows]) + "\n")
        verdict = f"{first.place} is the first to differ, at {first.node!r}," if first else "nothing differs"
        click.echo(f"{verdict} by more than {tolerance:g}")
    sys.exit(1 if first else 0)


def _outputs_of(model: ov.Model) -> list[_Place]:
    return [(n, (None, None, min(port.get_names(), default=f"number {n}"))) for n, port in enumerate(model.outputs)]


def _expose_partitions(model: ov.Model, patterns: str | None) -> list[_Place]:
    """Makes each partition's results outputs, and returns those in the order of the graph."""
    matching, places = match(model, read_patterns(patterns)), list[_Place]()
    for port, number in sorted((port, n) for n, ports in enumerate(matching.results) for port in ports):
        output = matching.survey.output(port)
        places.append(
            (len(model.outputs), (number, matching.partitions[number].name, output.get_node().get_friendly_name()))
        )
        # Some devices can't have outputs narrower than f32.
        exposed = ov.opset13.convert(output, ov.Type.f32) if output.get_element_type().is_real() else output
        model.add_results([ov.opset13.result(exposed)])
    return places
