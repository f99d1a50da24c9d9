"""An op that hands us a model from genai's own Core, once genai has finished changing it.

The hook passes a tensor on unchanged. The CPU plugin's first steps are to clone the model and to validate the clone,
so the hook's copy then finds two graphs around itself: genai's, to compile, and the plugin's, to replace.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base.errors import MLIRError
from ov_mlir_ext.op.lifetime import ReleasableOp

HOOK_TYPE = ov.DiscreteTypeInfo("MLIRHook", "ov_mlir_ext")
_ENDS = ("Parameter", "Result", "ReadValue", "Assign")


class UnservedError(MLIRError):
    """Our kernels can't serve a pipeline as it was asked for. The message completes "since …"."""


@dataclass(frozen=True)
class Ends:
    """The nodes at a graph's edges. Each dict is by name, and those of states by the variable's id."""

    parameters: dict[str, ov.Node]
    results: dict[str, ov.Node]
    reads: dict[str, ov.Node]
    assigns: dict[str, ov.Node]

    @staticmethod
    def around(node: ov.Node) -> Ends:
        """The ends of all that is connected to this node."""
        seen, stack, by_type = {node.get_instance_id()}, [node], defaultdict[str, list[ov.Node]](list)
        while stack:
            node = stack.pop()
            by_type[node.get_type_name()].append(node)
            readers = (port for output in node.outputs() for port in output.get_target_inputs())
            for other in (port.get_node() for port in (*node.input_values(), *readers)):
                if (number := other.get_instance_id()) not in seen:
                    seen.add(number)
                    stack.append(other)
        in_order = {name: sorted(by_type[name], key=ov.Node.get_instance_id) for name in _ENDS}
        parameters, results = ({x.get_friendly_name(): x for x in in_order[name]} for name in _ENDS[:2])
        reads, assigns = ({x.get_variable_id(): x for x in in_order[name]} for name in _ENDS[2:])
        return Ends(parameters, results, reads, assigns)


@dataclass
class Takeover:
    """What happens to the hooked models that genai compiles during one call.

    `replace` gets genai's model, and the ends of the plugin's clone. `taken` are the labels of those that it has had.
    """

    replace: Callable[[ov.Model, Ends], None]
    read: set[str] = field(default_factory=set)
    taken: set[str] = field(default_factory=set)
    failure: Exception | None = None  # genai would only pass its message on


_current = ContextVar[Takeover | None]("takeover", default=None)


@contextmanager
def taking_over(takeover: Takeover) -> Iterator[None]:
    token = _current.set(takeover)
    try:
        yield
    except Exception as error:
        raise takeover.failure or error from None
    finally:
        _current.reset(token)


class Hook(ReleasableOp):
    def __init__(self, inputs: Sequence[ov.Output] | None = None) -> None:
        self._attributes, self._original = {"label": "", "scale": ""}, list[Hook]()
        super().__init__(inputs)

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return HOOK_TYPE

    def has_evaluate(self) -> bool:
        return False

    def evaluate(self, *_: object) -> bool:
        """Refuses. The inherited method would have a hook on weights folded to uninitialised memory."""
        return False

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        visitor.on_attributes(self._attributes)
        if self._attributes["label"] and (takeover := _current.get()):
            takeover.read.add(self._attributes["label"])
        return True

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> ov.Node:
        """Outside a takeover, a Convert that changes nothing, so that any plugin can compile the model."""
        if _current.get() is None:
            return ops.convert(new_inputs[0], new_inputs[0].get_element_type())
        copy = Hook(new_inputs)
        copy._original.append(self)
        return copy

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))
        if self._original and (takeover := _current.get()):
            original, ends = self._original.pop(), Ends.around(self)
            try:
                takeover.replace(original._model(ends), ends)
            except Exception as error:
                takeover.failure = error
                raise
            takeover.taken.add(original._attributes["label"])

    def _model(self, cloned: Ends) -> ov.Model:
        """The model around this hook, without it. The clone tells which ends are really the model's."""
        own = Ends.around(self)
        results, assigns = [own.results[x] for x in cloned.results], [own.assigns[x] for x in cloned.assigns]
        model = ov.Model(results, assigns, [*own.parameters.values()], self._attributes["label"])
        token = _current.set(None)
        try:
            model = model.clone()
        finally:
            _current.reset(token)
        for node in model.get_ops():
            if node.get_friendly_name() == self.get_friendly_name():
                node.output(0).replace(node.input_value(0))
        if scale := self._attributes["scale"]:
            model.set_rt_info(scale, ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
        return model
