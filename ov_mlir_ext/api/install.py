"""Puts our Core in the place of OpenVINO's, for programs that don't know of us."""

from __future__ import annotations

import atexit
import os
import sys

import openvino as ov

from ov_mlir_ext.api import report
from ov_mlir_ext.api.core import Core
from ov_mlir_ext.api.genai.pipelines import serve_genai
from ov_mlir_ext.base import settings
from ov_mlir_ext.op.mlir_op import MLIROp

_STOCK_CORE = ov.Core


def install() -> None:
    """Makes `openvino.Core` our `Core`, also in modules that are already imported, and turns the switch on.

    It also reaches openvino-genai's pipelines. OV_GPU_ENABLE_MLIR=0 keeps the switch off. At exit, a summary says
    what ran on MLIR.
    """
    if settings.variable("OV_GPU_ENABLE_MLIR") is None:
        os.environ["OV_GPU_ENABLE_MLIR"] = "1"
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {}) if module is not sys.modules[__name__] else {}
        for name, value in list(names.items()):
            if value is _STOCK_CORE:
                names[name] = Core
            elif type(value) is _STOCK_CORE:  # such as the one that optimum-intel makes on import
                value.add_extension(MLIROp)
    serve_genai()
    if report.start() and not settings.variable(settings.REPORT_FILE_VARIABLE):
        atexit.register(lambda: print(report.summary(report.lines), file=sys.stderr))
