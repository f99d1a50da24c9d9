"""Parses MLIR text and brings it into the few ops that the reader knows, with MLIR's own passes."""

from __future__ import annotations

from typing import Any

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.mlir import ir

_PIPELINE = "inline, func.func(convert-elementwise-to-linalg, linalg-generalize-named-ops, canonicalize, cse)"


def simplify(text: str) -> Any:
    try:
        module = ir.Module.parse(text, mlir.new_context())
        mlir.run_passes(module, _PIPELINE)
    except ir.MLIRError as error:
        raise CompileError(f"the MLIR text is not valid: {error}") from None
    return module
