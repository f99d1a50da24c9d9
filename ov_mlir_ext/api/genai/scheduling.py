"""Readies the arguments of a language pipeline for each attention back end that it may use."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ov_mlir_ext.api.genai.arguments import Arguments
from ov_mlir_ext.api.genai.hook import UnservedError
from ov_mlir_ext.api.genai.model_files import HookedFiles
from ov_mlir_ext.api.genai.pool_size import pool_size
from ov_mlir_ext.api.genai.replace import Replacer
from ov_mlir_ext.gpu_plugin.compile import plugins_device
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.properties import Config, is_gpu

LANGUAGE_PIPELINES = ("LLMPipeline", "VLMPipeline", "ContinuousBatchingPipeline")
_MOST_TOKENS_A_STEP = 4096  # genai's default has no limit, and the scratch memory grows with it
_drafts: dict[int, tuple[Callable[..., Any], Arguments]] = {}


def remember_draft(stock: Callable[..., Any], given: Arguments) -> Any:
    """Makes a draft model as stock does. Only the pipeline that gets it can tell whether it needs a hook."""
    draft = given.without_our_keys().call(stock)
    _drafts[id(draft)] = stock, given
    weakref.finalize(draft, _drafts.pop, id(draft))
    return draft


def draft_device(given: Arguments) -> str | None:
    """The device that a pipeline's draft model was made for, if it names one."""
    known = _drafts.get(id(given.properties.get("draft_model")))
    return known and next(iter(known[1].devices.values()), None)


def back_ends(
    genai: ModuleType, name: str, given: Arguments, files: HookedFiles, replacer: Replacer
) -> list[tuple[Arguments, Replacer]]:
    """The calls to try in turn. genai's default is paged attention, and SDPA for a model that doesn't allow that."""
    options = given.properties
    place = next((key for key, value in given.values.items() if isinstance(value, genai.SchedulerConfig)), None)
    users = given.values[place] if place is not None else options.get("scheduler_config")
    back_end, draft = options.get("ATTENTION_BACKEND"), options.get("draft_model")
    if back_end == "SDPA" and draft is not None:
        raise UnservedError("it has a draft model for the SDPA back end")
    if back_end not in (None, "PA") or not files.cache_heads:
        return [(given, replacer)]

    scheduler = _copy_of(genai, users) if users is not None else _for_one_user(genai)
    if scheduler.use_cache_eviction or scheduler.use_sparse_attention:
        raise UnservedError("its scheduler evicts or skips blocks of the KV cache")
    paged = given
    if draft is not None:
        draft, replacer = _draft_again(genai, draft, files, replacer)
        paged = paged.with_properties({"draft_model": draft}, {})
    config = properties.flattened(replacer.config_for("openvino_model"), replacer.device)
    pool = pool_size(files, scheduler, plugins_device(replacer.core, replacer.device, config)[0], config)
    scheduler.num_kv_blocks, scheduler.cache_size = pool.blocks, 0
    if place is None:
        paged = paged.with_properties({"scheduler_config": scheduler}, {})
    else:
        paged = replace(paged, values=paged.values | {place: scheduler})
    attempts = [(paged, replace(replacer, pool=pool))]
    if users is None and back_end is None and draft is None and not options.get("prompt_lookup"):
        attempts.append((given.with_properties({"ATTENTION_BACKEND": "SDPA"}, {}), replacer))
    return attempts


def _for_one_user(genai: ModuleType) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _MOST_TOKENS_A_STEP, True
    return scheduler


def _copy_of(genai: ModuleType, scheduler: Any) -> Any:
    copy = genai.SchedulerConfig()
    for name, member in vars(genai.SchedulerConfig).items():
        if isinstance(member, property):
            setattr(copy, name, getattr(scheduler, name))
    return copy


def _draft_again(genai: ModuleType, draft: Any, files: HookedFiles, replacer: Replacer) -> tuple[Any, Replacer]:
    """The draft model with a hook, and a replacer that knows its properties. One for another device keeps to that."""
    if id(draft) not in _drafts:
        raise UnservedError("its draft model was made before `install`")
    stock, given = _drafts[id(draft)]
    if any(key.startswith(("eagle3", "dflash")) for key in given.properties):
        raise UnservedError("its draft model works on the main model's hidden states")
    devices = [name for name in given.devices.values() if name]
    if devices and not is_gpu(devices[0]):
        # With a config that equals the default, it would take the main model's, and so its count of blocks.
        own = given.properties.get("scheduler_config") or _for_one_user(genai)
        return given.without_our_keys().with_properties({"scheduler_config": own}, {}).call(stock), replacer
    if devices and devices[0] != replacer.device:
        raise UnservedError("its draft model is on another GPU")
    hooked = given.hooked(files).for_the_host().with_properties({}, {"scheduler_config": None})
    own_label, own_config = files.labels[-1], given.for_the_device

    def config_for(label: str) -> Config:
        return own_config if own_config and label == own_label else replacer.config_for(label)

    return hooked.call(stock), replace(replacer, config_for=config_for)
