"""Tunes a model: first its kernels, then its chains, and then which partitions are worth taking from the plugin."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.spec import BoundFunction, ModelSpec
from ov_mlir_ext.engine.steps.outline import DeviceStep, Outline
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import CHAINS
from ov_mlir_ext.gpu_plugin.compile import precision_inside
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.ports import static_shape
from ov_mlir_ext.op.properties import Config, is_gpu
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.resident.compile import describe_as_configured
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.route import choose_route, patterns_for
from ov_mlir_ext.rewrite.steps.whole import Whole
from ov_mlir_ext.rewrite.transform import rewrite
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning.chains import TimedChains, may_chain, time_chains
from ov_mlir_ext.tuning.kernels import TunedKernel, Workload, all_are_tuned, tune_kernels
from ov_mlir_ext.tuning.partitions import (
    Comparison,
    TimeBothWays,
    TimedPartition,
    deciding,
    options_of_ops,
    time_partitions,
)
from ov_mlir_ext.tuning.sample_inputs import array_of, sample_inputs

DEFAULT_SECONDS = 120
_SHARE_FOR_KERNELS = 0.6
_PASSED_ON = (
    "INFERENCE_PRECISION_HINT",
    "EXECUTION_MODE_HINT",
    "ACTIVATIONS_SCALE_FACTOR",
    "KV_CACHE_PRECISION",
    "MLIR_PATTERNS",
    "MLIR_ROUTE",
    "MLIR_DEVICE",
    "CONFIG_FILE",
)


@dataclass(frozen=True)
class TuningResult:
    kernels: list[TunedKernel]
    partitions: list[TimedPartition]
    chains: TimedChains | None


class Tuner:
    """Tunes `model` as the OpenVINO device `host` would compile it. A dynamic model needs `inputs`."""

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
        self._time_both_ways, self._family = time_both_ways, "GPU" if is_gpu(host) else host
        self._chained: tuple[StoredFunction, Options] | None = None
        self._config = {key: properties.text(config[key]) for key in _PASSED_ON if config.get(key) is not None}
        target = target_for(device)  # tuning may try any feature
        wanted = properties.route(config) if is_gpu(host) else "plugin"
        patterns = patterns_for(wanted, config.get("MLIR_PATTERNS"), model)
        if (whole := choose_route(model, patterns, wanted).whole) is None:
            self._take_partitions(read_patterns(config.get("MLIR_PATTERNS")), config, runs_in_f16)
            return
        outline, description = describe_as_configured(model, whole, config)
        shapes = [tuple(port.get_shape()) for port in inputs or model.inputs]
        called = [*_with_known_shapes(outline, description.specs, shapes)]
        self._calls = [Workload(spec.step.stored, step_options(spec, target), own) for spec, own in called]
        self._matched = []
        if len(outline.steps) == 1:
            step, options = called[0][0].step.stored, step_options(called[0][0], target)
            self._matched = [(step, options)] if wanted == "auto" and isinstance(whole, Whole) else []
            self._chained = (step, options) if may_chain(device, step, options) else None
        self.has_work = True

    def _take_partitions(self, patterns: list[Pattern], config: Config, runs_in_f16: bool) -> None:
        model, host, device, inputs = self._model, self._host, self._device, self._inputs
        scale = properties.activation_scale(model, config)
        precision = (
            precision_inside(config, device, runs_in_f16, scale)
            if is_gpu(host)
            else properties.precision(config, False)
        )
        result = rewrite(model, patterns, precision, None, scale)
        rewritten, partitions = result.model, result.partitions
        ops, options = mlir_ops(rewritten), options_of_ops(rewritten, host, device, runs_in_f16, config)
        if inputs is not None:
            rewritten.reshape({n: ov.PartialShape(tensor.get_shape()) for n, tensor in enumerate(inputs)})
        pairs = [(op, options[op.get_instance_id()]) for op in ops]
        self._calls = [
            Workload(op.function, own, shapes) for op, own in pairs if (shapes := _input_shapes(op)) is not None
        ]
        self._matched = [(op.function, own) for op, own in pairs if op.get_instance_id() in partitions]
        self.has_work = bool(ops)

    @property
    def is_finished(self) -> bool:
        verdicts = [tuning_records.verdict_on(self._device, self._family, *matched) for matched in self._matched]
        verdicts += [tuning_records.verdict_on(self._device, CHAINS, *self._chained)] if self._chained else []
        return all(verdicts) and all_are_tuned(self._device, self._calls)

    def run(self, seconds: float, advance: Callable[[], None] = lambda: None, afresh: bool = False) -> TuningResult:
        start, share = time.monotonic(), _SHARE_FOR_KERNELS if self._matched or self._chained else 1
        kernels = tune_kernels(self._device, self._calls, start + seconds * share, advance, afresh)
        arrays = [array_of(tensor).copy() for tensor in self._inputs or sample_inputs(self._model)]
        comparison = Comparison(self._host, self._config | {"GPU_ENABLE_MLIR": True, "MLIR_TUNE": False}, arrays)
        is_stale = afresh or any(kernel.has_changed for kernel in kernels)
        with deciding(self._model, comparison, self._time_both_ways, start + seconds, advance) as decide:
            chains = None
            if self._chained:
                function, options = self._chained
                chains = time_chains(self._device, function, options, partial(decide, function.precision), is_stale)
            partitions = time_partitions(self._matched, self._device, self._family, decide, is_stale)
        return TuningResult(kernels, partitions, chains)


def _with_known_shapes(
    outline: Outline, specs: Sequence[ModelSpec], inputs: Sequence[Dims]
) -> Iterator[tuple[ModelSpec, tuple[Dims, ...]]]:
    """The device's steps with their arguments' shapes, but for those that read a dynamic result of the host's."""
    shapes: list[Dims | None] = [*inputs]
    for step in outline.steps:
        ports = specs[step.part].outputs if isinstance(step, DeviceStep) else step.results
        results = [port.type.first_shape if port.type.is_static else None for port in ports]
        if isinstance(step, DeviceStep):
            spec, read = specs[step.part], [shape for n in step.reads if (shape := shapes[n]) is not None]
            if len(read) == len(step.reads):
                yield spec, (arguments := _first_call(spec, [*inputs, *read]))
                values = (interface := spec.step.stored.interface).bind(arguments)
                results = [tuple(map(values, port.shape)) for port in interface.outputs[: len(ports)]]
        shapes += results


