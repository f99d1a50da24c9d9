"""An ov.Core whose compile_model can use MLIR."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from ov_mlir_ext.api import report
from ov_mlir_ext.api.comparison import time_both_ways
from ov_mlir_ext.api.execution import Execution, RunningPartition, record, running, summary
from ov_mlir_ext.api.fallback import Setbacks, can_fall_back, with_native_fallback
from ov_mlir_ext.api.routes import on_either_route, resident_execution
from ov_mlir_ext.base import progress, settings
from ov_mlir_ext.base.collector import collector_paused
from ov_mlir_ext.base.errors import ConfigError, RunError, gist
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.gpu_plugin.compile import compile_for_gpu, has_sub_groups, plugins_device, precision_inside
from ov_mlir_ext.gpu_plugin.config_file import types_in
from ov_mlir_ext.op import ir_file, properties
from ov_mlir_ext.op.builds import build_each, build_for_evaluate
from ov_mlir_ext.op.devices import default_device, device_named
from ov_mlir_ext.op.lifetime import editing_graphs, sweep
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.openvino_patches import extend
from ov_mlir_ext.op.properties import Config, is_gpu
from ov_mlir_ext.resident.blob import stream_of
from ov_mlir_ext.resident.compile import import_resident
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.rewrite.canonical import canonical
from ov_mlir_ext.rewrite.matching import as_model, read_patterns
from ov_mlir_ext.rewrite.nonzeros import without_nonzeros
from ov_mlir_ext.rewrite.route import is_language_default, patterns_for
from ov_mlir_ext.rewrite.transform import rewrite
from ov_mlir_ext.runtime.builders import threads_limited_to
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning.model import DEFAULT_SECONDS, Tuner
from ov_mlir_ext.tuning.partitions import ops_faster_native


class Core(ov.Core):  # type: ignore[misc]
    """An ov.Core that knows MLIROp, and reads our config keys."""

    _is_adopted = False  # whether it began as a stock Core, whose earlier `set_property` calls we didn't see

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_extension(MLIROp)

    @cached_property
    def _remembered(self) -> properties.Remembered:
        return properties.Remembered()

    def set_property(self, *args: Any, **kwargs: Any) -> None:
        """As ov.Core's, and it also takes our keys."""
        arguments = [*args, *(kwargs[name] for name in ("device_name", "properties", "property") if name in kwargs)]
        if not arguments or len(arguments) != len(args) + len(kwargs) or not isinstance(arguments[-1], Mapping | tuple):
            super().set_property(*args, **kwargs)
            return
        *device, given = arguments
        given = properties.plain(dict([given]) if isinstance(given, tuple) else given)
        if stock := properties.for_stock(given):
            super().set_property(*device, stock)
        self._remembered.add(device[0] if device else "", given)

    def read_model(self, model: Any, *args: Any, **kwargs: Any) -> ov.Model:
        result = super().read_model(model, *args, **kwargs)
        ir_file.check_ports(model, result)
        return result

    def compile_model(
        self,
        model: Any,
        device_name: Any = None,
        config: Mapping[Any, Any] | None = None,
        *,
        weights: bytes | None = None,
    ) -> ov.CompiledModel:
        if isinstance(device_name, Mapping) and config is None:
            device_name, config = None, device_name
        device, given = self._past_auto(model, device_name, properties.plain(config))
        try:
            with collector_paused():
                compiled, execution = self._compile(model, device, given, weights)
        except Exception as error:  # torch.compile would hide it
            report.note(model, properties.name_of(device), f"compiling failed: {error}")
            raise
        record(compiled, execution)
        report.note(model, properties.name_of(device), summary(execution))
        return compiled

    def import_model(self, model_stream: Any, device_name: Any, config: Mapping[Any, Any] | None = None) -> Any:
        if (stream := stream_of(model_stream)) is None:
            return super().import_model(model_stream, device_name, config)
        given, name = properties.plain(config), properties.name_of(device_name)
        if not is_gpu(device_name):
            raise RunError(f"this model was exported for a GPU, so it can't be imported for {name}")
        stock = properties.flattened(properties.for_stock(given), name)
        compiled = import_resident(self, stream, Gpu(self, device_name, stock, self._remembered.effective(name, given)))
        record(compiled, resident_execution(compiled, "it was exported so"))
        return compiled

    def _past_auto(self, model: Any, device: Any, given: Config) -> tuple[Any, Config]:
        """The GPU that AUTO would pick, where MLIR is wanted, since AUTO can't be told of custom layers."""
        name = properties.name_of(device)
        first = (*properties.candidates(name), "GPU")[0]
        if name.partition(":")[0] != "AUTO" or not is_gpu(first):
            return device, given
        ours = {k: v for k, v in self._remembered.effective(first, {}).items() if k in properties.OUR_KEYS}
        config = self._remembered.effective(name, {}) | ours | properties.flattened(given, first)
        if "GPU_ENABLE_MLIR" in config:
            is_wanted = settings.parse_switch(config["GPU_ENABLE_MLIR"], "GPU_ENABLE_MLIR")
        else:
            is_wanted = report.is_on and settings.switch("OV_GPU_ENABLE_MLIR")
        if not (is_wanted or ir_file.holds_our_op(model)) or not any(map(is_gpu, self.available_devices)):
            return device, given
        supported = partial(self.get_property, property="SUPPORTED_PROPERTIES")
        only_auto = supported("AUTO").keys() - supported(first) - {"CACHE_DIR"}
        return first, {key: value for key, value in config.items() if key not in only_auto}

    def _compile(
        self, model: Any, device: Any, given: Config, weights: bytes | None
    ) -> tuple[ov.CompiledModel, Execution]:
        on_gpu, name = is_gpu(device), properties.name_of(device)
        config, stock = self._remembered.effective(name, given), properties.for_stock(given)
        if "GPU_ENABLE_MLIR" in config:
            is_on = settings.parse_switch(config["GPU_ENABLE_MLIR"], "GPU_ENABLE_MLIR")
        else:
            is_on = on_gpu and settings.switch("OV_GPU_ENABLE_MLIR")
        as_stock = partial(super().compile_model, model, device, stock, weights=weights)
        if not is_on and not ir_file.holds_our_op(model):
            reason = "the switch is off" if on_gpu or "GPU_ENABLE_MLIR" in config else "the switch affects only GPUs"
            return as_stock(), Execution(reason=reason)
        if self._is_adopted:
            config = properties.set_before_adoption(self, name) | config
        setbacks = Setbacks()
        try:
            threads = threads_limited_to(properties.count(config, "COMPILATION_NUM_THREADS"))
            with editing_graphs(), threads, progress.shown():
                outcome = self._with_mlir(self._load(model, weights), device, config, stock, is_on, setbacks)
        except Exception as error:
            must_be_ours = ir_file.holds_our_op(model) or (on_gpu and properties.route(config) == "resident")
            if must_be_ours or not can_fall_back(error):
                raise
            outcome = setbacks.to_stock(error)
        compiled, execution = (as_stock(), outcome) if isinstance(outcome, Execution) else outcome
        setbacks.warn()
        weakref.finalize(compiled, sweep).atexit = False
        return compiled, execution

    def _with_mlir(
        self, model: ov.Model, device: Any, config: Config, stock: Config, is_on: bool, setbacks: Setbacks
    ) -> tuple[ov.CompiledModel, Execution] | Execution:
        """Compiles the model with our kernels. An `Execution` alone leaves the model to stock OpenVINO."""
        on_gpu, name, wanted = is_gpu(device), properties.name_of(device), properties.route(config)
        replaced = types_in(properties.text(config.get("CONFIG_FILE", ""))) & REGISTRY.keys() if on_gpu else set()
        if is_on and (used := replaced & {node.get_type_name() for node in model.get_ops() if replaced}):
            reason = f"CONFIG_FILE replaces the kernel of {min(used)}, and ours would take its place"
            if wanted == "resident" or mlir_ops(model):
                raise ConfigError(reason)
            return Execution(reason=reason)
        asked = config.get("MLIR_PATTERNS")
        patterns = patterns_for(wanted if on_gpu else "plugin", asked, model) if is_on else []
        found = cache(partial(self._device, device, config))  # for the CPU plugin, only once something matches

        def our_device() -> Device:
            return found()[0]

        def attempt(rewritten: ov.Model) -> tuple[ov.CompiledModel, list[RunningPartition]]:
            ops = mlir_ops(rewritten)
            if ops and on_gpu:
                compiled, built = compile_for_gpu(self, rewritten, device, properties.flattened(stock, name), config)
                return compiled, [running(op.function.node_names, [own], our_device(), "plugin") for op, own in built]
            if ops:
                _check_host(name)
            for op in ops if config.get("MLIR_DEVICE") else ():
                op.device = op.device or our_device()
            pairs = zip(ops, build_each(ops, build_for_evaluate), strict=True)
            partitions = [running(op.function.node_names, x.programs, x.device, "evaluate") for op, x in pairs]
            # A model from the cache would have lost its device.
            uncached = {"CACHE_DIR": ""} if config.get("CACHE_DIR") and any(op.device for op in ops) else {}
            return super(Core, self).compile_model(rewritten, device, stock | uncached), partitions

        def faster_native(rewritten: ov.Model) -> list[MLIROp]:
            return ops_faster_native(rewritten, name, *found(), config)

        source = canonical(model, patterns)
        scale = properties.activation_scale(source, config)
        if is_on and (seconds := settings.tuning_seconds(config, DEFAULT_SECONDS)) is not None:
            self._tune(source, device, config, seconds, setbacks)

        def inside_plugin(cause: str = "") -> tuple[ov.CompiledModel, Execution]:
            given, precision = source, properties.precision(config, on_gpu)
            is_default = on_gpu and is_on and is_language_default(wanted, asked, source) and not mlir_ops(source)
            if is_default and has_sub_groups(our_device()):
                reason = f"attention alone would cost the model the plugin's fused KV cache, and {cause}"
                return super(Core, self).compile_model(model, device, stock), Execution(reason=reason)
            if on_gpu:
                precision = precision_inside(config, *found(), scale)
                given = source if has_sub_groups(our_device()) else without_nonzeros(source)
            rewriter = partial(rewrite, given, read_patterns(asked) if is_on else [], precision, None, scale)
            return with_native_fallback(rewriter, attempt, faster_native, setbacks)

        if not on_gpu:
            return inside_plugin()
        gpu = partial(Gpu, self, device, properties.flattened(stock, name), config)
        return on_either_route(self, source, patterns, config, gpu, inside_plugin, setbacks)

    def _device(self, device: Any, config: Config) -> tuple[Device, bool]:
        """Where our kernels run, and whether their host computes in f16."""
        if is_gpu(device):
            return plugins_device(self, device, config)
        wanted = config.get("MLIR_DEVICE")
        return device_named(properties.text(wanted)) if wanted else default_device(), False

    def _tuner(self, model: ov.Model, device: Any, config: Config, inputs: list[ov.Tensor] | None = None) -> Tuner:
        opencl_device, runs_in_f16 = self._device(device, config)
        with editing_graphs():
            return Tuner(
                model,
                properties.chosen_name(device, config),
                opencl_device,
                config,
                runs_in_f16,
                partial(time_both_ways, Core),
                inputs,
            )

    def _tune(self, model: ov.Model, device: Any, config: Config, seconds: float, setbacks: Setbacks) -> None:
        try:
            if any(port.get_partial_shape().is_dynamic for port in model.inputs):
                setbacks.append("MLIR_TUNE needs static shapes; `ov-mlir tune --inputs` tunes a dynamic model")
            elif not (tuner := self._tuner(model, device, config)).is_finished:
                settings.log.info("tuning for up to %g s", seconds)
                progress.now("tuning")
                tuner.run(seconds)
        except Exception as error:
            if not can_fall_back(error):
                raise
            setbacks.append(f"the model isn't tuned, since that failed ({gist(error)})")

    def _load(self, model: Any, weights: bytes | None) -> ov.Model:
        if weights is not None:
            return self.read_model(model.encode() if isinstance(model, str) else model, weights)
        if not isinstance(model, str | bytes | os.PathLike):
            return as_model(model)
        return load_model(self, os.fsdecode(model))


def adopt(core: ov.Core) -> None:
    """Makes a stock Core behave as ours."""
    if not isinstance(core, Core):
        extend(core, Core)
        core._is_adopted = True


def _check_host(name: str) -> None:
    if (listed := properties.candidates(name)) and all(map(is_gpu, listed)):
        raise ConfigError(
            f"{name} can't run MLIR: it can't be told of custom layers, and lists no CPU to call the op from. "
            f"Compile for {listed[0]} itself"
        )


def load_model(core: ov.Core, path: str, reshape: Callable[[ov.Model], object] = lambda _: None) -> ov.Model:
    reshape(model := core.read_model(path))
    if not path.lower().endswith(".xml"):
        # This fuses an ONNX file's attention into one node. Without `cf` it forgets static sizes, and may then take
        # a size of 1 for one that it is broadcast to.
        apply_moc_transformations(model, cf=True, smart_reshape=True)
    return model
