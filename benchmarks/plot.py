"""Draws the plots from the tables under results/."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt
from record import RESULTS, ROOT, tables_of

Table = list[list[str]]
ORANGE, RED, LIGHT_BLUE, BLUE = "#e69f00", "#d55e00", "#56b4e9", "#0072b2"


def column(table: Table, number: int) -> list[str]:
    """A column's cells, without the ratios in brackets."""
    return [row[number].partition(" ")[0] for row in table]


def draw(path: Path, labels: list[str], series: dict[str, tuple[str, list[str]]], **settings: object) -> None:
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.19 * len(labels) * (len(series) + 0.5)), layout="constrained")
    height = 1 / (len(series) + 0.7)
    for n, (label, (colour, cells)) in enumerate(series.items()):
        shown = {row + (n - (len(series) - 1) / 2) * height: cell for row, cell in enumerate(cells) if cell}
        bars = axes.barh(list(shown), [float(x.rstrip("%")) for x in shown.values()], height, label=label, color=colour)
        axes.bar_label(bars, list(shown.values()), padding=3, fontsize=9)
    axes.set(**settings)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "the same ids each time"}
    (static, _), (language, _) = tables_of("models.py"), tables_of("language_model.py")
    rows = [*static, *language]
    best = [min(pair, key=float) for pair in zip(column(rows, 1), column(rows, 2), strict=True)]
    series = {
        "PyTorch, on the device": (RED, best),
        "ours, on remote tensors": (BLUE, column(rows, 3)),
        "PyTorch, NumPy in and out": (ORANGE, column(rows, 4)),
        "ours, NumPy in and out": (LIGHT_BLUE, column(rows, 5)),
    }
    label = "milliseconds a call (log scale; shorter is better)"
    draw(ROOT / "docs" / "models.svg", [row[0] for row in rows], series, xscale="log", xlim=(0.3, 200), xlabel=label)

    (attentions, _), (matmuls, _) = tables_of("attention.py"), tables_of("single_ops.py")
    names = [*(f"attention {row[0]}" for row in attentions), *(f"MatMul {row[0]}" for row in matmuls)]
    series = {
        "nvidia (mma.sync)": (LIGHT_BLUE, column(attentions + matmuls, 5)),
        "hopper (wgmma)": (BLUE, column(attentions + matmuls, 3)),
    }
    draw(RESULTS / "kernels.svg", names, series, xlim=(0, 125), xlabel="share of the ceiling, % (longer is better)")


if __name__ == "__main__":
    main()
