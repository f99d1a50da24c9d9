"""`ov-mlir dump`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ov_mlir_ext._core import Core, load_model
from ov_mlir_ext._evaluate import constant_inputs
from ov_mlir_ext._op import MLIROp
from ov_mlir_ext._program import Kernel
from ov_mlir_ext._transform import transform
from ov_mlir_ext.compiler.targets import TARGETS, offline_target


@click.command(
    epilog="\b\nExample:\n  ov-mlir dump model.xml --patterns '*' --precision f16 --target xe2 --out kernels"
)
@click.argument("model", type=click.Path(exists=True, dir_okay=False))
@click.option("--patterns", help="As OV_MLIR_PATTERNS: '*', or name=Op,Op;...  [default: attention alone]")
@click.option("--precision", type=click.Choice(["f16", "f32"]), help="[default: the model's own types]")
@click.option(
    "--target",
    type=click.Choice(list(TARGETS), case_sensitive=False),
    default="portable",
    envvar="OV_MLIR_TARGET",
    show_default=True,
)
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder to write into."
)
def dump(model: str, patterns: str | None, precision: str | None, target: str, out: Path) -> None:
    """Write a model's MLIR and kernels. Needs no device.

    MODEL is an IR or ONNX file. Each distinct kernel becomes NAME.cl, with its build options in NAME.options.
    Each MLIROp gets a subfolder with the MLIR of every stage.
    """
    try:
        loaded = load_model(Core(), model)
    except RuntimeError as error:
        raise click.ClickException(f"{model} can't be read as a model:\n{error}") from None
    ops = [node for node in transform(loaded, patterns, precision).get_ordered_ops() if isinstance(node, MLIROp)]
    if not ops:
        raise click.ClickException("nothing in the model matches the patterns; ov_mlir_ext.explain says why")
    kernels: dict[Kernel, None] = {}
    with click.progressbar(ops, label="Compiling", file=sys.stderr) as bar:
        for op in bar:
            program = op._stored.compile(offline_target(target), frozenset(constant_inputs(op)), dump_folder=out)
            kernels |= dict.fromkeys(launch.kernel for launch in (*program.setup, *program.launches))
    for number, kernel in enumerate(kernels):
        (out / f"{kernel.kind}_{number}.cl").write_text(kernel.source, encoding="utf-8")
        (out / f"{kernel.kind}_{number}.options").write_text(kernel.options + "\n", encoding="utf-8")
    click.echo(f"wrote {len(kernels)} kernels of {len(ops)} MLIROp nodes to {out}")
