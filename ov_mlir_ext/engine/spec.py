"""A model as plain data: its ports, its states and its MLIR functions. The weights travel beside it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.program import Port
from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.tensor_type import TensorType


@dataclass(frozen=True)
class ModelPort:
    """An input or output of a model. `label` names it in errors. The engine only carries the fields behind `type`."""

    label: str
    type: TensorType
    node_name: str = ""
    names: tuple[str, ...] = ()
    layout: str = ""
    rt_info: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Signature:
    """A function's name and its counts of ports. Reading them back from a large model's text would take seconds."""

    name: str
    arguments: int
    results: int

    @staticmethod
    def of(stored: StoredFunction) -> Signature:
        return Signature(stored.interface.name, len(stored.interface.inputs), len(stored.interface.outputs))


@dataclass(frozen=True)
class BoundFunction:
    """An MLIR function, with what its arguments and results stand for in a model.

    - `inputs` and `states` pair the numbers of arguments with those of the model's inputs and states.
    - The other arguments are weights. Other models read the `shared` ones from the same buffers.
    - The last results are the new values of the states in `writes`.
    - `input_types` and `output_types` say how the caller stores the ports, where that differs from the text.
    """

    stored: StoredFunction
    signature: Signature
    inputs: tuple[tuple[int, int], ...]
    states: tuple[tuple[int, int], ...] = ()
    writes: tuple[int, ...] = ()
    shared: frozenset[int] = frozenset()
    input_types: tuple[DType, ...] | None = None
    output_types: tuple[DType, ...] | None = None

    @property
    def weights(self) -> frozenset[int]:
        return frozenset(range(self.signature.arguments)).difference(dict(self.inputs + self.states))

    def with_ports_of(self, states: Sequence[State]) -> tuple[State, ...]:
        """The model's states, each with the argument and the result that it has in this function."""
        arguments, first = {n: argument for argument, n in self.states}, self.signature.results - len(self.writes)
        results = {n: first + place for place, n in enumerate(self.writes)}
        return tuple(replace(x, argument=arguments.get(n), result=results.get(n)) for n, x in enumerate(states))


@dataclass(frozen=True)
class ModelSpec:
    """All that the engine needs to compile a model.

    `step` runs in every call. Its first results are the model's outputs. `starts` compute the states' initial values.
    They run before it, in this order, and only after a reset.
    """

    name: str
    inputs: tuple[ModelPort, ...]
    outputs: tuple[ModelPort, ...]
    states: tuple[State, ...]
    step: BoundFunction
    starts: tuple[BoundFunction, ...] = ()
    cache_precision: str = ""  # KV_CACHE_PRECISION
    f16_range: F16Range = F16Range.TRUSTED

    @property
    def functions(self) -> tuple[BoundFunction, ...]:
        return self.step, *self.starts

    @property
    def cache_key(self) -> tuple[object, ...]:
        """What tells its kernels from another model's. Names don't, and OpenVINO numbers some anew in each run."""
        texts = ((x.stored.text, x.stored.precision, x.stored.activation_scale) for x in self.functions)
        return *texts, self.cache_precision, self.f16_range

    def in_bf16(self) -> ModelSpec:
        """The same model at the precision bf16, for when f16 was our choice and can't hold a weight."""
        step, *starts = (replace(x, stored=replace(x.stored, precision="bf16")) for x in self.functions)
        return replace(self, step=step, starts=tuple(starts), f16_range=F16Range.TRUSTED)


def type_of(port: Port) -> TensorType:
    limits = ((0, -1) if n.constant is None else (n.constant, n.constant) for n in port.shape)
    return TensorType(port.dtype, port.unsigned, tuple(limits))


def spec_of_function(
    stored: StoredFunction, weights: Collection[int] = (), types: Sequence[TensorType] | None = None
) -> ModelSpec:
    """A model with no states, whose inputs are the function's arguments other than `weights`.

    `types` are those of the caller's tensors, for each argument and then each result. The default is the text's.
    """
    interface = stored.interface
    count, types = len(interface.inputs), types or [*map(type_of, (*interface.inputs, *interface.outputs))]
    arguments = [n for n in range(count) if n not in weights]
    return ModelSpec(
        interface.name,
        inputs=tuple(ModelPort(f"input {n}", types[n]) for n in arguments),
        outputs=tuple(ModelPort(f"output {n}", type_) for n, type_ in enumerate(types[count:])),
        states=(),
        step=BoundFunction(stored, Signature.of(stored), tuple((a, n) for n, a in enumerate(arguments))),
    )
