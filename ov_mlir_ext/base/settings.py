"""Environment variables, and the parsing that they share with config keys. Variables are read at each use."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ov_mlir_ext.base.errors import ConfigError

log = logging.getLogger("ov_mlir_ext")

REPORT_FILE_VARIABLE = "_OV_MLIR_REPORT_FILE"  # all processes under `ov-mlir run` append to this file
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
_NUMBER = r"[0-9]{1,9}(\.[0-9]+)?"
PRECISIONS = (None, "f16", "bf16", "f32")
ROUTES = ("auto", "resident", "plugin")


def parse_switch(value: object, name: str) -> bool:
    text = str(value).strip().lower()
    if text not in _ON + _OFF:
        raise ConfigError(f"{name} is {value!r}, but must be one of {', '.join(_ON)} or {', '.join(_OFF)}")
    return text in _ON


def variable(name: str) -> str | None:
    """An environment variable's value. An empty variable counts as unset."""
    return os.environ.get(name, "").strip() or None


def switch(name: str) -> bool:
    return parse_switch(variable(name) or "0", name)


def chains() -> bool | None:
    """Whether the user wants chains of kernels everywhere or nowhere. None leaves it to the cost model and tuning."""
    given = variable("OV_MLIR_CHAINS")
    return None if given is None else parse_switch(given, "OV_MLIR_CHAINS")


def patterns_variable() -> str | None:
    """The patterns that the environment asks for.

    Empty means every op in our spelling, and the default in upstream's.
    """
    return os.environ.get("OV_MLIR_PATTERNS", variable("OV_GPU_MLIR_PATTERNS"))


def dump_folder() -> Path | None:
    folder = variable("OV_MLIR_DUMP_DIR")
    return Path(folder).expanduser() if folder else None


def cache_size() -> int:
    """The disk cache's cap, in bytes."""
    text = variable("OV_MLIR_CACHE_SIZE") or "1024"
    if not re.fullmatch(_NUMBER, text):
        raise ConfigError(f"OV_MLIR_CACHE_SIZE is {text!r}, but must be a number of MiB")
    return int(float(text) * 2**20)


def tuning_seconds(config: Mapping[str, object], default: float) -> float | None:
    """The time budget for tuning, or None unless tuning is on."""
    if not parse_switch(config.get("MLIR_TUNE", variable("OV_MLIR_TUNE") or "0"), "MLIR_TUNE"):
        return None
    text = str(config.get("MLIR_TUNE_SECONDS", variable("OV_MLIR_TUNE_SECONDS") or default))
    if not re.fullmatch(_NUMBER, text):
        raise ConfigError(f"MLIR_TUNE_SECONDS is {text!r}, but must be a number of seconds")
    return float(text)


def builds_in_background(config: Mapping[str, object]) -> bool:
    """Tuning builds all kernels anyway, and its choices hold only for the full programs."""
    given = config.get("MLIR_BACKGROUND", variable("OV_MLIR_BACKGROUND") or "1")
    return parse_switch(given, "MLIR_BACKGROUND") and tuning_seconds(config, 0) is None


def route(given: object = None) -> str:
    text = str((variable("OV_MLIR_ROUTE") or "auto") if given is None else given)
    if text.strip().lower() not in ROUTES:
        raise ConfigError(f"MLIR_ROUTE is {text!r}, but must be one of {', '.join(ROUTES)}")
    return text.strip().lower()


def check_precision(precision: str | None) -> None:
    if precision not in PRECISIONS:
        raise ConfigError(f'precision is {precision!r}, but must be "f16", "bf16", "f32" or None')


def apply_debug_switch() -> None:
    if switch("OV_MLIR_DEBUG"):
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
            log.addHandler(handler)
