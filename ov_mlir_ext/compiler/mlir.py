"""The only module that knows who provides MLIR's Python bindings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from iree.compiler import ir as _ir
from iree.compiler.passmanager import PassManager

# The bindings' stubs are incomplete, so their objects are untyped from here on.
ir: Any = _ir
Operation = Any
Value = Any


def new_context(dialects: Sequence[str] | None = None) -> Any:
    """An MLIR context with these dialects, or with all, which takes ten times as long."""
    context = ir.Context(load_on_create_dialects=dialects)
    context.enable_multithreading(False)  # a thread pool for each small module costs more than it saves
    context.allow_unregistered_dialects = True  # for our attention op; the reader refuses any other
    return context


def run_passes(module: Any, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)


def operations(block: Any) -> Iterator[Operation]:
    return (view.operation for view in block.operations)


def body(operation: Operation, region: int = 0) -> Any:
    return operation.regions[region].blocks[0]


def to_text(module: Any) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, use_local_scope=True)) + "\n"
