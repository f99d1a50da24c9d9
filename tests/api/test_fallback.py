"""Whatever our code raises while it compiles, the model runs, and the user gets one warning."""

import dataclasses
import pkgutil

import numpy as np
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.passes import PASSES
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from support.models import model_of, normal
from support.routes import EVALUATE, core, kernels_run_by, needs_cpu_plugin

ON = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32", "MLIR_PATTERNS": "*"}
X = normal(3, 8)
SHARED = [
    "rewrite.canonical:canonical",
    "converters.survey:survey",
    "compiler.read.simplify:simplify",
    "compiler.read.reader:read",
    *(f"{run.__module__.partition('.')[2]}:{run.__name__}" for run in PASSES),
    "compiler.schedules:schedule",
    "compiler.emit.kernel:emit",
    "runtime.device:Device.build",
]
RESIDENT = [
    "rewrite.route:choose_route",
    "converters.function:convert_whole",
    "resident.describe:describe",
    "resident.gpu:Gpu.__init__",
    "engine.launching.arenas:Placement.__init__",
    "engine.loaded:CompiledSpec.load",
    "resident.base_model:compile_base",
]
PARTITIONS = ["rewrite.matching:match", "converters.function:convert_partition", "rewrite.transform:rewrite"]
PLUGIN = [*PARTITIONS, "gpu_plugin.lower:Lowering.run", "gpu_plugin.config_file:write_config_file"]
ERRORS = [KeyError, RecursionError, AssertionError, MemoryError, ValueError, OSError, RuntimeError]


@pytest.fixture
def breaks(monkeypatch):
    """Replaces a function's code, which reaches all who have imported it. No cache spares the compiler a stage."""

    def break_(stage, error):
        function, made = pkgutil.resolve_name(f"ov_mlir_ext.{stage}"), {}
        exec(f"def raising(*_, **__): raise {error.__name__}('injected')", made)
        monkeypatch.setattr(function, "__code__", made["raising"].__code__)

    target_for(default_device())
    monkeypatch.setattr(pipeline, "cached", lambda kind, key, compute: compute())
    pipeline.compile_cached.cache_clear(), pipeline._kernel.cache_clear()
    return break_


def check(host, route, caplog, monkeypatch):
    model = model_of(ops.negative, X)
    compiled = core().compile_model(model, host, ON)
    EVALUATE.check(compiled(X)[0], -X)
    assert [part.route for part in ov_mlir_ext.what_runs(compiled).partitions] == [route] * bool(route)
    assert not route or kernels_run_by(compiled, lambda: compiled(X))
    (warning,) = (message for message in caplog.messages if "far slower" not in message)
    assert "injected" in warning
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    pipeline.compile_cached.cache_clear()
    with pytest.raises(Exception, match="injected"):
        core().compile_model(model, host, ON)


def with_errors(stages):
    return pytest.mark.parametrize(("stage", "error"), [(x, ERRORS[n % len(ERRORS)]) for n, x in enumerate(stages)])


@with_errors([*SHARED, *PARTITIONS])
@needs_cpu_plugin
def test_on_the_cpu_plugin(stage, error, breaks, caplog, monkeypatch):
    breaks(stage, error)
    check("CPU", None, caplog, monkeypatch)


@with_errors(SHARED[:-1])
@pytest.mark.gpu
def test_a_stage_of_both_routes_leaves_the_model_to_stock(stage, error, breaks, caplog, monkeypatch):
    breaks(stage, error)
    check("GPU", None, caplog, monkeypatch)


@with_errors(RESIDENT)
@pytest.mark.gpu
def test_a_stage_of_the_resident_route_leaves_it_to_the_plugins(stage, error, breaks, caplog, monkeypatch):
    breaks(stage, error)
    check("GPU", "plugin", caplog, monkeypatch)


@with_errors(PLUGIN)
@pytest.mark.gpu
@pytest.mark.plugin_route
def test_a_stage_of_the_plugins_route(stage, error, breaks, caplog, monkeypatch):
    breaks(stage, error)
    check("GPU", None, caplog, monkeypatch)


@pytest.mark.parametrize(
    "host", [pytest.param("CPU", marks=needs_cpu_plugin), pytest.param("GPU", marks=pytest.mark.gpu)]
)
def test_a_converter_that_raises_leaves_its_node_native(host, caplog, monkeypatch):
    def raising(*_):
        raise IndexError("injected")

    monkeypatch.setitem(REGISTRY, "Tanh", dataclasses.replace(REGISTRY["Tanh"], convert=raising))
    compiled = core().compile_model(model_of(lambda x: ops.negative(ops.tanh(x)), X), host, ON)
    EVALUATE.check(compiled(X)[0], -np.tanh(X))
    assert kernels_run_by(compiled, lambda: compiled(X))
    (warning,) = (message for message in caplog.messages if "far slower" not in message)
    assert "Tanh stays native" in warning


@pytest.mark.gpu
def test_a_weight_above_the_largest_buffer(caplog, monkeypatch):
    monkeypatch.setattr(default_device(), "largest_buffer", 2**20)
    table, ids = normal(3000, 128), np.int32([5, 2999])
    compiled = core().compile_model(model_of(lambda i: ops.tanh(ops.gather(table, i, 0)), ids), "GPU", ON)
    EVALUATE.check(compiled(ids)[0], np.tanh(table[ids]))
    (warning,) = caplog.messages
    assert "allows at most" in warning
