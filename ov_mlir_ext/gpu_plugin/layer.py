"""One kernel as a custom layer: its source, and the op that stands for it in the model."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Any

import openvino as ov

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._errors import InputError
from ov_mlir_ext._program import C_STORAGE, NARROW_INDEX_LIMIT, WIDE_INDEX_OPTION, Kernel
from ov_mlir_ext._settings import log


def identifier(text: str) -> str:
    """The plugin pastes names into C source, so only harmless characters may reach it."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:100]


@dataclass(frozen=True)
class Layer:
    """`retyped` are the inputs whose float type the plugin picks. With no `groups`, the output's shape says."""

    kernel: Kernel
    pattern: str
    retyped: frozenset[int]
    groups: int | None
    wide_index: bool
    is_dynamic: bool
    reads_sizes: bool

    @property
    def entry(self) -> str:
        return f"mlir_{identifier(self.pattern)}_{self.kernel.kind}"

    @property
    def options(self) -> str:
        return f"{self.kernel.options} {WIDE_INDEX_OPTION}" if self.wide_index else self.kernel.options

    @property
    def global_size(self) -> str:
        return f"B*{self.kernel.group_size}" if self.groups is None else str(self.groups * self.kernel.group_size)

    @cached_property
    def source(self) -> str:
        """An input may be a view into a larger buffer, so each pointer starts at its INPUTn_OFFSET."""
        kernel, macros, parameters, pointers = self.kernel, [], [], []
        for n, dtype in enumerate(kernel.inputs):
            macros.append(f"#define in{n}_ALIGNED (INPUT{n}_OFFSET % 16 == 0)\n")
            if dtype is DType.F32:
                macros.append(f"#define in{n}_HALF {f'(sizeof(INPUT{n}_TYPE) == 2)' if n in self.retyped else 0}\n")
            parameters.append(f"const __global INPUT{n}_TYPE* restrict input{n}")
            own = f"const __global {C_STORAGE[dtype]}*"
            pointers.append(f"  {own} in{n} = ({own})(input{n} + INPUT{n}_OFFSET);\n")
        parameters.append("__global OUTPUT0_TYPE* restrict output")
        own = f"__global {C_STORAGE[kernel.output]}*"
        pointers.append(f"  {own} out = ({own})(output + OUTPUT0_OFFSET);\n")
        if self.reads_sizes:
            pointers.append(f"  if (in{len(kernel.inputs) - 1}[0] < 0) return; /* the input shapes disagree */\n")
        signature = f"__kernel {kernel.attributes}\nvoid {self.entry}(\n    " + ",\n    ".join(parameters)
        return f"{kernel.prelude}\n{''.join(macros)}\n{signature}) {{\n{''.join(pointers)}{kernel.body}}}\n"

    @cached_property
    def type_name(self) -> str:
        """The plugin's cache doesn't look at the sources, so the name must change with them."""
        digest = hashlib.sha256("\n".join([self.source, self.options, self.global_size]).encode()).hexdigest()
        return f"{self.entry}_{digest[:20]}"


@dataclass(frozen=True)
class OutputRule:
    """A layer's output has room for `elements`, doubled as often as the shape of its last input says.

    That input, see `sizes.py`, also tells which of `failures` to log, if any.
    """

    type: str
    elements: int
    elements_an_item: int = 1
    elements_a_group: int = 0
    least_groups: int = 1
    failures: Sequence[str] | None = None
    exact_shape: Sequence[int] | None = None

    def shape(self, last_input: ov.PartialShape) -> ov.PartialShape:
        if self.exact_shape:
            return ov.PartialShape(list(self.exact_shape))
        elements, groups = self.elements, 1
        if self.failures is not None:
            if last_input.is_dynamic:
                return ov.PartialShape([-1, 1, 1, -1])
            doublings, failure = (last_input[n].get_length() - 1 for n in range(2))
            if failure:
                log.error(
                    "%s, so its results are empty, or NaN where their shape is static", self.failures[failure - 1]
                )
            elements <<= doublings
            if elements > NARROW_INDEX_LIMIT:
                raise InputError("inside the GPU plugin, a tensor of dynamic shape may have at most 2**30 elements")
        if self.elements_a_group:
            groups = max(-(-elements // self.elements_a_group), self.least_groups)
        # Each group's share is a whole number of items, so the buffer is at least as large as asked.
        return ov.PartialShape([groups, 1, 1, max(-(-elements // (groups * self.elements_an_item)), 1)])


class LayerOp(ov.Op):  # type: ignore[misc]
    def __init__(self, inputs: Sequence[ov.Output] | None = None, rule: OutputRule | None = None) -> None:
        self._rule = rule
        super().__init__(self, None if inputs is None else list(inputs))

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        attributes = {"rule": json.dumps(asdict(self._rule)) if self._rule else ""}
        visitor.on_attributes(attributes)
        self._rule = OutputRule(**json.loads(attributes["rule"])) if attributes["rule"] else None
        return True

    def validate_and_infer_types(self) -> None:
        assert self._rule is not None
        shape = self._rule.shape(self.get_input_partial_shape(self.get_input_size() - 1))
        self.set_output_type(0, getattr(ov.Type, self._rule.type), shape)

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> LayerOp:
        return type(self)(new_inputs, self._rule)

    def has_evaluate(self) -> bool:
        return False

    def evaluate(self, *_: Any) -> bool:
        """Without this, a layer whose inputs are all constant would be folded into uninitialised memory."""
        return False


@cache
def op_class(type_name: str) -> type[LayerOp]:
    """The plugin finds a layer by its op's type name, which belongs to the class."""
    return type(type_name, (LayerOp,), {})
