"""Decides how many blocks genai's scheduler may hand out. It would count by its own caches, which hold nothing."""

from __future__ import annotations

import math
from typing import Any

from ov_mlir_ext.api.genai.model_files import HookedFiles
from ov_mlir_ext.api.genai.replace import PoolSize
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.engine.programs import CACHE_TYPES
from ov_mlir_ext.engine.states.pools import promised_bytes
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.program import quantised_cache
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import NARROW_INDEX_LIMIT
from ov_mlir_ext.program.states import BLOCK_SIZE
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.free_memory import free_bytes

_SHARE = 1 / 2  # of the free memory; the rest is for scratch tensors and the program's other models
_FEWEST_BLOCKS, _MOST_BLOCKS = 2**7, 2**15  # genai searches all of them for one to reuse
_GIB = 2**30


def pool_size(files: HookedFiles, scheduler: Any, device: Device, config: Config) -> PoolSize:
    """The size for a `SchedulerConfig`. A draft model gets as many blocks as the main one."""
    heads = [BLOCK_SIZE * count * _head_bytes(channels, config) for count, channels in files.cache_heads]
    free = free_bytes(device) - files.weight_bytes
    most = int(min(device.largest_buffer, device.largest_fill, NARROW_INDEX_LIMIT)) // max(heads)
    if asked := scheduler.num_kv_blocks or scheduler.cache_size * _GIB // sum(heads):
        if asked * sum(heads) > free:
            sizes = f"{asked * sum(heads) / _GIB:.1f} GiB, but {max(free, 0) / _GIB:.1f} are free on {device.label}"
            raise ConfigError(f"the scheduler's config asks for a KV cache of {sizes}")
        return PoolSize(min(asked, most), is_asked_for=True)
    fitting = math.floor(_SHARE * (free - promised_bytes(device)) / sum(heads))
    return PoolSize(min(max(fitting, _FEWEST_BLOCKS), _MOST_BLOCKS, most))


def _head_bytes(channels: int, config: Config) -> int:
    usual = DType.F32 if properties.precision(config, on_gpu=True) in (None, "f32") else DType.F16
    dtype = CACHE_TYPES.get(properties.text(config.get("KV_CACHE_PRECISION", "")).lower(), usual)
    return (
        dtype.bytes_for(channels)
        if dtype.is_float
        else quantised_cache.words_for(channels, quantised_cache.KEY_OUTLIERS) * quantised_cache.WORD
    )
