"""Places a graph's nodes in rows, for drawing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

_WIDEST_ROW = 12


def layout(feeds: Sequence[Sequence[int]]) -> list[tuple[float, int]]:
    """The column and row of each node. The nodes are in topological order, and `feeds` are their inputs."""
    users = defaultdict(list)
    rows: list[int] = []
    for node, sources in enumerate(feeds):
        rows.append(max((rows[source] + 1 for source in sources), default=0))
        for source in sources:
            users[source].append(node)
    # Side chains, such as a weight's decompression, move down to the node that reads them.
    for node in reversed(range(len(feeds))):
        rows[node] = min((rows[user] - 1 for user in users[node]), default=rows[node])
    members = defaultdict(list)
    for node, row in enumerate(rows):
        members[row].append(node)

    places, row = dict[int, tuple[float, int]](), 0
    for level in sorted(members):
        near = {n: [places[s][0] for s in feeds[n] if rows[s] >= level - 3] for n in members[level]}
        wanted = {n: fmean(columns) if columns else _WIDEST_ROW for n, columns in near.items()}
        ordered = sorted(wanted, key=wanted.__getitem__)
        for start in range(0, len(ordered), _WIDEST_ROW):
            chunk = ordered[start : start + _WIDEST_ROW]
            places |= {node: (n - (len(chunk) - 1) / 2, row) for n, node in enumerate(chunk)}
            row += 1
    return [places[node] for node in range(len(feeds))]
