"""`ov-mlir conformance`."""

from __future__ import annotations

import json
import sys
from typing import TextIO

import click

from ov_mlir_ext.cli.options import device_option, examples, json_option, variable_set
from ov_mlir_ext.conformance.run import failure_of, variants
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device


@click.command(epilog=examples("conformance --json result.json", "conformance --op MatMul --quick"))
@click.option(
    "--op",
    "ops",
    multiple=True,
    type=click.Choice(sorted(name for name, entry in REGISTRY.items() if not entry.has_pools), case_sensitive=False),
    metavar="OP",
    help="Only this op. May be repeated.",
)
@click.option("--quick", is_flag=True, help="Two variants of each case, instead of every type.")
@device_option
@json_option
def conformance(ops: tuple[str, ...], quick: bool, device: str | None, json_file: TextIO | None) -> None:
    """Check every supported op on this device, against NumPy."""
    click.get_current_context().with_resource(variable_set("OV_MLIR_DEVICE", device))
    opened, results = default_device(), []
    chosen = [variant for variant in variants(quick=quick) if not ops or variant.case.op in ops]
    with click.progressbar(chosen, label=opened.label, file=sys.stderr, item_show_func=lambda v: v and str(v)) as bar:
        for variant in bar:
            failure = failure_of(variant)
            results.append(
                {
                    "op": variant.case.op,
                    "type": variant.type,
                    "dynamic": variant.is_dynamic,
                    "passed": not failure,
                    "failure": failure,
                }
            )
    failed = [
        (variant, result["failure"]) for variant, result in zip(chosen, results, strict=True) if result["failure"]
    ]
    if json_file:
        json.dump({"device": opened.label, "target": target_for(opened).name, "results": results}, json_file, indent=1)
    for variant, message in failed:
        click.echo(f"{variant}: {message}", err=True)
    click.echo(f"{len(results) - len(failed)} of {len(results)} cases pass", err=bool(json_file))
    sys.exit(1 if failed else 0)
