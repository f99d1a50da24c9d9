"""Draws what `models.py --json` wrote: plot.py FIGURES.json PICTURE.svg."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = [
    ("stock", "stock GPU plugin", "#b0b0b0"),
    ("eager", "PyTorch f16 eager", "#e69f00"),
    ("ours", "ov-mlir-ext", "#0072b2"),
]


def main(figures: str, picture: str) -> None:
    measured = json.loads(Path(figures).read_text())
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for n, (key, label, colour) in enumerate(BARS):
        rows = {
            row + (n - 1) * 0.27: times[key] for row, times in enumerate(measured["models"].values()) if key in times
        }
        bars = axes.barh(list(rows), list(rows.values()), 0.27, label=label, color=colour)
        axes.bar_label(bars, [f"{time:.0f}" if time > 50 else f"{time:.2f}" for time in rows.values()], padding=3)
    axes.set(
        xscale="log",
        xlim=(0.3, 5000),
        xlabel="milliseconds a call (log scale; shorter is better)",
        title=measured["device"],
    )
    axes.set_yticks(range(len(measured["models"])), measured["models"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
