"""Writes the headline tables of the README and of docs/performance.md, from the tables under results/."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from record import ROOT, machine_of, tables_of

_LEAST_WIN = 0.03  # runs on one machine differ by about this much
_GENERATED = re.compile(r"(?s)(?<=<!-- benchmarks/headline.py -->\n).*?(?=<!-- end -->)")
Pair = tuple[float, float] | None  # PyTorch's time and ours


@dataclass(frozen=True)
class Row:
    name: str
    script: str
    on_device: Pair
    with_numpy: Pair = None

    @property
    def card(self) -> str:
        return machine_of(self.script).split()[1].rstrip(",")


def _times(script: str, name: str) -> list[float]:
    """The numbers in the row of this name, in the script's first table. An empty cell gives NaN."""
    (row,) = (row for row in tables_of(script)[0] if row[0] == name)
    return [float(cell.partition(" ")[0] or "nan") for cell in row[1:]]


def _whole(script: str, name: str) -> Row:
    eager, compiled, remote, peers_numpy, numpy, *_ = _times(script, name)
    return Row(name, script, (min(eager, compiled), remote), (peers_numpy, numpy))


def _image(name: str) -> Row:
    eager, compiled, remote, *_ = _times("image_models.py", name)
    return Row(name, "image_models.py", (min(eager, compiled), remote))


def rows() -> list[Row]:
    _, in_int4, peers_int4, _ = _times("int4_models.py", "Llama 8B, after 1,000")
    remote, numpy = (_times("dynamic_shapes.py", name) for name in ("mean", "mean, NumPy in and out"))
    static = (
        "ViT-base, batch 32",
        "ResNet-50, batch 32",
        "Whisper-base encoder",
        "BERT-base, 8×512",
        "BERT-base, 1×128",
    )
    return [
        *(_whole("language_model.py", f"Llama 1.2B, {x}") for x in ("a token after 1,000", "a prompt of 2,048 tokens")),
        Row("Llama 8B in int4, a token after 1,000", "int4_models.py", None, (peers_int4, in_int4)),
        *map(_image, ("SD 3.5 medium, a step at 1024×1024", "VAE decoder, 1024×1024")),
        *(_whole("models.py", name) for name in static),
        Row("BERT-base, batch 8, dynamic length", "dynamic_shapes.py", (remote[0], remote[2]), (numpy[0], numpy[2])),
    ]


def milliseconds(pair: Pair) -> list[str]:
    """Both times. One is bold if it is clearly the shorter."""
    if pair is None:
        return ["", ""]
    return [f"**{time:.2f}**" if time <= (1 - _LEAST_WIN) * max(pair) else f"{time:.2f}" for time in pair]


def ratio(pair: Pair) -> list[str]:
    return ["" if pair is None else f"{pair[1] / pair[0]:.2f}×"]


def _table(header: list[str], cells: Callable[[Pair], list[str]]) -> str:
    lines = [["", "card", *header], ["---"] * (2 + len(header))]
    lines += ([row.name, row.card, *cells(row.on_device), *cells(row.with_numpy)] for row in rows())
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def pages() -> dict[str, str]:
    """The text that each page should have."""
    sides = ["PyTorch, on the device", "ours, on remote tensors", "PyTorch, NumPy in and out", "ours, NumPy in and out"]
    tables = {
        "README.md": _table(sides, milliseconds),
        "docs/performance.md": _table(["on remote tensors", "with NumPy in and out"], ratio),
    }
    return {name: _GENERATED.sub(table, (ROOT / name).read_text("utf-8")) for name, table in tables.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (ROOT / name).write_text(text, "utf-8")
