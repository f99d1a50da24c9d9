"""Compiles a model for the route that it would take on a GPU, with no device, for `dump` and `explain --html`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.programs import Compile, compile_programs
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.gpu_plugin.compile import needs_f32_edges
from ov_mlir_ext.gpu_plugin.options import plugin_options
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.op.properties import activation_scale
from ov_mlir_ext.program.program import DeviceInfo, Program
from ov_mlir_ext.resident.describe import describe
from ov_mlir_ext.rewrite.route import RoutedModel
from ov_mlir_ext.rewrite.transform import rewrite

# A partition's functions, and what gives their programs.
Part = tuple[list[StoredFunction], Callable[[Compile], list[Program]]]


def parts_of(routed: RoutedModel, precision: str | None, device: DeviceInfo, target: Target) -> list[Part]:
    """The partitions in the order of `Explanation.partitions`, and then the ops that the model held already."""
    scale = activation_scale(routed.source)
    if routed.route.whole is not None:
        specs = describe(routed.source, routed.route.whole, precision, scale)[1].specs
        return [([x.stored for x in spec.functions], partial(compile_programs, spec, target)) for spec in specs]
    rewritten = rewrite(routed.source, routed.patterns, precision, None, scale)
    ops = {op.get_instance_id(): op for op in mlir_ops(rewritten.model)}
    is_f16 = precision == "f16" and "cl_khr_fp16" in device.extensions and not needs_f32_edges([*ops.values()], {})
    options = plugin_options(rewritten.model, target, runs_in_f16=is_f16)
    order = dict.fromkeys([*rewritten.partitions, *ops])
    return [([ops[n].function], partial(_alone, ops[n].function, options[n])) for n in order]


def _alone(function: StoredFunction, options: Options, compile_: Compile) -> list[Program]:
    return [compile_(function, options)]
