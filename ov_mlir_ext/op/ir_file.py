"""Looks at an IR file's text, for what OpenVINO's reader doesn't tell."""

from __future__ import annotations

import io
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openvino as ov

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.op.mlir_op import mlir_ops

_PRECISIONS = {"f32": "FP32", "f16": "FP16", "boolean": "BOOL"}


def _text_of(model: Any) -> bytes:
    if isinstance(model, io.BytesIO):
        return model.getvalue()
    text = os.fsencode(model) if isinstance(model, str | bytes | os.PathLike) else b""
    return Path(os.fsdecode(text)).read_bytes() if text.lower().endswith(b".xml") and os.path.isfile(text) else text


def holds_our_op(model: Any) -> bool:
    """Whether a model or a file has an MLIROp.

    For a file, this looks at the text alone, so that the switch being off costs no second reading of a model.
    """
    if isinstance(model, ov.Model | ov._pyopenvino.Model):
        return bool(mlir_ops(model))
    return re.search(rb"""version=["']ov_mlir_ext["']""", _text_of(model)) is not None


def check_ports(source: Any, model: ov.Model) -> None:
    """Raises if an op's MLIR gives other outputs than its file declares.

    OpenVINO infers a node's outputs anew, and ignores what the file declares.
    """
    ops, declared = mlir_ops(model), defaultdict(list)
    if not ops or not (text := _text_of(source)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return
    try:
        for layer in ElementTree.fromstring(text).iterfind("layers/layer[@version='ov_mlir_ext']"):
            declared[layer.get("name")].append(layer.findall("output/port"))
    except ElementTree.ParseError:  # OpenVINO writes control characters in names as they are, which isn't XML
        return
    for op in ops:
        layers = declared.get(op.get_friendly_name())
        if layers and not any(
            len(ports) == len(op.outputs()) and all(map(_fits, ports, op.outputs())) for ports in layers
        ):
            gives = ", ".join(f"{o.get_element_type().get_type_name()}{o.get_partial_shape()}" for o in op.outputs())
            raise CompileError(
                f"the MLIR of {op.get_friendly_name()!r} gives {gives}, but the file declares other outputs"
            )


def _fits(port: ElementTree.Element, output: ov.Output) -> bool:
    name, sizes = output.get_element_type().get_type_name(), [(size.text or "").strip() for size in port.iter("dim")]
    shape = ov.PartialShape([int(size) if re.fullmatch("[0-9]{1,18}", size) else -1 for size in sizes])
    precision = _PRECISIONS.get(name, name.upper())
    return port.get("precision", precision) == precision and bool(output.get_partial_shape().compatible(shape))
