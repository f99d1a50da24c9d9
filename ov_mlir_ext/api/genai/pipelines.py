"""Wraps genai's constructors, so that a pipeline for a GPU runs on our kernels, or else says why it doesn't."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import openvino as ov
import wrapt

from ov_mlir_ext.api import report
from ov_mlir_ext.api.core import Core
from ov_mlir_ext.api.fallback import can_fall_back
from ov_mlir_ext.api.genai.arguments import Arguments
from ov_mlir_ext.api.genai.hook import Hook, Takeover, UnservedError, taking_over
from ov_mlir_ext.api.genai.interrupts import signals_deferred
from ov_mlir_ext.api.genai.model_files import HookedFiles
from ov_mlir_ext.api.genai.replace import Replacer
from ov_mlir_ext.api.genai.scheduling import LANGUAGE_PIPELINES, back_ends, draft_device, remember_draft
from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import DeviceError, RunError, gist
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.lifetime import editing_graphs, sweep
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.openvino_patches import wraps_method
from ov_mlir_ext.op.properties import Config, is_gpu

_UNSERVED = ("OmniPipeline", "Text2SpeechPipeline", "Text2VideoPipeline", "LTXVideo")  # parts of classes' names
_RUNS_MODELS = re.compile(r"generate|step|add_request|embed.*|rerank|start_.*_async|infer|encode|decode")


@dataclass
class _Hooked:
    """What we keep for an object of genai's whose models have hooks. `waiting` are those that aren't compiled yet."""

    files: HookedFiles = field(default_factory=HookedFiles)
    waiting: set[str] = field(default_factory=set)
    is_served: bool = False


_hooked = weakref.WeakKeyDictionary[object, _Hooked]()


@cache
def serve_genai() -> None:
    wrapt.register_post_import_hook(_wrap, "openvino_genai")


def _wrap(genai: ModuleType) -> None:
    for name, found in vars(genai).items():
        if isinstance(found, type) and (name.endswith("Pipeline") or hasattr(found, "compile")):
            for method, wrapper in (("__init__", _construct), ("compile", _compile), ("export_model", _export)):
                if method in vars(found):
                    wraps_method(found, method)(partial(wrapper, genai, name))
            for method in [*filter(_RUNS_MODELS.fullmatch, vars(found))]:
                wraps_method(found, method)(_run)
    stock = genai.draft_model
    genai.draft_model = wraps(stock)(lambda *args, **kwargs: remember_draft(stock, Arguments.of(args, kwargs)))  # type: ignore[attr-defined]


@cache
def _core(genai: ModuleType) -> Core:
    """Our Core. Also teaches genai's own the hook, by the one constructor that takes extensions before it fails."""
    with contextlib.suppress(RuntimeError):
        extensions = [ov.OpExtension(Hook), ov.OpExtension(MLIROp)]
        genai.LLMPipeline(Path(__file__) / "no model", "CPU", extensions=extensions)
    return Core()


def _gpu_in(genai: ModuleType, given: Arguments) -> str | None:
    """The GPU that the call asks for, if the switch is on. With no device at all, that may still be any."""
    names = [*given.devices.values()] or ["GPU"]
    firsts = [(*properties.candidates(x), "GPU")[0] if x.partition(":")[0] == "AUTO" else x for x in names]
    if not any(map(is_gpu, firsts)):
        return None
    config = properties.flattened(given.for_the_device, gpu := next(filter(is_gpu, firsts)))
    switch = config.get("GPU_ENABLE_MLIR", settings.variable("OV_GPU_ENABLE_MLIR") or "0")
    is_on = settings.parse_switch(properties.text(switch), "GPU_ENABLE_MLIR")
    return gpu if is_on and any(map(is_gpu, _core(genai).available_devices)) else None


def _construct(genai: ModuleType, name: str, stock: Any, self: object, *args: Any, **kwargs: Any) -> None:
    takes_a_dict = name == "ContinuousBatchingPipeline" and not any(
        isinstance(x, genai.Tokenizer) for x in (*args, *kwargs.values())
    )
    given, construct = Arguments.of(args, kwargs, takes_a_dict), partial(stock, self)
    gpu = _gpu_in(genai, given)
    if gpu and given.devices:
        _serve_or_warn(name, given, construct, partial(_construct_served, genai, name, self, construct, given, gpu))
        return
    copied = next((own for other, own in list(_hooked.items()) if any(x is other for x in given.values.values())), None)
    if gpu and not copied and hasattr(self, "compile") and not any(part in name for part in _UNSERVED):
        with contextlib.suppress(Exception):  # stock then reports a bad folder, and `compile` any other cause
            own, takeover = _Hooked(), Takeover(lambda *_: None)
            hooked = given.hooked(own.files, with_siblings=not name.endswith("Pipeline"))
            with editing_graphs(), taking_over(takeover):
                hooked.call(construct)
            _hooked[self], own.waiting = own, takeover.read
            return
    given.without_our_keys().call(construct)
    if copied:
        _hooked[self] = copied
    _note_stock(name, given)


