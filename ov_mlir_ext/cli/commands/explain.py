"""`ov-mlir explain`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TextIO

import click

from ov_mlir_ext.cli import options
from ov_mlir_ext.cli.model_files import models_in
from ov_mlir_ext.cli.page import page
from ov_mlir_ext.compiler.targets import TARGETS, offline_target
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import device_named
from ov_mlir_ext.rewrite.explain import explanation_of
from ov_mlir_ext.rewrite.route import RoutedModel


@click.command(
    epilog=options.examples(
        "explain model.xml --patterns '*'",
        "explain exported-folder --patterns '*'",
        "explain model.onnx --shape [1,128] --json -",
        "explain model.xml --precision f16 --device GPU --html model.html",
    )
)
@click.argument("model", type=click.Path(exists=True))
@options.shape_option
@options.patterns_option
@options.route_option
@options.json_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a page with the graph, its partitions, their MLIR and their kernels.",
)
@options.precision_option
@options.target_option
@click.option("--device", help="The page shows this device's kernels, whatever --target says.")
def explain(
    model: str,
    shape: str | None,
    patterns: str | None,
    route: str | None,
    json_file: TextIO | None,
    html: Path | None,
    precision: str | None,
    target: str,
    device: str | None,
) -> None:
    """Say which nodes convert, and why the others don't. Needs no device.

    MODEL is an IR or ONNX file, or a folder that optimum-intel exported. For a folder with several models, the JSON has
    a key for each, and each gets a page whose name ends in the model's.
    """
    models, explanations = models_in(Path(model)), {}
    pages = {name: html if len(models) == 1 else _named_after(html, name) for name in models} if html else {}
    for path in models.values():
        options.refuse_to_overwrite_with_reports(str(path), [*pages.values()])
    for name, path in models.items():
        routed = RoutedModel(options.read_model(str(path), shape), patterns, route)
        explanations[name] = explanation = explanation_of(routed)
        if html:
            found = device_named(device) if device else None
            chosen = (found.info, target_for(found)) if found else (TARGETS[target].reference, offline_target(target))
            pages[name].write_text(page(name, routed, explanation, precision, *chosen), encoding="utf-8")
            click.echo(f"wrote {pages[name]}", err=True)
        elif not json_file:
            click.echo(explanation if len(models) == 1 else f"# {name}\n\n{explanation}\n")
    if json_file:
        each = {name: json.loads(explanation.to_json()) for name, explanation in explanations.items()}
        click.echo(json.dumps(each if len(each) > 1 else each.popitem()[1], indent=1), json_file)


def _named_after(page: Path, model: str) -> Path:
    return page.with_stem("-".join([page.stem, *Path(model).with_suffix("").parts]))
