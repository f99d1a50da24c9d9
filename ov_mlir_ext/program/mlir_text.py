"""How names are written in MLIR text."""


def quoted(text: str) -> str:
    """An MLIR string literal in plain ASCII."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:02X}" for b in text.encode(errors="replace"))
    return '"' + "".join(plain) + '"'
