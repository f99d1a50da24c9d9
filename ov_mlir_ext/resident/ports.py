"""Finds the port that a name or a port object means."""

from __future__ import annotations

import openvino as ov

from ov_mlir_ext.base.errors import RunError


class Ports:
    """A compiled model's ports. Their numbers count the inputs, and then the outputs."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self.inputs, self.outputs = list(compiled.inputs), list(compiled.outputs)
        self._all = [*self.inputs, *self.outputs]
        self._by_name: dict[str, int] = {
            name: n for n, port in reversed(list(enumerate(self._all))) for name in port.get_names()
        }
        self.inputs_by_key: dict[str | int, int] = {n: n for n in range(len(self.inputs))}
        self.inputs_by_key.update({name: n for name, n in self._by_name.items() if n < len(self.inputs)})

    def number_of(self, key: object) -> int:
        if isinstance(key, str):
            found = self._by_name.get(key)
        elif isinstance(key, ov.ConstOutput) and key in self._all:
            found = self._all.index(key)
        elif isinstance(key, ov.ConstOutput | ov.Output):  # a port of the model that was compiled
            found = next((n for n, port in enumerate(self._all) if _is_same(port, key)), None)
        else:
            raise TypeError(f"expected a port or its name, not {type(key).__name__}")
        if found is None:
            raise RunError(f"Port for tensor name {key!r} was not found")
        return found


def _is_same(ours: ov.ConstOutput, theirs: ov.ConstOutput | ov.Output) -> bool:
    nodes = ours.get_node(), theirs.get_node()
    is_same_kind = len({node.get_type_name() == "Parameter" for node in nodes}) == 1
    is_same_node = len({node.get_friendly_name() for node in nodes}) == 1
    return is_same_kind and (is_same_node or not ours.get_names().isdisjoint(theirs.get_names()))
