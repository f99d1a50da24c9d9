"""`ov-mlir dump`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.offline import parts_of
from ov_mlir_ext.compiler.targets import TARGETS, offline_target
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.rewrite.route import RoutedModel


@click.command(epilog=options.examples("dump model.xml --patterns '*' --precision f16 --target xe2 --out kernels"))
@options.model_argument
@options.shape_option
@options.patterns_option
@options.route_option
@options.precision_option
@options.target_option
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder to write into."
)
def dump(
    model: str,
    shape: str | None,
    patterns: str | None,
    route: str | None,
    precision: str | None,
    target: str,
    out: Path,
) -> None:
    """Write the MLIR and the kernels of the route that a model takes on a GPU. Needs no device.

    MODEL is an IR or ONNX file. Each distinct kernel becomes NAME.cl, with its build options in NAME.options.
    Each function gets a subfolder with the MLIR of every stage, and the fusions that were refused.
    """
    routed = RoutedModel(options.read_model(model, shape), patterns, route)
    if not (parts := parts_of(routed, precision, TARGETS[target].reference, offline_target(target))):
        raise click.ClickException(options.NO_MATCH)
    kernels: dict[Kernel, None] = {}
    with click.progressbar(parts, label="Compiling", file=sys.stderr) as bar:
        for _, programs in bar:
            for program in programs(lambda function, own: function.compile_with(own, out)):
                kernels |= dict.fromkeys(launch.kernel for launch in (*program.setup, *program.launches))
    for number, kernel in enumerate(kernels):
        (out / f"{kernel.kind}_{number}.cl").write_text(kernel.source, encoding="utf-8")
        (out / f"{kernel.kind}_{number}.options").write_text(kernel.options + "\n", encoding="utf-8")
    click.echo(f"wrote {len(kernels)} kernels of {len(parts)} MLIROp nodes to {out}, for the {routed.route.name} route")
