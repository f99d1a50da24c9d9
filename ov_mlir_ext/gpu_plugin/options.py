"""The compiler's options for the ops of a model that runs inside the GPU plugin."""

from __future__ import annotations

from dataclasses import replace

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.converters.survey import graph_of, plugins_caches
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.op.mlir_op import MLIROp


def refuse_kept_caches(op: MLIROp) -> None:
    if op.keeps_caches:
        raise ConfigError(
            "this model keeps its KV caches on the device, so it can only be run, and on a GPU only as a resident "
            "model. For anything else, convert it with `--route plugin`"
        )


def plugin_options(model: ov.Model, target: Target, runs_in_f16: bool) -> dict[int, Options]:
    """Each op's options, by its instance id. A KV cache that the plugin appends to arrives with spare room."""
    nodes, sources = graph_of(model)
    axes = {cache.concat: cache.axis for cache in plugins_caches(nodes, sources).values() if cache.axis}
    found = {}
    for op, ports in zip(nodes, sources, strict=True):
        if isinstance(op, MLIROp):
            refuse_kept_caches(op)
            appended = ((n, axes[position]) for n, (position, _) in enumerate(ports) if position in axes)
            pitched = tuple((n, axis) for n, axis in appended if op.interface.inputs[n].shape[axis].constant is None)
            options = step_options(op.hosted_spec(runs_in_f16), target)
            found[op.get_instance_id()] = replace(options, inside_plugin=True, pitched=pitched)
    return found
