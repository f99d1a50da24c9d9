"""Runs a model by any route, and makes sure that our kernels did the work."""

import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
import openvino as ov
import pyopencl as cl
import pytest

import ov_mlir_ext
from ov_mlir_ext.conformance.run import tensor_of
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.self_check import likely_target
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.runtime.dispatch import Batch
from support import edge_cases

EDGE_CASES = [name for name in dir(edge_cases) if name.startswith("case_")]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@cache
def core():
    return ov_mlir_ext.Core()


def has_gpu():
    try:
        return bool(core().get_default_context("GPU"))
    except RuntimeError:
        return False


def plugin_has_f16():
    return "FP16" in core().get_property("GPU", "OPTIMIZATION_CAPABILITIES")


def skip_if_the_plugin_cannot_hold_the_ports(model):
    """On NVIDIA it has no f16 and no empty static tensors, with or without us."""
    if not plugin_has_f16():
        for port in model.inputs + model.outputs:
            if port.get_element_type() == ov.Type.f16 or (
                port.get_partial_shape().is_static and 0 in list(port.get_shape())
            ):
                pytest.skip("the plugin can't hold this model's inputs or outputs on this device")


def has_cpu_plugin():
    return "CPU" in core().available_devices


needs_cpu_plugin = pytest.mark.cpu_plugin


def _kind_of(kernel):
    return kernel.function_name.partition("_")[0]  # in a batch, its digest follows


@contextmanager
def launches():
    """The queue and the kernel's name, for each kernel that we enqueue meanwhile.

    The self-check's probes don't count, since earlier tests decide whether they run.
    """
    seen, enqueue, enqueue_batch, run_probe = [], cl.enqueue_nd_range_kernel, Batch.enqueue, self_check._run

    def unseen(*arguments):
        count = len(seen)
        try:
            return run_probe(*arguments)
        finally:
            del seen[count:]

    def spy(queue, kernel, *arguments):
        seen.append((queue, _kind_of(kernel)))
        return enqueue(queue, kernel, *arguments)

    def batch_spy(batch):
        seen.extend((own.queue, _kind_of(own.kernel)) for own in batch.dispatches)
        enqueue_batch(batch)

    with (
        mock.patch.object(cl, "enqueue_nd_range_kernel", spy),
        mock.patch.object(Batch, "enqueue", batch_spy),
        mock.patch.object(self_check, "_run", unseen),
    ):
        yield seen


@contextmanager
def builds(folder):
    """Afterwards, a line for each program that was built meanwhile. Only with-cpu-as-gpu can tell."""
    if "OPENCL_LAYERS" not in os.environ:
        pytest.skip("builds are counted by with-cpu-as-gpu")
    log, lines = folder / "builds", []
    log.write_text("")
    with mock.patch.dict(os.environ, CPU_AS_GPU_BUILD_LOG=str(log)):
        yield lines
    lines += log.read_text().splitlines()


def mlir_ops(model):
    return [node for node in model.get_ordered_ops() if isinstance(node, ov_mlir_ext.MLIROp)]


def runtime_nodes(compiled, layer_type):
    nodes = compiled.get_runtime_model().get_ops()
    return [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == layer_type]


def layers_in(compiled):
    """The kinds of our kernels, for a stateful model: profiling would make its beams unreliable."""
    layers = runtime_nodes(compiled, "CustomGPUPrimitive")
    names = (f"{node.get_friendly_name()} {node.get_rt_info()['primitiveType'].astype(str)}" for node in layers)
    return [kinds[-1] for name in names if (kinds := re.findall("_(map|rows|contraction|attention)", name))]


def kernels_run_by(compiled, call):
    """The kinds of our kernels that `call` runs, on any route."""
    with launches() as seen:
        call()
    return [name for _, name in seen] or layers_in(compiled)


