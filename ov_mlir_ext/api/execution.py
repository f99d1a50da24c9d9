"""Tells what a compiled model really runs as MLIR kernels, after any fallback to native nodes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import openvino as ov

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device

_KEY = "ov_mlir_ext.execution"
_ROUTES = {"resident": "resident", "plugin": "inside the GPU plugin", "evaluate": "through MLIROp.evaluate"}


@dataclass(frozen=True)
class RunningPartition:
    """One partition that runs as MLIR kernels.

    `kernels` are the kinds of kernel that it launches. `route` is "resident", "plugin" or "evaluate".
    """

    pattern: str
    nodes: tuple[str, ...]
    kernels: tuple[str, ...]
    device: str
    target: str
    route: str


@dataclass(frozen=True)
class Execution:
    """What a compiled model runs as MLIR kernels. It is false if no partition does, and `reason` then says why.

    On a GPU, `route_reason` says why the partitions took their route.
    """

    partitions: tuple[RunningPartition, ...] = ()
    reason: str | None = None
    route_reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.partitions)

    def __str__(self) -> str:
        lines = []
        for place in dict.fromkeys((part.device, part.target, part.route) for part in self.partitions):
            here = [part for part in self.partitions if (part.device, part.target, part.route) == place]
            kinds = Counter(kind for part in here for kind in part.kernels)
            kernels = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
            device, target, route = place
            lines.append(f"MLIR kernels: {kernels}, for {_counted(here)}")
            lines.append(f"device: {device}, target {target}, {_ROUTES[route]}{_since(self)}")
        return "\n".join(lines) or summary(self)


def _since(execution: Execution) -> str:
    return f", since {execution.route_reason}" if execution.route_reason else ""


def _counted(partitions: list[RunningPartition]) -> str:
    return ", ".join(f"{count} x {name!r}" for name, count in Counter(part.pattern for part in partitions).items())


def summary(execution: Execution) -> str:
    """One line, for the report of `ov-mlir run`."""
    if not execution:
        return f"no MLIR, since {execution.reason}"
    nodes = {name for part in execution.partitions for name in part.nodes}
    route = _ROUTES[execution.partitions[0].route] + _since(execution)
    return f"{len(nodes)} nodes on MLIR, as {_counted(list(execution.partitions))}, {route}"


def running(nodes: Sequence[str], programs: Sequence[Program], device: Device, route: str) -> RunningPartition:
    kinds, first = tuple(launch.kernel.kind for program in programs for launch in program.launches), programs[0]
    return RunningPartition(first.interface.name, tuple(nodes), kinds, device.label, first.target, route)


def record(compiled: ov.CompiledModel, execution: Execution) -> None:
    """Stores the execution on an output's node, which all Python objects for this model share, such as
    `request.get_compiled_model()`.
    """
    for port in compiled.outputs[:1]:
        port.get_node().get_rt_info()[_KEY] = json.dumps(msgspec.to_builtins(execution))


def what_runs(compiled: ov.CompiledModel) -> Execution:
    """The partitions of `compiled` that run as MLIR kernels, and their device. `explain` only predicts this."""
    if not isinstance(compiled, ov._pyopenvino.CompiledModel):
        raise TypeError(f"expected an openvino.CompiledModel, not {type(compiled).__name__}")
    notes = compiled.outputs[0].get_node().get_rt_info() if compiled.outputs else {}
    if _KEY not in notes:
        raise ConfigError("this model doesn't come from `compile_model` of a Core that has the extension MLIROp")
    return msgspec.convert(json.loads(notes[_KEY].astype(str)), Execution)
