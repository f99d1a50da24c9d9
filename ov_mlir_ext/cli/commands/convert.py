"""`ov-mlir convert`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.model_files import refuse_to_overwrite
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.canonical import canonical
from ov_mlir_ext.rewrite.keep_caches import with_kept_caches
from ov_mlir_ext.rewrite.last_token import with_last_token_only
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.route import choose_route
from ov_mlir_ext.rewrite.steps.whole import Whole
from ov_mlir_ext.rewrite.transform import transform

_PRODUCTS = ("MatMul", "Convolution", "Attention", "Einsum")  # parts of the names of ops


@click.command(epilog=options.examples("convert model.onnx --patterns '*' --precision f16 -o fast.xml"))
@options.model_argument
@options.shape_option
@options.patterns_option
@options.precision_option
@options.route_option
@click.option("--last-token", is_flag=True, help="Compute a language model's logits for the last position alone.")
@click.option("-o", "--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The .xml to write.")
def convert(
    model: str,
    shape: str | None,
    patterns: str | None,
    precision: str | None,
    route: str | None,
    last_token: bool,
    out: Path,
) -> None:
    """Save a model with its matches replaced by MLIROp nodes. Needs no device.

    MODEL is an IR or ONNX file. Our Core reads the result, and so does any that was given the extension MLIROp.
    A language model that converts whole keeps its KV caches on the device, unless the route is plugin.
    A note says when the saved model will be slower than the original on the resident route, and why.
    """
    if out.suffix != ".xml":
        raise click.UsageError(f"--out must end in .xml, but is {str(out)!r}")
    refuse_to_overwrite(model, [out, out.with_suffix(".bin")])
    source, wanted = options.read_model(model, shape), settings.route(route)
    source = with_last_token_only(source) if last_token else source
    kept = None if wanted == "plugin" else with_kept_caches(source, read_patterns(patterns), precision)
    converted = kept or transform(source, patterns, precision)
    count = len(options.matched_ops(converted))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:  # so that a failure leaves an earlier result whole
        try:
            ov.save_model(converted, Path(folder, out.name), compress_to_fp16=False)
        except RuntimeError as error:
            raise click.ClickException(f"{out} can't be written:\n{error}") from None
        for path in (out.with_suffix(".bin"), out):
            os.replace(Path(folder, path.name), path)
    click.echo(f"wrote {out}, with {count} MLIROp nodes{' and its KV caches on the device' if kept else ''}")
    for cause in _why_slower(source, converted, read_patterns(patterns), precision, wanted):
        click.echo(
            f"note: on a GPU it will be slower than the original model on the resident route, since {cause}", err=True
        )


def _why_slower(
    source: ov.Model, converted: ov.Model, patterns: list[Pattern], precision: str | None, wanted: str
) -> Iterator[str]:
    """What the saved model loses against the original, if the patterns `*` would make that resident."""
    everything = read_patterns("*")
    if mlir_ops(source) or (best := choose_route(canonical(source, everything), everything, "auto")).whole is None:
        return
    if choose_route(converted, [], "auto").whole is None:
        if choose_route(canonical(source, patterns), patterns, "auto").whole is None:
            cause = "the patterns leave some nodes native; --patterns '*' takes them all"
        elif isinstance(best.whole, Whole) and not best.whole.has_one_step:
            cause = f"a file can't keep the steps that the original has, where {best.reason}"
        elif wanted == "plugin":
            cause = "--route plugin leaves its states to the plugin"
        elif source.get_sinks():
            cause = "a file can keep only KV caches on the device that grow together, and that beam_idx reorders"
        else:
            cause = "it isn't one MLIROp between the model's inputs and outputs"
        yield f"it runs inside the GPU plugin: {cause}"
    products = (node for node in source.get_ops() if any(kind in node.get_type_name() for kind in _PRODUCTS))
    if precision is None and any(node.get_output_element_type(0) == ov.Type.f32 for node in products):
        yield "it multiplies in f32, where the original gets f16; --precision f16 allows that"
