"""An ov.InferRequest for the resident route. It replaces every method that touches tensors, states or inference."""

from __future__ import annotations

import datetime
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import openvino as ov
from openvino.utils.data_helpers import OVDict, _data_dispatch

from ov_mlir_ext.base.errors import MLIRError, RunError
from ov_mlir_ext.base.worker import Workers
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.slots import Slot
from ov_mlir_ext.engine.steps.instance import AnyInstance, SteppedInstance, parts_of
from ov_mlir_ext.op.ports import declared_type
from ov_mlir_ext.op.tensors import AnyTensor, HostTensor, OpenVinoTensor, numbers_of
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.mlir_text import identifier
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.ports import Ports
from ov_mlir_ext.resident.tensors import get_tensor, set_batch, set_tensor

S = TypeVar("S", bound=Slot)
_POLLING_SECONDS = 2e-4


@dataclass
class _Notification:
    """The wait for an asynchronous call, and then its callback, on the request's own thread."""

    done: futures.Future[None] = field(init=False)
    thread: int | None = None
    is_in_callback: bool = False

    @property
    def is_elsewhere(self) -> bool:
        return self.thread != threading.get_ident()


class Request(ov.InferRequest):  # type: ignore[misc]
    """An ov.InferRequest over an instance of the engine.

    A method that is called while a call is in flight waits for it, where a plugin's request would be busy.
    """

    def __init__(
        self, base: ov.InferRequest, model: ov.CompiledModel, ports: Ports, instance: AnyInstance, gpu: Gpu
    ) -> None:
        super().__init__(base)
        self._model, self._ports, self._instance, self._lock = model, ports, instance, threading.RLock()
        self._gpu, self._in_bf16 = gpu, [n for n, x in enumerate(instance.outputs) if x.port.type.dtype is DType.BF16]
        self._callback: Callable[[Any], object] | None = None
        self._userdata: Any = None
        self._notification: _Notification | None = None
        self._failure: Exception | None = None

    # Inference

    def infer(
        self,
        inputs: Any = None,
        share_inputs: bool = False,
        share_outputs: bool = False,
        *,
        decode_strings: bool = True,
    ) -> OVDict:
        self._await_callback()
        with self._lock:
            self._take(inputs, share_inputs)
            return self._by_port(self._instance.run(share_outputs))

    def start_async(self, inputs: Any = None, userdata: Any = None, share_inputs: bool = False) -> None:
        if userdata is not None and self._callback is None:
            warnings.warn("There is no callback function to pass `userdata` into!", RuntimeWarning, stacklevel=2)
        self._await_callback()
        if userdata is not None and self._callback is not None:
            self._userdata = userdata
        self._start(inputs, share_inputs, self._callback and partial(self._callback, self._userdata))

    def _start(
        self,
        inputs: Any,
        share_inputs: bool,
        callback: Callable[[], object] | None,
        on_end: Callable[[BaseException | None], None] | None = None,
    ) -> None:
        """Starts an asynchronous call.

        A tensor that doesn't fit its port raises here, and any other failure in `wait`, as in the plugins.

        `on_end` gets what the call or its callback raised, in place of `wait`.
        """
        with self._lock:
            self._take(inputs, share_inputs)
            try:
                self._instance.start()
            except (MLIRError, RuntimeError) as error:
                self._failure = error.with_traceback(None)
            if callback is not None:
                notification = _Notification()
                notification.done = self._notifier.submit(partial(self._notify, notification, callback, on_end))
                self._notification = notification

    def _await_callback(self) -> None:
        """Lets a callback that is still to come see its own call. One that has begun may be waiting for our caller."""
        pending = self._notification
        if pending is not None and not pending.is_in_callback and pending.is_elsewhere:
            futures.wait([pending.done])

    def _finish(self) -> None:
        with self._lock:
            self._instance.finish()
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    @cached_property
    def _notifier(self) -> Workers:
        return Workers(1, "ov_mlir_ext")

    def _notify(
        self,
        notification: _Notification,
        callback: Callable[[], object],
        on_end: Callable[[BaseException | None], None] | None,
    ) -> None:
        notification.thread, failure = threading.get_ident(), None
        try:
            self._finish()
            notification.is_in_callback = True
            callback()
        except BaseException as error:
            if on_end is None:
                raise
            failure = error
        if on_end is not None:
            on_end(failure)

    def wait(self) -> None:
        super().wait()  # it raises if someone started the base request, which holds none of our tensors
        pending = self._notification
        if pending is not None and pending.is_elsewhere:
            pending.done.result()
        else:
            self._finish()

    def wait_for(self, timeout: int) -> bool:
        deadline, pending = time.monotonic() + timeout / 1e3, self._notification
        if pending is not None and pending.is_elsewhere and futures.wait([pending.done], timeout / 1e3).not_done:
            return False
        while not self._instance.is_done:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLLING_SECONDS)
        self.wait()
        return True

    def cancel(self) -> None:
        """Does nothing. OpenCL can't take back what is enqueued, so the call completes."""

    def set_callback(self, callback: Callable[[Any], object], userdata: Any) -> None:
        self._callback, self._userdata = callback, userdata

    @property
    def userdata(self) -> Any:
        return self._userdata

    @property
    def latency(self) -> float:
        return self._settled.seconds * 1e3

    def get_compiled_model(self) -> ov.CompiledModel:
        return self._model

    @property
    def _settled(self) -> AnyInstance:
        with self._lock:
            self._instance.finish()
        return self._instance

    # Tensors

    def _take(self, inputs: Any, is_shared: bool) -> None:
        """Readies the request for a new call, with these inputs."""
        slots, self._failure, self._notification = self._settled.inputs, None, None
        try:
            if inputs is not None:
                self._give(inputs, is_shared)
        except BaseException:
            for slot in slots:
                slot.keep()
            raise

    def _give(self, inputs: Any, is_shared: bool) -> None:
        """Puts the inputs into their slots.

        Arrays go straight to their slots. OpenVINO converts anything else, through the methods below.
        """
        slots = self._instance.inputs
        given = {0: inputs} if isinstance(inputs, np.ndarray) and len(slots) == 1 else inputs
        if isinstance(given, list | tuple) and all(isinstance(value, np.ndarray) for value in given):
            given = dict(enumerate(given))
        if isinstance(given, dict):
            inputs = {key: value for key, value in given.items() if not self._takes_array(key, value, is_shared)}
            if not inputs:
                return
        converted = _data_dispatch(self, inputs, is_shared)
        if isinstance(converted, dict):
            self.set_tensors(converted)
        else:
            self.set_input_tensor(converted)

    def _takes_array(self, key: object, value: object, is_shared: bool) -> bool:
        """Gives a plain array to its slot, and returns whether it could.

        Unless it is shared, an array must be copied into a tensor that the user holds.
        """
        number = self._ports.inputs_by_key.get(key) if isinstance(key, str | int) else None
        if number is None or not isinstance(value, np.ndarray) or not value.ndim or value.dtype.kind not in "biuf":
            return False
        slot = self._instance.inputs[number]
        if slot.port.type.dtype is DType.BF16 or (not is_shared and isinstance(slot.tensor, OpenVinoTensor)):
            return False
        slot.give(value, is_shared)
        return True

    def _by_port(self, results: list[np.ndarray]) -> OVDict:
        for n in self._in_bf16:
            results[n] = results[n].view(np.float16)  # as OpenVINO labels bf16
        return OVDict(dict(zip(self._ports.outputs, results, strict=True)))

    @property
    def results(self) -> OVDict:
        with self._lock:
            return self._by_port(self._instance.results(is_shared=False))

    def _slot(self, key: object) -> Slot:
        instance = self._settled
        return [*instance.inputs, *instance.outputs][self._ports.number_of(key)]

    def get_tensor(self, name: object = None, *, port: object = None) -> AnyTensor:
        return get_tensor(self._slot(name if port is None else port))

    def set_tensor(self, name: object = None, tensor: AnyTensor = None, *, port: object = None) -> None:
        set_tensor(self._slot(name if port is None else port), tensor, self._gpu)

    def get_input_tensor(self, index: int | None = None) -> AnyTensor:
        return get_tensor(_numbered(self._settled.inputs, index, "input"))

    def get_output_tensor(self, index: int | None = None) -> AnyTensor:
        return get_tensor(_numbered(self._settled.outputs, index, "output"))

    def set_input_tensor(self, index: Any = None, tensor: AnyTensor = None) -> None:
        index, tensor = (None, index) if tensor is None else (index, tensor)
        set_tensor(_numbered(self._settled.inputs, index, "input"), tensor, self._gpu)

    def set_output_tensor(self, index: Any = None, tensor: AnyTensor = None) -> None:
        index, tensor = (None, index) if tensor is None else (index, tensor)
        set_tensor(_numbered(self._settled.outputs, index, "output"), tensor, self._gpu)

    def set_tensors(self, inputs: Any = None, tensors: Sequence[AnyTensor] | None = None, **named: object) -> None:
        """Takes a dict of tensors, or a port and a batch of tensors for it."""
        if tensors is not None:
            key = next(iter(named.values()), inputs)  # `port` or `tensor_name`
            set_batch(_numbered(self._settled.inputs, self._ports.number_of(key), "input"), list(tensors), self._gpu)
            return
        for key, tensor in inputs.items():
            (self.set_input_tensor if isinstance(key, int) else self.set_tensor)(key, tensor)

    def set_input_tensors(self, inputs: Any = None, tensors: Any = None, *, idx: int | None = None) -> None:
        """Takes a dict of tensors, or a batch of tensors, perhaps after the number of its input."""
        if isinstance(inputs, Mapping):
            for index, tensor in inputs.items():
                self.set_input_tensor(index, tensor)
            return
        index, batch = (None, inputs) if tensors is None else (inputs if idx is None else idx, tensors)
        set_batch(_numbered(self._settled.inputs, index, "input"), list(batch), self._gpu)

    def set_output_tensors(self, outputs: Mapping[int, AnyTensor]) -> None:
        for index, tensor in outputs.items():
            self.set_output_tensor(index, tensor)

    @property
    def input_tensors(self) -> list[AnyTensor]:
        return [*map(get_tensor, self._settled.inputs)]

    @property
    def output_tensors(self) -> list[AnyTensor]:
        return [*map(get_tensor, self._settled.outputs)]

    @property
    def model_inputs(self) -> list[ov.ConstOutput]:
        return list(self._ports.inputs)

    @property
    def model_outputs(self) -> list[ov.ConstOutput]:
        return list(self._ports.outputs)

    def _is_single_input(self) -> bool:
        return len(self._ports.inputs) == 1

    # States and profiling

    def query_state(self) -> list[VariableState]:
        return [
            VariableState(self, part, n) for part in parts_of(self._instance) for n in range(len(part.states.records))
        ]

    def reset_state(self) -> None:
        with self._lock:
            for states in (part.states for part in parts_of(self._settled)):
                states.reset(range(len(states.values)))

    def get_profiling_info(self) -> list[ov.ProfilingInfo]:
        """A line for each launch of the last call, under the name of the last node whose work it does.

        Each call of the CPU plugin has one too.
        """
        lines, instance = [], self._settled
        on_host = instance.models.host_seconds if isinstance(instance, SteppedInstance) else {}
        for name, seconds in on_host.items() if self._gpu.device.has_profiling else ():
            lines.append(line := ov.ProfilingInfo())
            line.status, line.node_type, line.node_name = ov.ProfilingInfo.Status.EXECUTED, "HostCall", name
            line.exec_type, line.real_time = "cpu_plugin", datetime.timedelta(seconds=seconds)
        for function, timed in (pair for part in parts_of(instance) for pair in part.timed):
            pattern = identifier(function.signature.name)
            for launch, event in timed:
                lines.append(line := ov.ProfilingInfo())
                line.status, line.node_type = ov.ProfilingInfo.Status.EXECUTED, "MLIROp"
                line.node_name = "".join(function.stored.nodes_of(launch)[-1:]) or launch.kernel.kind
                line.exec_type = f"mlir_{pattern}_{launch.kernel.kind}__{launch.kernel.digest[:12]}"
                line.real_time = datetime.timedelta(microseconds=(event.profile.end - event.profile.start) / 1e3)
        return lines

    @property
    def profiling_info(self) -> list[ov.ProfilingInfo]:
        return self.get_profiling_info()


