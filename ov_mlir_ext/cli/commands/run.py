"""`ov-mlir run`."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import click

from ov_mlir_ext.api import report
from ov_mlir_ext.base.settings import REPORT_FILE_VARIABLE
from ov_mlir_ext.cli.options import examples, patterns_option, route_option
from ov_mlir_ext.rewrite.matching import read_patterns

_SIGNALLED = 128  # plus the signal's number, as in a shell


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "run chat.py --device GPU", "run --patterns '*' -m my.server", "run benchmark_app -m model.xml -d GPU"
    ),
)
@patterns_option
@route_option
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(patterns: str | None, route: str | None, is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run an unmodified Python program with MLIR on.

    PROGRAM is a script, a module, or a console script. Its child processes are covered too. Afterwards, standard error
    gets what ran on MLIR, or why nothing did. The exit status is the program's.
    """
    read_patterns(patterns)
    command = [sys.executable, "-m", program] if is_module else _command_for(program)
    folders = [str(Path(__file__).parent.with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    environment |= {} if patterns is None else {"OV_MLIR_PATTERNS": patterns}
    environment |= {} if route is None else {"OV_MLIR_ROUTE": route}
    with tempfile.TemporaryDirectory(prefix="ov-mlir-") as folder:
        (noted := Path(folder, "report")).touch()
        status = _wait_for(
            subprocess.Popen([*command, *arguments], env=environment | {REPORT_FILE_VARIABLE: str(noted)})
        )
        click.echo(report.summary(noted.read_text(encoding="utf-8").splitlines()), err=True)
    sys.exit(status if status >= 0 else _SIGNALLED - status)


def _command_for(program: str) -> list[str]:
    if os.path.isfile(program):
        return [sys.executable, program]
    if script := shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program):
        return [script]
    raise click.UsageError(f"{program!r} is neither a file nor a command; for a module, write -m {program}")


def _wait_for(child: subprocess.Popen[bytes]) -> int:
    """Waits for the program's exit status. The terminal sends Ctrl-C to the program too, which decides what happens."""
    handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: child.terminate()}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        return child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
