"""`ov-mlir convert`."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import click
import openvino as ov

from ov_mlir_ext.cli import options
from ov_mlir_ext.rewrite.transform import transform


@click.command(epilog=options.examples("convert model.onnx --patterns '*' --precision f16 -o fast.xml"))
@options.model_argument
@options.shape_option
@options.patterns_option
@options.precision_option
@click.option("-o", "--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The .xml to write.")
def convert(model: str, shape: str | None, patterns: str | None, precision: str | None, out: Path) -> None:
    """Save a model with its matches replaced by MLIROp nodes. Needs no device.

    MODEL is an IR or ONNX file. Our Core reads the result, and so does any that was given the extension MLIROp.
    """
    if out.suffix != ".xml":
        raise click.UsageError(f"--out must end in .xml, but is {str(out)!r}")
    if out.with_suffix(".bin").resolve() == Path(model).with_suffix(".bin").resolve() and model.endswith(".xml"):
        raise click.UsageError("--out would overwrite the model, whose nodes couldn't be recovered")
    converted = transform(options.read_model(model, shape), patterns, precision)
    count = len(options.matched_ops(converted))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:  # so that a failure leaves an earlier result whole
        try:
            ov.save_model(converted, Path(folder, out.name), compress_to_fp16=False)
        except RuntimeError as error:
            raise click.ClickException(f"{out} can't be written:\n{error}") from None
        for path in (out.with_suffix(".bin"), out):
            os.replace(Path(folder, path.name), path)
    click.echo(f"wrote {out}, with {count} MLIROp nodes")