def _first_call(spec: ModelSpec, inputs: Sequence[Dims]) -> tuple[Dims, ...]:
    """The shapes of the step's arguments, with the states as they are after a reset."""
    states = [state.type.first_shape for state in spec.states]

    def arguments(function: BoundFunction) -> tuple[Dims, ...]:
        given = {argument: inputs[n] for argument, n in function.inputs}
        given |= {argument: states[n] for argument, n in function.states}
        return tuple(given.get(n, static_shape(port)) for n, port in enumerate(function.stored.interface.inputs))

    for start in spec.starts:
        values = start.stored.interface.bind(arguments(start))
        for n, port in zip(start.writes, start.stored.interface.outputs, strict=True):
            states[n] = tuple(map(values, port.shape))
    for n, state in enumerate(spec.states):
        states[n] = states[n] if state.beams is None else (*inputs[state.beams], *states[n][1:])
    return arguments(spec.step)


def _input_shapes(op: MLIROp) -> tuple[Dims, ...] | None:
    """The op's input shapes, or None where they depend on a state or on data."""
    shapes = [port.get_partial_shape() for port in op.inputs()]
    if any(shape.is_dynamic for shape in shapes):
        return None
    pairs = zip(op.interface.inputs, shapes, strict=True)
    return tuple(static_shape(port) if port.packed else tuple(shape.to_shape()) for port, shape in pairs)
