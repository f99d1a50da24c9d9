"""Timing on one NVIDIA card, for our kernels, the GPU plugin and PyTorch. Every time is a median, in milliseconds."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import openvino as ov
import pyopencl as cl
import torch

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import CompiledSpec
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.tensors import DeviceArray
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.op.spec import spec_of_node, weight_bytes
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.dispatch import Batch

Shapes = Sequence[Sequence[int]]
REPEATS = 30
OURS = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}
os.environ["OV_MLIR_BACKGROUND"] = "0"  # a model is timed on its full programs, also under genai


@cache
def core() -> ov_mlir_ext.Core:
    return ov_mlir_ext.Core()


@cache
def profiling_device() -> Device:
    return default_device().with_profiling()


def relative_error(actual: np.ndarray, expected: torch.Tensor) -> float:
    wanted = expected.double()
    return float((torch.from_numpy(actual).to(wanted.device).double() - wanted).norm() / wanted.norm())


def check(actual: np.ndarray, expected: torch.Tensor, tolerance: float) -> float:
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise RuntimeError(f"wrong result: the relative error is {error:.1e}, above {tolerance:.0e}")
    return error


def check_route(compiled: ov.CompiledModel, route: str | None = None) -> None:
    """Raises unless the model took the expected route, since a fallback would give a time for something else."""
    execution, wanted = ov_mlir_ext.what_runs(compiled), route or os.environ.get("OV_MLIR_ROUTE", "auto")
    if {part.route for part in execution.partitions} != {"plugin" if wanted == "plugin" else "resident"}:
        raise RuntimeError(f"the model took another route: {execution}")


def used_memory() -> int:
    """The bytes that the driver has given out, to all processes."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def torch_time(function: Callable[[], Any]) -> float:
    """Device time of one call. Calls are queued back to back, so launch latency is hidden where it can be."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    with torch.inference_mode():
        for _ in range(5):
            function()
        for mark in marks:
            function()
            mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))


def host_time(function: Callable[[], Any], repeats: int = REPEATS) -> float:
    """Wall time of a call that waits for its own results."""

    def once() -> float:
        started = time.perf_counter()
        function()
        return (time.perf_counter() - started) * 1e3

    return statistics.median([once() for _ in range(2 + repeats)][2:])


def torch_kernel_time(function: Callable[[], Any], calls: int = 4) -> float:
    """As `torch_time`, but replayed from a CUDA graph, so that a short kernel isn't timed by Python's speed."""
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode():
        function()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                function()
    return torch_time(graph.replay) / calls


@cache
def _busy_kernel() -> cl.Kernel:
    source = "kernel void busy(global uint* x) { uint v = *x; for (int n = 0; n < 300000; n++) v = v * v + n; *x = v; }"
    return cl.Program(profiling_device().context, source).build().busy


class Kernels:
    """A model that becomes one MLIROp, whose kernels are launched directly on buffers of the model's own types."""

    def __init__(
        self, model: ov.Model, inputs: Sequence[np.ndarray], precision: str | None = None, target: str | None = None
    ) -> None:
        device, rewritten = profiling_device(), ov_mlir_ext.transform(model, "*", precision)
        (op,) = mlir_ops(rewritten)
        spec = spec_of_node(op, op.function, [port.get_element_type() for port in (*op.inputs(), *op.outputs())])
        compiled = CompiledSpec(spec, device, choose_target(device.info, target) if target else target_for(device))
        loaded = compiled.load([weight_bytes(op, op.function)])
        (self._runner,), self._instance = loaded.runners, Instance(loaded)
        given = {p.get_friendly_name(): array for p, array in zip(rewritten.get_parameters(), inputs, strict=True)}
        arrays = [given[op.input_value(argument).get_node().get_friendly_name()] for argument, _ in spec.step.inputs]
        for slot, array in zip(self._instance.inputs, arrays, strict=True):
            slot.set(DeviceArray.of(device, array))
        shapes = self._runner.plan([*(array.shape for array in arrays), ()]).shapes
        for result, shape in zip(self._instance.outputs, shapes, strict=True):
            result.set(DeviceArray.of(device, np.zeros(shape, result.dtype)))

    def _run(self) -> list[cl.Event]:
        self._instance.enqueue(())
        return [event for _, timed in self._instance.timed for _, event in timed]

    def times(self, before_each: Callable[[], None] = lambda: None) -> list[float]:
        """Each kernel's time, by its event. That includes about 3 µs in which the device starts it."""
        runs = [before_each() or self._run() for _ in range(5 + REPEATS)][5:]
        runs[-1][-1].wait()
        kernels = zip(*runs, strict=True)
        return [statistics.median((e.profile.end - e.profile.start) / 1e6 for e in events) for events in kernels]

    def queued_time(self, calls: int) -> float:
        """The time of one call among several that the host has queued while the device was busy, as in a CUDA graph."""
        self._run()
        *launches, last = [*self._runner.chosen[1].dispatches] * calls
        scratch, batch = profiling_device().allocate(4), Batch(launches)

        def once() -> float:
            start = _busy_kernel()(last.queue, [1], [1], scratch)
            batch.enqueue()
            (end := last.with_event()).wait()
            return (end.profile.end - start.profile.end) / 1e6 / calls

        return statistics.median(once() for _ in range(REPEATS))

    def result(self) -> np.ndarray:
        return self._instance.outputs[0].on_host()


