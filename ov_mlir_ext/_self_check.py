"""Gives a device its target, after checking once that the target's matrix kernels are right on it."""

from __future__ import annotations

import threading
from dataclasses import replace

import numpy as np
import pyopencl as cl

from ov_mlir_ext import _settings as settings
from ov_mlir_ext._cache import cached
from ov_mlir_ext._errors import MLIRError
from ov_mlir_ext._program import Program
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.pipeline import compile_cached
from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.compiler.targets.description import Tilings
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Executable

# Ragged edges, both operand orders, a dynamic size and a row reduction: between them they use every primitive.
_PROBE = """
!x = tensor<?x83x64xf16>
!y = tensor<?x83x64xf32>
func.func @self_check(%x: !x, %w: tensor<?x64x64xf16>) -> (!y, !y, !y) {
  %c0 = arith.constant 0 : index
  %scale = arith.constant 0.125 : f32
  %batch = tensor.dim %x, %c0 : !x
  %blank = tensor.empty(%batch) : !y
  %product = linalg.batch_matmul ins(%x, %w : !x, tensor<?x64x64xf16>) outs(%blank : !y) -> !y
  %weights = linalg.softmax dimension(2) ins(%product : !y) outs(%blank : !y) -> !y
  %attended = "ov_mlir_ext.attention"(%x, %x, %x, %scale, %blank) {causal = true} : (!x, !x, !x, f32, !y) -> !y
  return %product, %weights, %attended : !y, !y, !y
}"""
_SHAPES = ((2, 83, 64), (2, 64, 64))
_TOLERANCE = 2e-3
_PASSED = "passed"

_lock = threading.Lock()
_verdicts: dict[tuple[str, Target], bool] = {}


def target_for(device: Device) -> Target:
    target = choose_target(device.info, settings.variable("OV_MLIR_TARGET"))
    while target.fallback and not _is_sound(device, target):
        target = choose_target(device.info, target.fallback)
    return target


def _is_sound(device: Device, target: Target) -> bool:
    with _lock:
        if (device.identity, target) not in _verdicts:
            verdict = cached("verdicts", (device.identity, target), lambda: _check(device, target))
            _verdicts[device.identity, target] = verdict == _PASSED
            if verdict != _PASSED:
                message = "the target %s failed its self-check on %s, so %s is used instead: %s"
                settings.log.warning(message, target.name, device.label, target.fallback, verdict)
        return _verdicts[device.identity, target]


def _one_for_each_unit(target: Target) -> list[Target]:
    """Left to choose, so small a probe would never use the wider of two matrix instructions."""
    kinds = target.matrix_tilings.attention, target.matrix_tilings.contraction
    units = dict.fromkeys(tiling.unit for tilings in kinds for tiling in tilings)
    only = (Tilings(*(tuple(own for own in tilings if own.unit == unit) for tilings in kinds)) for unit in units)
    return [replace(target, matrix_tilings=tilings) for tilings in only] or [target]


def _check(device: Device, target: Target) -> str:
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape).astype(np.float16) for shape in _SHAPES]
    reference = compile_cached(_PROBE, Options(choose_target(device.info, "portable")))
    try:
        probes = [compile_cached(_PROBE, Options(own)) for own in _one_for_each_unit(target)]
    except MLIRError as error:
        return str(error)
    device.try_to_build((launch.kernel for own in (reference, *probes) for launch in own.launches), wide_index=False)
    expected = _run(reference, device, inputs)
    try:
        results = [_run(probe, device, inputs) for probe in probes]
    except (MLIRError, cl.Error) as error:
        return str(error)
    for actual in results:
        for name, ours, theirs in zip(("MatMul", "softmax", "attention"), actual, expected, strict=True):
            difference = np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs)
            if not difference <= _TOLERANCE:
                return f"its {name} differs from portable's by {difference:.1e}"
    return _PASSED


def _run(program: Program, device: Device, inputs: list[np.ndarray]) -> list[np.ndarray]:
    executable = Executable(program, device, {})
    plan = executable.plan(_SHAPES)
    # Scratch memory may still hold the other target's results, which would hide a kernel that writes nothing.
    results = [np.full(shape, np.nan, np.float32) for shape in plan.output_shapes]
    buffers = [device.upload(result.reshape(-1).view(np.uint8)) for result in results]
    events = executable.run(plan, [array.reshape(-1).view(np.uint8) for array in inputs], buffers)
    for result, buffer in zip(results, buffers, strict=True):
        cl.enqueue_copy(device.queue, result, buffer, wait_for=events[-1:])
    return results
