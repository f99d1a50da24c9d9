"""`ov-mlir explain`."""

from __future__ import annotations

from typing import TextIO

import click

from ov_mlir_ext import _explain
from ov_mlir_ext.cli import options


@click.command(
    epilog=options.examples("explain model.xml --patterns '*'", "explain model.onnx --shape [1,128] --json -")
)
@options.model_argument
@options.shape_option
@options.patterns_option
@options.json_option
def explain(model: str, shape: str | None, patterns: str | None, json_file: TextIO | None) -> None:
    """Say which nodes convert, and why the others don't. Needs no device.

    MODEL is an IR or ONNX file.
    """
    explanation = _explain.explain(options.read_model(model, shape), patterns)
    click.echo(explanation.to_json() if json_file else explanation, json_file)