def as_array(tensor):
    if tensor.get_element_type() == ov.Type.bf16:
        return np.asarray(tensor.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return tensor.data.copy()


class Session:
    """One infer request. `kernels` names the kinds of kernel that the last call ran."""

    def __init__(self, model, route, patterns):
        self.route, self.kernels, self.request = route, [], None
        if route.launcher != "evaluate":
            config = route.config | {"MLIR_PATTERNS": patterns}
            if route.launcher == "plugin":
                skip_if_the_plugin_cannot_hold_the_ports(model)
                config["PERF_COUNT"] = not model.get_sinks()
            self.request = core().compile_model(model, "GPU", config).create_infer_request()
            return
        self.model = ov_mlir_ext.transform(model, patterns, route.precision)
        if has_cpu_plugin():
            self.request = (
                core().compile_model(self.model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
            )
        elif model.get_sinks():
            pytest.skip("states need the CPU plugin")

    def __call__(self, *arrays):
        inputs = [tensor_of(np.asarray(array)) for array in arrays]
        with launches() as seen:
            if self.request:
                self.request.infer(inputs)
                outputs = self.request.output_tensors
            else:
                outputs = ov.TensorVector([ov.Tensor(port.get_element_type(), [0]) for port in self.model.outputs])
                self.model.evaluate(outputs, inputs)
        self.kernels = [name for _, name in seen]
        if self.route.launcher == "plugin" and self.request.query_state():
            self.kernels = layers_in(self.request.get_compiled_model())
        elif self.route.launcher == "plugin":
            profile = [info.exec_type for info in self.request.get_profiling_info()]
            self.kernels = [name.split("__")[0].split("_")[-1] for name in profile if name.startswith("mlir_")]
        target = likely_target(default_device()).name if self.route.target else None
        assert target == (self.route.target or None), "the target failed its self-check"
        results = [as_array(output) for output in outputs]
        assert self.kernels or not any(result.size for result in results), "no MLIR kernel ran"
        return results


@dataclass(frozen=True)
class Route:
    launcher: str
    target: str | None
    precision: str

    def __str__(self):
        return f"{self.launcher}-{self.target or 'default'}-{self.precision}"

    @property
    def config(self):
        return {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": self.launcher, "INFERENCE_PRECISION_HINT": self.precision}

    def open(self, model, patterns="*"):
        return Session(model, self, patterns)

    def run(self, model, *arrays, patterns="*"):
        return self.open(model, patterns)(*arrays)

    def check_edge_case(self, name, patterns="*"):
        """Returns the session, which tells what the last feed ran."""
        model, feeds, expectations = getattr(edge_cases, name)()
        session = self.open(model, patterns)
        for feed, expected in zip(feeds, expectations, strict=True):
            for actual, wanted in zip(session(*feed.values()), expected, strict=True):
                self.check(actual, wanted)
        return session

    def check(self, actual, expected, tolerance=None):
        """Integers are exact. Floats are within the relative L2 error that their precision promises."""
        expected = np.asarray(expected)
        assert actual.shape == expected.shape
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
            return
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        tolerance = tolerance or (2e-3 if self.precision == "f16" or actual.dtype == np.float16 else 2e-5)
        assert np.linalg.norm(actual[finite] - expected[finite]) <= tolerance * np.linalg.norm(expected[finite])


EVALUATE = Route("evaluate", None, "f32")
PLUGIN = Route("plugin", None, "f32")
RESIDENT = Route("resident", None, "f32")
# It builds quickest on the stand-in. On a real card, its private arrays would take gigabytes.
QUICK_TARGET = "cpu" if "OPENCL_LAYERS" in os.environ else None
QUICK_RESIDENT = Route("resident", QUICK_TARGET, "f32")
ROUTES = [
    EVALUATE,
    Route("evaluate", "portable", "f32"),
    pytest.param(Route("evaluate", "nvidia", "f16"), marks=pytest.mark.gpu),
    pytest.param(Route("evaluate", "hopper", "f16"), marks=[pytest.mark.gpu, pytest.mark.slow]),
    pytest.param(PLUGIN, marks=pytest.mark.gpu),
    pytest.param(RESIDENT, marks=[pytest.mark.gpu, pytest.mark.slow]),
    pytest.param(Route("resident", "hopper", "f16"), marks=[pytest.mark.gpu, pytest.mark.slow]),
    pytest.param(Route("plugin", "nvidia", "f16"), marks=[pytest.mark.gpu, pytest.mark.slow]),
    pytest.param(Route("plugin", "hopper", "f16"), marks=[pytest.mark.gpu, pytest.mark.slow]),
]
INTEL_TARGETS = ["xe2", "xe-hpg", "xe-lp"]
needs_sub_groups = pytest.mark.sub_groups
needs_intel_driver = pytest.mark.intel_driver
both_launchers = pytest.mark.parametrize(
    "route", [EVALUATE, pytest.param(PLUGIN, marks=pytest.mark.gpu)], ids=str, indirect=True
)
every_launcher = pytest.mark.parametrize(
    "route", [EVALUATE, *(pytest.param(r, marks=pytest.mark.gpu) for r in (PLUGIN, RESIDENT))], ids=str, indirect=True
)
on_the_gpu = pytest.mark.parametrize("route", [pytest.param(QUICK_RESIDENT, marks=pytest.mark.gpu)], indirect=True)
HOSTS = [
    pytest.param("CPU", marks=needs_cpu_plugin),
    pytest.param("GPU", marks=pytest.mark.gpu),
    pytest.param("GPU", marks=[pytest.mark.gpu, pytest.mark.plugin_route, pytest.mark.slow], id="GPU-plugin"),
]
on_both_hosts = pytest.mark.parametrize("host", HOSTS)