def _numbered(slots: Sequence[S], index: int | None, kind: str) -> S:
    if index is None and len(slots) != 1:
        raise RunError(f"the model has {len(slots)} {kind}s, so say which one is meant")
    if not 0 <= (index or 0) < len(slots):
        raise RunError(f"the model has no {kind} number {index}")
    return slots[index or 0]


class VariableState:
    """A state, with the interface of OpenVINO's class, which can't be subclassed. Reading `state` gives a copy."""

    def __init__(self, request: Request, owner: Instance, number: int) -> None:
        self._request, self._owner, self._number = request, owner, number
        self._state = owner.states.values[number].state

    @property
    def _settled(self) -> Instance:
        self._request._instance.finish()
        return self._owner

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def state(self) -> ov.Tensor:
        with self._request._lock:
            numbers = self._settled.states.read(self._number)
        tensor = ov.Tensor(declared_type(self._state.type), ov.Shape(numbers.shape))
        HostTensor(tensor, numbers.dtype).write(numbers)
        return tensor

    @state.setter
    def state(self, tensor: AnyTensor) -> None:
        type_, numbers = self._state.type, numbers_of(tensor)
        if not type_.allows(numbers.shape):
            raise RunError(f"the state {self.name!r} has the shape {type_.shape_text}, not {list(numbers.shape)}")
        with self._request._lock:
            self._settled.set_state(self._number, numbers.astype(type_.numpy_type, copy=False))

    def reset(self) -> None:
        with self._request._lock:
            self._settled.states.reset([self._number])

    def __repr__(self) -> str:
        return f"<VariableState: {self.name!r}>"
