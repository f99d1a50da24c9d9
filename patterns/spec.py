"""Parses the value of OV_MLIR_PATTERNS."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ov_mlir_ext.base.errors import ConfigError

DEFAULT_PATTERNS = "sdpa=ScaledDotProductAttention"
_BLANKS = " \t\r\n\"'"


@dataclass(frozen=True)
class Pattern:
    """A named list of ops to match. With no `ops`, it matches the largest groups of any supported ops."""

    name: str
    ops: tuple[str, ...] = ()
    takes_written_out_attention: bool = False


EVERYTHING = Pattern("all")


def take_every_op(patterns: Iterable[Pattern]) -> bool:
    return any(not pattern.ops for pattern in patterns)


def parse_patterns(text: str, known_ops: Collection[str]) -> list[Pattern]:
    spelling = {name.lower(): name for name in known_ops}
    entries = [entry for entry in (part.strip(_BLANKS) for part in text.split(";")) if entry]
    return [_parse_entry(entry, spelling) for entry in entries] or [EVERYTHING]


def _parse_entry(entry: str, spelling: dict[str, str]) -> Pattern:
    if entry == "*":
        return EVERYTHING
    name, equals, listed = (part.strip(_BLANKS) for part in entry.rpartition("="))
    if not equals or not name or not listed:
        raise ConfigError(f"the pattern {entry!r} must have the form name=Op,Op,... (or be * for every supported op)")
    if listed == "*":
        return Pattern(name)
    return Pattern(name, tuple(_op_named(op.strip(_BLANKS), name, spelling) for op in listed.split(",")))


def _op_named(op: str, pattern: str, spelling: dict[str, str]) -> str:
    if op.lower() in spelling:
        return spelling[op.lower()]
    if not op:
        raise ConfigError(f"the pattern {pattern!r} has an empty place in its list of ops")
    initials = {"".join(filter(str.isupper, name)).lower(): name for name in spelling.values() if len(name) > 16}
    names = spelling | initials
    (nearest,) = difflib.get_close_matches(op.lower(), names, n=1, cutoff=0)
    raise ConfigError(
        f"the pattern {pattern!r} names {op!r}, which isn't a supported op. Did you mean {names[nearest]}?"
    )
