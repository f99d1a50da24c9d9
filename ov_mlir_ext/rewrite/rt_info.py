"""Reads what users have attached to a node or a tensor."""

from __future__ import annotations

from typing import Any

import openvino as ov


def plain_rt_info(owner: ov.Node | ov.Output) -> dict[str, Any]:
    """The rt_info that is text, numbers, and lists and dicts of those.

    The rest are marks of OpenVINO's passes, which Python can't copy.
    """
    found = {}
    for key, entry in owner.get_rt_info().items():
        try:
            value = entry.value if isinstance(entry, ov.OVAny) else entry
        except TypeError:
            continue
        if isinstance(value, str | int | float | list | dict):
            found[key] = value
    return found
