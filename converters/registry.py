"""The one list of supported ops. Conversion, `explain`, the coverage page and the conformance run all read it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ov_mlir_ext.converters.writing.values import Value

FLOAT = ("f32", "f16", "bf16")
INTEGER = ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64")
NUMERIC = FLOAT + INTEGER
BOOLEAN = ("boolean",)
ANY = NUMERIC + BOOLEAN
LOOPS = ("Loop", "TensorIterator")
CONSTANT_AXES = "The axes are constant."
FROM_SHAPES = "follows from constants and tensor shapes, not from data."

Converter = Callable[..., Value | list[Value]]


@dataclass(frozen=True)
class Entry:
    """What the registry knows of one op. `types` are those of the op's first data input, or of a loop's result.

    An op that `has_pools` converts only where the engine keeps those, so it can't be tried on its own.
    """

    name: str
    convert: Converter
    types: tuple[str, ...]
    limits: str
    has_pools: bool = False


REGISTRY: dict[str, Entry] = {}


def converts(
    *names: str, types: tuple[str, ...] = ANY, limits: str = "", has_pools: bool = False
) -> Callable[[Converter], Converter]:
    """Registers a function that takes the node and its inputs, and returns its outputs or raises `Refusal`."""

    def register(convert: Converter) -> Converter:
        REGISTRY.update({name: Entry(name, convert, types, limits, has_pools) for name in names})
        return convert

    return register


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return node.get_attributes().get(name, default)


def mode_of(node: Any, name: str) -> str:
    """An attribute that is one of several words, in lower case. It is empty if this version of the op lacks it."""
    return str(attribute(node, name, "")).lower()