def kernel_times(
    model: ov.Model,
    inputs: Sequence[np.ndarray],
    precision: str | None = None,
    target: str | None = None,
    before_each: Callable[[], None] = lambda: None,
) -> tuple[list[float], np.ndarray]:
    """Each kernel's time, and the first result."""
    kernels = Kernels(model, inputs, precision, target)
    return kernels.times(before_each), kernels.result()


class GpuRun:
    """A model compiled for "GPU", with its inputs and outputs on the device. OV_MLIR_ROUTE can force its route."""

    def __init__(
        self, model: ov.Model, inputs: Sequence[np.ndarray], config: dict[str, Any], output_shapes: Shapes = ()
    ) -> None:
        for n, port in enumerate([*model.inputs, *model.outputs]):
            port.get_tensor().add_names({f"port{n}"})  # remote tensors are set by name
        started = time.perf_counter()
        self._compiled = core().compile_model(model, "GPU", config)
        self.compile_seconds = time.perf_counter() - started
        if config.get("GPU_ENABLE_MLIR"):
            check_route(self._compiled, config.get("MLIR_ROUTE"))
        self.request = self._compiled.create_infer_request()
        self.use(self.tensors(inputs, output_shapes or [port.get_shape() for port in self._compiled.outputs]))

    def tensors(self, inputs: Sequence[np.ndarray], output_shapes: Shapes) -> list[ov.RemoteTensor]:
        context, ports = core().get_default_context("GPU"), [*self._compiled.inputs, *self._compiled.outputs]
        shapes = [*(array.shape for array in inputs), *output_shapes]
        made = [
            context.create_tensor(p.get_element_type(), ov.Shape(s), {}) for p, s in zip(ports, shapes, strict=True)
        ]
        for tensor, array in zip(made, inputs, strict=False):
            tensor.copy_from(ov.Tensor(array))
        return made

    def use(self, tensors: Sequence[ov.RemoteTensor]) -> None:
        self._first_output = tensors[len(self._compiled.inputs)]
        for n, tensor in enumerate(tensors):
            self.request.set_tensor(f"port{n}", tensor)

    def infer(self) -> float:
        started = time.perf_counter()
        self.request.start_async()  # `infer` would copy the outputs to the host
        self.request.wait()
        return (time.perf_counter() - started) * 1e3

    def wall_time(self, repeats: int = REPEATS) -> float:
        return host_time(self.infer, repeats)

    def with_numpy(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The first result of a plain call, as most programs make it. It has a request of its own."""
        return self._compiled(list(inputs))[0]

    def profile(self, repeats: int = REPEATS) -> list[tuple[str, str, float]]:
        """Node, kernel and mean time of all that ran on the device, native nodes too. This needs PERF_COUNT."""
        self.wall_time(repeats)
        ran = (info for info in self.request.get_profiling_info() if info.real_time.total_seconds())
        return [(info.node_name, info.exec_type, info.real_time.total_seconds() * 1e3) for info in ran]

    def result(self) -> np.ndarray:
        result = ov.Tensor(self._compiled.outputs[0].get_element_type(), self._first_output.get_shape())
        self._first_output.copy_to(result)
        return result.data.copy()


class DirectRun:
    """A model that becomes one MLIROp, which is called on remote tensors."""

    def __init__(self, model: ov.Model, inputs: Sequence[np.ndarray]) -> None:
        self.device, context = default_device(), core().get_default_context("GPU")
        self._model = ov_mlir_ext.transform(model, "*", "f16", context=self.device.queue)
        (self.op,) = mlir_ops(self._model)

        def remote(array: np.ndarray) -> ov.RemoteTensor:
            self._buffers.append(self.device.upload(array.reshape(-1).view(np.uint8)))
            handle = {"SHARED_MEM_TYPE": "OCL_BUFFER", "MEM_HANDLE": self._buffers[-1].int_ptr}
            return context.create_tensor(ov.Type(array.dtype), ov.Shape(array.shape), handle)

        self._buffers: list[cl.Buffer] = []
        self._outputs = [remote(np.zeros(port.get_shape(), np.float32)) for port in self.op.outputs()]
        given = {p.get_instance_id(): remote(a) for p, a in zip(self._model.get_parameters(), inputs, strict=True)}
        self._inputs = [given.get(value.get_node().get_instance_id()) for value in self.op.input_values()]
        on_host = {p.get_instance_id(): a for p, a in zip(self._model.get_parameters(), inputs, strict=True)}
        self._arrays = [on_host.get(value.get_node().get_instance_id()) for value in self.op.input_values()]
        self._first = self._model.get_results()[0].input_value(0).get_index()
        self.op.evaluate(self._outputs, self._inputs)

    def wall_time(self) -> float:
        return statistics.median(self._timed(self.op.evaluate) for _ in range(REPEATS))

    def with_numpy(self) -> np.ndarray:
        results = [np.empty(port.get_shape(), np.float32) for port in self.op.outputs()]
        shared = partial(ov.Tensor, shared_memory=True)
        self.op.evaluate([*map(shared, results)], [None if x is None else shared(x) for x in self._arrays])
        return results[self._first]

    def host_microseconds_a_kernel(self) -> list[float]:
        """The host's time for each kernel, in a call that doesn't wait for the device and in its launches alone."""
        (model,) = self.op._evaluator.models.values()
        self._timed(self.op.enqueue)  # it uses no chain, where `evaluate` may have
        launches, batch, _ = model.loaded.runners[0].chosen

        def launch_alone(*_: object) -> None:
            batch.enqueue()
            self.device.queue.flush()

        rounds = [[self._timed(call) for call in (self.op.enqueue, launch_alone)] for _ in range(5 * REPEATS)]
        return [statistics.median(own) * 1e3 / len(launches) for own in zip(*rounds, strict=True)]

    def _timed(self, call: Callable[..., object]) -> float:
        self.device.queue.finish()
        started = time.perf_counter()
        call(self._outputs, self._inputs)
        return (time.perf_counter() - started) * 1e3

    def result(self) -> np.ndarray:
        result = np.empty(self.op.get_output_shape(self._first), np.float32)
        cl.enqueue_copy(self.device.queue, result, self._buffers[self._first])
        return result


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    versions = f"OpenVINO {ov.__version__.split('-')[0]}, PyTorch {torch.__version__.split('+')[0]}"
    print(f"\n_{torch.cuda.get_device_name()}, {versions}_\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
