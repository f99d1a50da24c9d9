"""What the commands share, so that a flag means the same in each."""

from __future__ import annotations

import click
import openvino as ov

from ov_mlir_ext._core import Core, load_model
from ov_mlir_ext._op import MLIROp
from ov_mlir_ext.cli.shapes import parse_shapes, reshape

model_argument = click.argument("model", type=click.Path(exists=True, dir_okay=False))
shape_option = click.option("--shape", help="As for benchmark_app: [1,128], or ids[1,?],mask[1,1..512].")
patterns_option = click.option(
    "--patterns", help="As OV_MLIR_PATTERNS: '*', or name=Op,Op;...  [default: attention alone]"
)
precision_option = click.option(
    "--precision", type=click.Choice(["f16", "f32"]), help="[default: the model's own types]"
)
json_option = click.option(
    "--json",
    "json_file",
    type=click.File("w", encoding="utf-8", lazy=False),
    help="Write the report to this file, or - for standard output.",
)


def examples(*commands: str) -> str:
    return "\b\nExamples:" + "".join(f"\n  ov-mlir {command}" for command in commands)


def read_model(path: str, shape: str | None) -> ov.Model:
    shapes = None if shape is None else parse_shapes(shape)
    try:
        model = load_model(Core(), path)
    except RuntimeError as error:
        raise click.ClickException(f"{path} can't be read as a model:\n{error}") from None
    if shapes:
        reshape(model, shapes)
    return model


def matched_ops(model: ov.Model) -> list[MLIROp]:
    if found := [node for node in model.get_ordered_ops() if isinstance(node, MLIROp)]:
        return found
    raise click.ClickException("nothing in the model matches the patterns; `ov-mlir explain` says why")
