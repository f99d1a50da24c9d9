"""Tunes a model: first its kernels, and then which partitions are worth taking from the plugin."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.gpu_plugin.compile import needs_f32_edges
from ov_mlir_ext.gpu_plugin.lower import Lowering
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.evaluate import hosted_options
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.ports import static_shape
from ov_mlir_ext.op.properties import Config, is_gpu
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.transform import rewrite
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Shapes
from ov_mlir_ext.tuning.kernels import Call, TunedKernel, all_are_tuned, tune_kernels
from ov_mlir_ext.tuning.partitions import Comparison, TimeBothWays, TimedPartition, time_partitions
from ov_mlir_ext.tuning.sample_inputs import array_of, sample_inputs

DEFAULT_SECONDS = 120
_SHARE_FOR_KERNELS = 0.6
_PASSED_ON = (
    "INFERENCE_PRECISION_HINT",
    "EXECUTION_MODE_HINT",
    "ACTIVATIONS_SCALE_FACTOR",
    "MLIR_PATTERNS",
    "MLIR_DEVICE",
    "CONFIG_FILE",
)


@dataclass(frozen=True)
class Outcome:
    kernels: list[TunedKernel]
    partitions: list[TimedPartition]


class Tuner:
    """For `model` as the OpenVINO device `host` would compile it. A dynamic model needs `inputs`."""

    def __init__(
        self,
        model: ov.Model,
        host: str,
        device: Device,
        config: Config,
        runs_in_f16: bool,
        time_both_ways: TimeBothWays,
        inputs: Sequence[ov.Tensor] | None = None,
    ) -> None:
        if inputs is None and any(port.get_partial_shape().is_dynamic for port in model.inputs):
            raise ConfigError("a dynamic model is tuned at the shapes of real inputs: use `ov-mlir tune --inputs`")
        self._model, self._host, self._device, self._inputs = model, host, device, inputs
        self._time_both_ways = time_both_ways
        self._config = {key: properties.text(config[key]) for key in _PASSED_ON if config.get(key) is not None}
        patterns, precision = read_patterns(config.get("MLIR_PATTERNS")), properties.precision(config, is_gpu(host))
        result = rewrite(model, patterns, precision, None, properties.activation_scale(model, config))
        rewritten, partitions = result.model, result.partitions
        ops = mlir_ops(rewritten)
        if is_gpu(host):
            lowering = Lowering(rewritten, device, runs_in_f16 and not needs_f32_edges(ops, config))
            ops, options = (
                [each.node for each in lowering.ops.values()],
                [each.options for each in lowering.ops.values()],
            )
        else:
            options = [hosted_options(op, op._stored, target_for(device)) for op in ops]
        if inputs is not None:
            rewritten.reshape({n: ov.PartialShape(tensor.get_shape()) for n, tensor in enumerate(inputs)})
        pairs = zip(ops, options, strict=True)
        self._calls = [
            Call(op._stored, each, shapes) for op, each in pairs if (shapes := _input_shapes(op)) is not None
        ]
        self._matched = [op._stored for op in ops if op.get_instance_id() in partitions]
        self.has_work = bool(ops)

    @property
    def is_finished(self) -> bool:
        host = "GPU" if is_gpu(self._host) else self._host
        verdicts = (tuning_records.verdict_on(self._device, host, function) for function in self._matched)
        return all(verdicts) and all_are_tuned(self._device, self._calls)

    def run(self, seconds: float, advance: Callable[[], None] = lambda: None, afresh: bool = False) -> Outcome:
        start, share = time.monotonic(), _SHARE_FOR_KERNELS if self._matched else 1
        kernels = tune_kernels(self._device, self._calls, start + seconds * share, advance, afresh)
        arrays = [array_of(tensor).copy() for tensor in self._inputs or sample_inputs(self._model)]
        comparison = Comparison(self._host, self._config | {"GPU_ENABLE_MLIR": True, "MLIR_TUNE": False}, arrays)
        is_stale = afresh or any(kernel.has_changed for kernel in kernels)
        partitions = time_partitions(
            self._model,
            self._matched,
            self._device,
            comparison,
            self._time_both_ways,
            start + seconds,
            advance,
            is_stale,
        )
        return Outcome(kernels, partitions)


def _input_shapes(op: MLIROp) -> Shapes | None:
    """None where they depend on a state, or on data."""
    shapes = [port.get_partial_shape() for port in op.inputs()]
    if any(shape.is_dynamic for shape in shapes):
        return None
    pairs = zip(op._stored.interface.inputs, shapes, strict=True)
    return tuple(static_shape(port) if port.packed else tuple(shape.to_shape()) for port, shape in pairs)