def _note_stock(name: str, given: Arguments) -> None:
    """Puts a pipeline that didn't ask for our kernels into the summary."""
    if device := next(iter(given.devices.values()), None):
        report.note(
            name, device, f"no MLIR, since {'the switch is off' if is_gpu(device) else 'the switch affects only GPUs'}"
        )
        if not is_gpu(device) and is_gpu(draft_device(given)) and settings.switch("OV_GPU_ENABLE_MLIR"):
            settings.log.warning("%s's draft model runs as in stock, since the main model isn't on a GPU", name)


def _construct_served(genai: ModuleType, name: str, self: object, construct: Any, given: Arguments, gpu: str) -> None:
    if any(part in name for part in _UNSERVED):
        raise UnservedError("we don't serve this kind of pipeline")
    own, core = _Hooked(is_served=True), _core(genai)
    if "blob_path" in given.properties or isinstance(given.values.get(0), ov.Tensor):
        raise UnservedError("its models are imported from blobs")
    hooked = given.hooked(own.files, with_siblings=not name.endswith("Pipeline")).for_the_host()
    if not own.files.labels:
        raise UnservedError("its model isn't in OpenVINO's IR format")
    replacer = Replacer(core, gpu, partial(_config_for, given.for_the_device))
    attempts = (
        back_ends(genai, name, hooked, own.files, replacer) if name in LANGUAGE_PIPELINES else [(hooked, replacer)]
    )
    for n, (arguments, own_replacer) in enumerate(attempts, 1):
        try:
            _take_over(self, own, own_replacer, partial(arguments.call, construct))
            return
        except (UnservedError, RuntimeError) as error:  # genai's own, if its transformation doesn't fit the model
            if n == len(attempts) or (isinstance(error, DeviceError) and not can_fall_back(error)):
                raise
            settings.log.info("%s uses the SDPA back end, since %s", name, gist(error))


def _compile(genai: ModuleType, name: str, stock: Any, self: object, *args: Any, **kwargs: Any) -> Any:
    given, compile_ = Arguments.of(args, kwargs), partial(stock, self)
    if (gpu := _gpu_in(genai, given)) is None:
        _note_stock(name, given)
        return given.without_our_keys().call(compile_)

    def served() -> Any:
        if self not in _hooked or not _hooked[self].waiting:
            raise UnservedError("we don't serve this kind of pipeline, nor one that is put together from parts")
        if len(set(given.devices.values())) > 1:
            raise UnservedError("its models go to different devices")
        if "blob_path" in given.properties:
            raise UnservedError("its models are imported from blobs")
        replacer = Replacer(_core(genai), gpu, partial(_config_for, given.for_the_device))
        return _take_over(self, _hooked[self], replacer, partial(given.for_the_host().call, compile_))

    return _serve_or_warn(name, given, compile_, served)


def _export(genai: ModuleType, name: str, stock: Any, self: object, *args: Any, **kwargs: Any) -> Any:
    if self in _hooked and _hooked[self].is_served:
        raise RunError(f"this {name} runs on MLIR kernels, which genai can't export. Give it GPU_ENABLE_MLIR=False")
    return stock(self, *args, **kwargs)


def _run(stock: Any, self: object, *args: Any, **kwargs: Any) -> Any:
    with signals_deferred() if self in _hooked else contextlib.nullcontext():
        return stock(self, *args, **kwargs)


def _take_over(self: object, own: _Hooked, replacer: Replacer, call: Callable[[], Any]) -> Any:
    takeover = Takeover(replacer)
    with editing_graphs(), taking_over(takeover):
        result = call()
    for label in sorted((own.waiting | takeover.read) - takeover.taken):
        settings.log.warning("%r may run on the CPU, since genai compiled it in a way that we can't follow", label)
    own.waiting, own.is_served, _hooked[self] = set(), True, own
    weakref.finalize(self, sweep).atexit = False
    return result


def _serve_or_warn(name: str, given: Arguments, stock: Callable[..., Any], served: Callable[[], Any]) -> Any:
    """Tries our kernels, and then stock. If stock fails too, the fault is the caller's, and its error tells."""
    try:
        return served()
    except Exception as error:
        if not isinstance(error, UnservedError) and not can_fall_back(error):
            raise
        settings.log.debug("%s", error, exc_info=error)
        reason = str(error) if isinstance(error, UnservedError) else f"serving it failed ({gist(error)})"
    sweep()
    result = given.without_our_keys().call(stock)
    settings.log.warning("%s runs as in stock openvino-genai, with no MLIR kernel, since %s", name, reason)
    report.note(name, next(iter(given.devices.values())), f"no MLIR, since {reason}")
    return result


def _config_for(config: Config, label: str) -> Config:
    """The properties for one model. MODEL_PROPERTIES has those of each role, which a file's name tells."""
    role = Path(label).stem.removeprefix("openvino_").removesuffix("model").removesuffix("_")
    roles = {name.removesuffix("_model"): x for name, x in config.get("MODEL_PROPERTIES", {}).items()}
    general = {key: value for key, value in config.items() if key != "MODEL_PROPERTIES"}
    return general | properties.plain(roles.get(role or "language"))
