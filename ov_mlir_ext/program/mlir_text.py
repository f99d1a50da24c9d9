"""How names are written in MLIR text and in C."""

import re


def identifier(text: str) -> str:
    """The text as a C identifier.

    The GPU plugin pastes names into C source, so only harmless characters may reach it.
    """
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:100]


def quoted(text: str) -> str:
    """An MLIR string literal in plain ASCII."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:02X}" for b in text.encode(errors="replace"))
    return '"' + "".join(plain) + '"'
