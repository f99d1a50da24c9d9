"""Keeps openvino-genai from ignoring a LoRA adapter on a converted model.

It applies an adapter by finding MatMuls and convolutions by name. Those inside an MLIROp can't be found, and it would
go on with the base model. Its Core is in C++, so the Python constructors are the only place to notice that.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import openvino as ov
import wrapt

from ov_mlir_ext.api.core import Core
from ov_mlir_ext.base.errors import RunError
from ov_mlir_ext.op.ir_file import holds_our_op
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.openvino_patches import wraps_method
from ov_mlir_ext.op.spec import constant_inputs

_made_from = weakref.WeakKeyDictionary[object, list[Any]]()  # image pipelines get their adapters later, in `compile`


@cache
def guard_genai() -> None:
    wrapt.register_post_import_hook(_wrap_classes, "openvino_genai")


def _wrap_classes(genai: ModuleType) -> None:
    for name, found in vars(genai).items():
        if isinstance(found, type) and (name.endswith("Pipeline") or hasattr(found, "compile")):
            for method in {"__init__", "compile"} & vars(found).keys():
                wraps_method(found, method)(_refusing_adapters)


def _refusing_adapters(stock: Any, self: object, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    sources = _made_from.setdefault(self, [value for value in given if isinstance(value, str | os.PathLike)])
    if any(isinstance(config, Mapping) and config.get("adapters") for config in (kwargs, *given)):
        weights = next((value for value in given if isinstance(value, ov.Tensor)), None)
        if any(map(_hides_weights, _ops_in(sources, weights))):
            raise RunError(
                "a LoRA adapter can't be applied to this converted model, whose weights lie inside an MLIROp. "
                "Use the original model under `install()`, or merge the adapter before exporting"
            )
    return stock(self, *args, **kwargs)


def _ops_in(sources: list[Any], weights: ov.Tensor | None) -> Iterator[MLIROp]:
    """The MLIROps in the models that a pipeline was given.

    `sources` are folders, or a model's text, among other arguments.
    """
    for source in sources:
        if os.path.isdir(source):
            for path in filter(holds_our_op, Path(source).rglob("*.xml")):
                yield from mlir_ops(Core().read_model(path))
        elif weights is not None and holds_our_op(source):
            yield from mlir_ops(Core().read_model(os.fsencode(source), weights))


def _hides_weights(op: MLIROp) -> bool:
    interface = op.interface
    if op.keeps_caches or interface.only_attends:
        return op.keeps_caches
    return any(sum(size.constant != 1 for size in interface.inputs[n].shape) > 1 for n in constant_inputs(op))
