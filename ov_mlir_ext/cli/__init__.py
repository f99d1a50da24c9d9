"""The `ov-mlir` command. Its flags are public; this package isn't."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

from ov_mlir_ext.base import progress
from ov_mlir_ext.base.errors import ConfigError, MLIRError
from ov_mlir_ext.cli.commands.bench import bench
from ov_mlir_ext.cli.commands.check import check
from ov_mlir_ext.cli.commands.conformance import conformance
from ov_mlir_ext.cli.commands.convert import convert
from ov_mlir_ext.cli.commands.doctor import doctor
from ov_mlir_ext.cli.commands.dump import dump
from ov_mlir_ext.cli.commands.explain import explain
from ov_mlir_ext.cli.commands.report import report
from ov_mlir_ext.cli.commands.run import run
from ov_mlir_ext.cli.commands.tune import tune
from ov_mlir_ext.cli.options import examples


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """On Windows, click would turn the pattern `*` into the names of files."""
        return super().main(*args, windows_expand_args=False, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise click.UsageError(str(error)) from None
        except (click.exceptions.Exit, click.Abort):  # these are RuntimeErrors too
            raise
        except (MLIRError, OSError, RuntimeError) as error:  # the last is how OpenVINO reports everything
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[run, doctor, report, explain, convert, check, bench, tune, dump, conformance],
    epilog=examples("doctor", "run --patterns '*' my_program.py", "bench model.xml --patterns '*' --precision f16"),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ov-mlir-ext")
@click.pass_context
def main(context: click.Context) -> None:
    """Compile OpenVINO models through MLIR into OpenCL kernels.

    The exit status is 0 on success, 1 on a failure, and 2 on wrong usage.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's code page may lack a letter of a node's name
        sys.stdout.reconfigure(errors="backslashreplace")
    context.with_resource(progress.also_when_piped())
