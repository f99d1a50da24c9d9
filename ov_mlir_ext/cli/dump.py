"""`ov-mlir dump`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ov_mlir_ext.cli import options
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.program.program import Kernel
from ov_mlir_ext.rewrite.transform import transform


@click.command(epilog=options.examples("dump model.xml --patterns '*' --precision f16 --target xe2 --out kernels"))
@options.model_argument
@options.shape_option
@options.patterns_option
@options.precision_option
@options.target_option
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder to write into."
)
def dump(model: str, shape: str | None, patterns: str | None, precision: str | None, target: str, out: Path) -> None:
    """Write a model's MLIR and kernels. Needs no device.

    MODEL is an IR or ONNX file. Each distinct kernel becomes NAME.cl, with its build options in NAME.options.
    Each MLIROp gets a subfolder with the MLIR of every stage.
    """
    ops = options.matched_ops(transform(options.read_model(model, shape), patterns, precision))
    kernels: dict[Kernel, None] = {}
    with click.progressbar(ops, label="Compiling", file=sys.stderr) as bar:
        for op in bar:
            weights = [n for n, _, _ in op._stored.kept.weights] if op._stored.kept else constant_inputs(op)
            program = op._stored.compile(offline_target(target), frozenset(weights), dump_folder=out)
            kernels |= dict.fromkeys(launch.kernel for launch in (*program.setup, *program.launches))
    for number, kernel in enumerate(kernels):
        (out / f"{kernel.kind}_{number}.cl").write_text(kernel.source, encoding="utf-8")
        (out / f"{kernel.kind}_{number}.options").write_text(kernel.options + "\n", encoding="utf-8")
    click.echo(f"wrote {len(kernels)} kernels of {len(ops)} MLIROp nodes to {out}")
