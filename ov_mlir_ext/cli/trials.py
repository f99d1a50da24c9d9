"""What `ov-mlir report` runs in child processes, so that a driver's crash costs one cell of the report."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import MLIRError, gist
from ov_mlir_ext.cli.sides import Sides
from ov_mlir_ext.engine.self_check import setbacks_of, target_for
from ov_mlir_ext.op.devices import device_named, device_of_context
from ov_mlir_ext.op.properties import is_gpu
from ov_mlir_ext.samples.kernels import KERNELS
from ov_mlir_ext.samples.networks import NETWORKS
from ov_mlir_ext.samples.sample import Sample

_LEAST_ROUNDS = 2


@dataclass(frozen=True)
class Outcome:
    result: np.ndarray
    milliseconds: float


@cache
def _sides(device: str | None) -> Sides:
    host = Sides.on(device, "*", None).host
    return Sides.on(device, "*", "f16" if is_gpu(host) else "f32")


def facts_about(device: str | None) -> dict[str, str]:
    sides = _sides(device)
    opened = device_of_context(sides.core.get_default_context(sides.host)) if is_gpu(sides.host) else None
    opened = opened or device_named(device)
    own, target = opened.queue.device, target_for(opened)
    return {
        "device": f"{opened.label}, {own.max_compute_units} compute units, {own.global_mem_size / 2**30:.0f} GiB",
        "driver": own.driver_version,
        "target": "; ".join([target.name, *setbacks_of(opened)]),
        "compared with": f"the {sides.host} plugin, with the precision hint {sides.precision} where it has that",
    }


def run(side: str, name: str, shrink: int, device: str | None, seconds: float) -> Outcome | str:
    """Checks and times one sample on one side.

    `side` is "ours", "stock" or "reference". A failure comes back as its message.
    """
    sides, sample = _sides(device), (KERNELS | NETWORKS)[name](shrink)
    try:
        request = getattr(sides, side)(sample.model).create_infer_request()
        if side != "reference" and name in KERNELS and is_gpu(sides.host):
            return _on_the_device(request, sides.core.get_default_context(sides.host), sample, seconds)
        rounds = [_round(request, sample)] if side == "reference" else _rounds(lambda: _round(request, sample), seconds)
        return Outcome(request.get_output_tensor(0).data.copy(), statistics.median(rounds))
    except (MLIRError, RuntimeError) as error:
        return gist(error)


def _round(request: ov.InferRequest, sample: Sample) -> float:
    def times() -> Iterator[float]:
        for inputs in sample.calls:
            started = time.perf_counter()
            request.infer(inputs, share_inputs=True, share_outputs=True)
            yield (time.perf_counter() - started) * 1e3

    request.reset_state()
    return statistics.median(list(times())[sample.untimed :])


def _rounds(once: Callable[[], float], seconds: float) -> list[float]:
    once()  # the plugin builds a dynamic model's kernels in its first calls
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < _LEAST_ROUNDS or time.perf_counter() < end:
        times.append(once())
    return times


def _on_the_device(request: ov.InferRequest, context: ov.RemoteContext, sample: Sample, seconds: float) -> Outcome:
    """Times the sample on remote tensors, since a single kernel takes less time than its copies would."""

    def once() -> float:
        started = time.perf_counter()
        request.start_async()
        request.wait()
        return (time.perf_counter() - started) * 1e3

    ports = [*sample.model.inputs, *sample.model.outputs]
    tensors = [context.create_tensor(port.get_element_type(), port.get_shape(), {}) for port in ports]
    for port, tensor in zip(ports, tensors, strict=True):
        request.set_tensor(port.get_any_name(), tensor)
    for tensor, array in zip(tensors, sample.calls[0], strict=False):
        tensor.copy_from(ov.Tensor(array))
    times, result = _rounds(once, seconds), ov.Tensor(ports[-1].get_element_type(), ports[-1].get_shape())
    tensors[-1].copy_to(result)
    return Outcome(result.data.copy(), statistics.median(times))
