"""What the commands share, so that a flag means the same in each."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import click
import openvino as ov

from ov_mlir_ext.api.core import Core, load_model
from ov_mlir_ext.api.execution import what_runs
from ov_mlir_ext.base.settings import ROUTES
from ov_mlir_ext.cli.model_files import refuse_to_overwrite
from ov_mlir_ext.cli.shapes import parse_shapes, reshape
from ov_mlir_ext.compiler.targets import TARGETS
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops

F = TypeVar("F", bound=Callable[..., Any])
NO_MATCH = "nothing in the model matches the patterns; `ov-mlir explain` says why"

model_argument = click.argument("model", type=click.Path(exists=True, dir_okay=False))
shape_option = click.option("--shape", help="As for benchmark_app: [1,128], or ids[1,?],mask[1,1..512].")
patterns_option = click.option(
    "--patterns", help="As OV_MLIR_PATTERNS: '*', or name=Op,Op;...  [default: attention alone]"
)
route_option = click.option(
    "--route", type=click.Choice(ROUTES, case_sensitive=False), help="As OV_MLIR_ROUTE.  [default: auto]"
)


def precision_option_with(default: str) -> Callable[[F], F]:
    return click.option("--precision", type=click.Choice(["f16", "bf16", "f32"]), help=f"[default: {default}]")


precision_option = precision_option_with("the model's own types")
device_option = click.option(
    "--device",
    envvar="OV_MLIR_DEVICE",
    help="GPU or GPU.N, or any OpenCL device as OV_MLIR_DEVICE spells it.  [default: the GPU, if there is one]",
)
target_option = click.option(
    "--target",
    type=click.Choice(list(TARGETS), case_sensitive=False),
    default="portable",
    envvar="OV_MLIR_TARGET",
    show_default=True,
)


def _flushed_at_the_end(context: click.Context, _: click.Parameter, file: TextIO | None) -> TextIO | None:
    """click closes a file, but leaves the last line in its own wrapper of a standard output that isn't UTF-8."""
    if file is not None and file.name == "-":
        context.call_on_close(file.flush)
    return file


json_option = click.option(
    "--json",
    "json_file",
    type=click.File("w", encoding="utf-8", lazy=True),  # opening it empties it, even if it is the model
    callback=_flushed_at_the_end,
    help="Write the report to this file, or - for standard output.",
)


def examples(*commands: str) -> str:
    return "\b\nExamples:" + "".join(f"\n  ov-mlir {command}" for command in commands)


def refuse_to_overwrite_with_reports(model: str, more: Sequence[Path] = ()) -> None:
    """Refuses if the command's --html or --json, or one of the files in `more`, would replace the model."""
    flags = context.params if (context := click.get_current_context(silent=True)) else {}
    refuse_to_overwrite(model, filter(None, [flags.get("html"), getattr(flags.get("json_file"), "name", None), *more]))


def read_model(path: str, shape: str | None) -> ov.Model:
    refuse_to_overwrite_with_reports(path)
    shapes = None if shape is None else parse_shapes(shape)
    try:
        return load_model(Core(), path, lambda model: reshape(model, shapes) if shapes else None)
    except RuntimeError as error:
        raise click.ClickException(f"{path} can't be read as a model:\n{error}") from None


def matched_ops(model: ov.Model) -> list[MLIROp]:
    if found := mlir_ops(model):
        return found
    raise click.ClickException(NO_MATCH)


def refuse_converted(model: ov.Model) -> None:
    """Refuses a model that holds MLIROps, for the commands that compare with stock OpenVINO."""
    if mlir_ops(model):
        raise click.UsageError("this model is already converted, so stock OpenVINO can't run it: give the original")


def route_of(compiled: ov.CompiledModel) -> str:
    if not (execution := what_runs(compiled)):
        raise click.ClickException(NO_MATCH if "nothing matches" in str(execution) else str(execution))
    return execution.partitions[0].route


def progress(steps: int, label: str) -> Any:
    return click.progressbar(length=steps, label=label, file=sys.stderr, hidden=not sys.stderr.isatty())


@contextmanager
def variable_set(name: str, value: str | None) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ.update({} if value is None else {name: value})
    try:
        yield
    finally:
        os.environ.pop(name, None) if before is None else os.environ.update({name: before})
