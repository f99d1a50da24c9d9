"""The op that stands for a custom layer in the model."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import openvino as ov

from ov_mlir_ext.op.lifetime import ReleasableOp


class Rule(Protocol):
    def outputs(self, node: ov.Node) -> Sequence[tuple[ov.Type, tuple[int, ...] | ov.PartialShape]]: ...

    @property
    def identity(self) -> str:
        """A text that differs between nodes which compute different things.

        OpenVINO merges nodes of one type whose inputs and identities are equal.
        """


class CustomOp(ReleasableOp):
    def __init__(self, inputs: Sequence[ov.Output] | None = None, rule: Rule | None = None) -> None:
        self._rule = rule
        self._outputs: dict[int, tuple[int, ...]] = {}  # most stay as they are from one token to the next
        self._probes: dict[int, CustomOp] = {}
        self._is_dynamic = any(value.get_partial_shape().is_dynamic for value in inputs or ())
        super().__init__(inputs)

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        visitor.on_attributes({"rule": self._rule.identity if self._rule else ""})
        return True

    def validate_and_infer_types(self) -> None:
        assert self._rule is not None
        outputs, known = self._rule.outputs(self), self._outputs
        self.set_output_size(len(outputs))
        for n, (type_, shape) in enumerate(outputs):
            if not isinstance(shape, tuple) or shape != known.get(n):
                self.set_output_type(n, type_, ov.PartialShape(shape))
                known[n] = shape if isinstance(shape, tuple) else ()

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> CustomOp:
        """The plugin clones a node to infer each new shape, and a Python op is never wholly freed. So each thread
        reuses one clone.
        """
        is_probe = self._is_dynamic and all(
            value.get_partial_shape().is_static and value.get_node().get_type_name() == "Parameter"
            for value in new_inputs
        )
        if not is_probe:
            return type(self)(new_inputs, self._rule)
        thread = threading.get_ident()
        if thread in self._probes:
            self._probes[thread].set_arguments(list(new_inputs))
        else:
            self._probes[thread] = type(self)(new_inputs, self._rule)
        return self._probes[thread]

    def has_evaluate(self) -> bool:
        return False

    def evaluate(self, *_: Any) -> bool:
        """Declines to evaluate.

        Otherwise a layer whose inputs are all constant would be folded into uninitialised memory.
        """
        return False


@cache
def op_class(type_name: str) -> type[CustomOp]:
    """The op class for one layer. The plugin finds a layer by its op's type name, which belongs to the class."""
    return type(type_name, (CustomOp,), {})


def is_dynamic_layer(node: ov.Node) -> bool:
    return isinstance(node, CustomOp) and node._is_dynamic
