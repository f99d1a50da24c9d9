"""What `compile_model` returns on the resident route."""

from __future__ import annotations

import io
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError, RunError
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import LoadedModel
from ov_mlir_ext.engine.steps.instance import AnyInstance, Models, SteppedInstance
from ov_mlir_ext.engine.steps.outline import Outline
from ov_mlir_ext.op.evaluate import write_results
from ov_mlir_ext.op.lifetime import editing_graphs
from ov_mlir_ext.op.openvino_patches import patch_infer_queue
from ov_mlir_ext.op.tensors import numbers_of
from ov_mlir_ext.resident import blob
from ov_mlir_ext.resident.base_model import compile_base
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.host_calls import NativeCall
from ov_mlir_ext.resident.infer_queue import InferQueue
from ov_mlir_ext.resident.ports import Ports
from ov_mlir_ext.resident.request import Request


class ResidentModel(ov.CompiledModel):  # type: ignore[misc]
    """An ov.CompiledModel over the engine's loaded `parts`, and over the CPU plugin's, which are `native`."""

    def __init__(
        self,
        core: ov.Core,
        outline: Outline,
        parts: Sequence[LoadedModel],
        native: Sequence[ov.CompiledModel],
        gpu: Gpu,
        is_from_cache: bool = False,
    ) -> None:
        with editing_graphs():
            base = compile_base(core, outline, partial(_evaluate, weakref.ref(self)))
            # Our requests keep their tensors to themselves, so their bases must refuse to run.
            self._refusing = compile_base(core, outline, _refuse)
        super().__init__(base)
        self.outline, self.parts, self._native, self._gpu = outline, parts, native, gpu
        self._ports = Ports(base)  # a port keeps the object that gave it alive
        self._properties = {"NETWORK_NAME": outline.name, "LOADED_FROM_CACHE": is_from_cache}
        self.completion: Future[None] | None = None  # of its drafts
        self._making_request = threading.Lock()
        patch_infer_queue(ResidentModel, InferQueue, InferQueue._open, has_own_requests=True)

    def create_infer_request(self) -> ov.InferRequest:
        return self._request_of(self)

    def _request_of(self, model: ov.CompiledModel) -> Request:
        return Request(self._refusing.create_infer_request(), model, self._ports, self.new_instance(), self._gpu)

    def new_instance(self) -> AnyInstance:
        native = self._native
        if len(self.outline.steps) == 1:
            return Instance(self.parts[0], self._gpu.has_users_queue)
        models = Models(self.parts, lambda number: NativeCall(native[number]))
        return SteppedInstance(self.outline, models, self._gpu.has_users_queue)

    @property
    def _own_request(self) -> ov.InferRequest:
        """The request that calling the model uses.

        It knows the model through a proxy, since a cycle would keep the weights until the next collection.
        """
        with self._making_request:
            if self._infer_request is None:  # type: ignore[has-type]
                self._infer_request = self._request_of(weakref.proxy(self))
        return self._infer_request

    def __call__(
        self, inputs: Any = None, share_inputs: bool = True, share_outputs: bool = False, *, decode_strings: bool = True
    ) -> Any:
        return self._own_request.infer(inputs, share_inputs, share_outputs)

    def query_state(self) -> Any:
        return self._own_request.query_state()

    def reset_state(self) -> None:
        self._own_request.reset_state()

    def get_context(self) -> ov.RemoteContext:
        return self._gpu.context

    def get_property(self, property: Any) -> Any:
        name = property if isinstance(property, str) else property()
        return self._properties[name] if name in self._properties else self._gpu.get_property(name)

    def set_property(self, *args: Any, **kwargs: Any) -> None:
        self._gpu.configured.set_property(*args, **kwargs)

    def get_runtime_model(self) -> ov.Model:
        model, names = super().get_runtime_model(), [x for part in self.parts for x in part.spec.step.stored.node_names]
        kinds = Counter(x.kernel.kind for part in self.parts for runner in part.runners for x in runner.launches)
        for notes in (node.get_rt_info() for node in model.get_ops()):
            if notes["layerType"].astype(str) in ("Reference", "MLIROp"):
                notes["layerType"], notes["originalLayersNames"] = "MLIROp", ",".join(names)
                notes["primitiveType"] = ",".join(f"mlir_{kind}*{count}" for kind, count in kinds.items())
        return model

    def export_model(self, model_stream: io.BytesIO | None = None) -> io.BytesIO | None:
        if not isinstance(model_stream, io.BytesIO | None):
            raise TypeError(f"`model_stream` must be an io.BytesIO, not {type(model_stream).__name__}")
        if self._gpu.wants_weightless_blobs:
            raise ConfigError(
                "a resident model's blob holds its weights, but CACHE_MODE or ENABLE_WEIGHTLESS asks for one without. "
                "CACHE_DIR stores none"
            )
        stream = io.BytesIO() if model_stream is None else model_stream
        if self.completion:
            self.completion.result()
        with self._gpu.device.lock:  # a call may be about to widen the weights
            blob.write(self.outline, self.parts, self._native, stream, self._gpu.cipher)
        stream.seek(0)
        return stream if model_stream is None else None


def _refuse(*_: object) -> NoReturn:
    raise RunError("this call went round the request's own methods: use those, or compile with MLIR_ROUTE=plugin")


def _evaluate(owner: weakref.ref[ResidentModel], outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> None:
    """Serves a request that the CPU plugin made. That doesn't tell which request calls, so there can be no states."""
    if (model := owner()) is None or any(part.spec.states for part in model.parts):
        raise RunError(
            "a resident model's requests must come from the object that `compile_model` returned, if that is gone or "
            "the model has states. MLIR_ROUTE=plugin has no such limit"
        )
    instance = model.new_instance()
    for slot, tensor in zip(instance.inputs, inputs, strict=True):
        slot.give(numbers_of(tensor), is_shared=True)
    write_results(outputs, instance.run(is_shared=True))
