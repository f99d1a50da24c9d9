"""`ov-mlir explain`."""

from __future__ import annotations

from pathlib import Path
from typing import TextIO

import click

from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.page import page
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import device_named
from ov_mlir_ext.rewrite.explain import explain as explain_model


@click.command(
    epilog=options.examples(
        "explain model.xml --patterns '*'",
        "explain model.onnx --shape [1,128] --json -",
        "explain model.xml --precision f16 --device GPU --html model.html",
    )
)
@options.model_argument
@options.shape_option
@options.patterns_option
@options.route_option
@options.json_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a page with the graph, its partitions, their MLIR and their kernels.",
)
@options.precision_option
@options.target_option
@click.option("--device", help="The page shows this device's kernels, whatever --target says.")
def explain(
    model: str,
    shape: str | None,
    patterns: str | None,
    route: str | None,
    json_file: TextIO | None,
    html: Path | None,
    precision: str | None,
    target: str,
    device: str | None,
) -> None:
    """Say which nodes convert, and why the others don't. Needs no device.

    MODEL is an IR or ONNX file.
    """
    source = options.read_model(model, shape)
    if html:
        chosen = target_for(device_named(device)) if device else offline_target(target)
        html.write_text(page(Path(model).name, source, patterns, precision, chosen), encoding="utf-8")
        click.echo(f"wrote {html}", err=True)
    if json_file or not html:
        explanation = explain_model(source, patterns, route)
        click.echo(explanation.to_json() if json_file else explanation, json_file)
