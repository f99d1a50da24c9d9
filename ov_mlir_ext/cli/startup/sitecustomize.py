"""`ov-mlir run` puts this folder on PYTHONPATH, so each Python process calls `install` once it imports OpenVINO."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_OURS = "ov_mlir_ext"


def _install_after(module: ModuleType) -> None:
    if module.__name__ != _OURS and _OURS in sys.modules:  # it is what imports OpenVINO, and its own turn will come
        return
    try:
        importlib.import_module(_OURS).install()
    except ImportError as error:
        print(f"ov-mlir: {sys.executable} runs without MLIR: {error}", file=sys.stderr)


class _Finder:
    def find_spec(self, name: str, *arguments: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in ("openvino", _OURS):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                _install_after(module)

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_the_one_that_we_hide() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_one_that_we_hide()
