"""Frees Python ops, which OpenVINO never does.

A Python op and its C++ node hold references to each other. So neither is ever freed, and they keep all the weights
before them alive.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import openvino as ov

from ov_mlir_ext.base.collector import collector_held
from ov_mlir_ext.op.openvino_patches import keep_plugins_loaded, patch_for_python_ops

_unreleased: dict[int, ReleasableOp] = {}
_lock = threading.RLock()
_editors: list[None] = []  # an entry for each


class ReleasableOp(ov.Op):  # type: ignore[misc]
    """An op that lets go of its inputs and attributes in the first `sweep` after its last user is gone."""

    def __init__(self, inputs: Sequence[ov.Output] | None) -> None:
        super().__init__(self, None if inputs is None else list(inputs))
        patch_for_python_ops(ReleasableOp)
        if keep_plugins_loaded():
            _unreleased[id(self)] = self

    def is_asked_for_shapes(self, new_inputs: Sequence[ov.Output]) -> bool:
        """Whether a clone with these inputs would only serve the CPU plugin's shape inference.

        In each call, that clones a dynamic op onto Constants that hold its inputs. A new op for each would be a leak.
        """
        return all(map(_is_constant, new_inputs)) and not all(map(_is_constant, self.input_values()))


def _is_constant(value: ov.Output) -> bool:
    return isinstance(value.get_node(), ov.op.Constant)


def _owners(op: ReleasableOp) -> int | None:
    """The use count of the node's shared_ptr, which Python has no other way to see.

    A pybind11 object starts with the value's address and then the shared_ptr: that address again, and its control
    block. In GCC's and Microsoft's libraries, that has the count after its vtable pointer.
    """
    value, held, block = (ctypes.c_void_p * 3).from_address(id(op) + object.__basicsize__)
    if value != held or not block or sys.platform not in ("linux", "win32"):
        return None
    return ctypes.c_int32.from_address(block + ctypes.sizeof(ctypes.c_void_p)).value


def _is_orphan(key: int) -> bool:
    """Whether nothing uses the op. Its three Python references are then the node's, ours, and
    getrefcount's argument.
    """
    return _owners(_unreleased[key]) == 1 and sys.getrefcount(_unreleased[key]) <= 3


def sweep() -> None:
    """Releases the ops that nothing uses.

    Releasing an op edits the nodes before it, so this does nothing while we have a graph in work.
    """
    if not _lock.acquire(blocking=False):
        return
    try:
        released = not _editors
        while released:
            released = False
            for key in reversed(list(_unreleased)):  # readers first, which orphans what they read
                if key in _unreleased and _is_orphan(key):
                    _release(_unreleased.pop(key))
                    released = True
    finally:
        _lock.release()


def _release(op: ReleasableOp) -> None:
    op.set_arguments([])
    op.__dict__.clear()


@contextmanager
def editing_graphs() -> Iterator[None]:
    """Holds off sweeps while we change a graph, and sweeps before and after.

    The collector waits too, since it could free a node that only a port of ours points to.
    """
    sweep()
    with _lock:
        _editors.append(None)
    try:
        with collector_held():
            yield
    finally:
        _editors.pop()
        sweep()
