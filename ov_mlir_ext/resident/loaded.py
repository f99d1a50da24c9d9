"""A whole model on its device: built kernels, and the one copy of the weights that all requests share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.resident.arenas import Layout, Weights, kernels_of
from ov_mlir_ext.resident.describe import Constants
from ov_mlir_ext.resident.description import Description
from ov_mlir_ext.resident.programs import compile_programs, storage_of_states
from ov_mlir_ext.resident.runner import Runner
from ov_mlir_ext.resident.states import States
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import constants_in_turn


def layouts_of(description: Description, device: Device) -> list[Layout]:
    """Compiles the model's functions."""
    pairs = zip(description.functions, compile_programs(description, device), strict=True)
    return [Layout(function, program, device) for function, program in pairs]


@dataclass
class _Form:
    """The kernels for one way to treat f16's range. The lists are in the order of `Description.functions`."""

    description: Description
    layouts: Sequence[Layout]
    runners: list[Runner]
    has_its_weights: bool

    @cached_property
    def state_types(self) -> list[DType]:
        return storage_of_states(self.description, self.layouts[0].program)


class Loaded:
    """`layouts` and `weights` are in the order of `Description.functions`. `tail` is the CPU plugin's."""

    def __init__(
        self,
        description: Description,
        layouts: Sequence[Layout],
        weights: Sequence[Weights],
        tail: ov.CompiledModel | None,
    ) -> None:
        self.tail, self.device = tail, layouts[0].device
        with self.device.lock:
            self._form = _Form(description, layouts, [*map(Runner, layouts, weights)], has_its_weights=True)

    @property
    def description(self) -> Description:
        return self._form.description

    @property
    def layouts(self) -> Sequence[Layout]:
        return self._form.layouts

    @property
    def programs(self) -> list[Program]:
        return [layout.program for layout in self.layouts]

    @property
    def state_types(self) -> list[DType]:
        return self._form.state_types

    @property
    def runners(self) -> list[Runner]:
        """They are valid while the device's lock is held."""
        form = self._form
        if not form.has_its_weights:
            with self.device.lock:
                for runner in form.runners:
                    runner.weights.convert_for(runner.program)
                form.has_its_weights = True
        return form.runners

    def widen(self, cause: str) -> None:
        """From now on the model computes in bf16, if f16 was our choice."""
        with self.device.lock:
            if self.description.f16_range is F16Range.WATCHED:
                warn_of_bf16(self.description, cause)
                description = replace(self.description, f16_range=F16Range.WIDENED)
                layouts, weights = layouts_of(description, self.device), [x.weights for x in self.runners]
                self._form = _Form(description, layouts, [*map(Runner, layouts, weights)], has_its_weights=False)

    def new_states(self) -> States:
        description, step = self.description, self.programs[0]
        in_place = {n for argument, n in description.step.states if argument in step.appends}
        return States(self.device, description.states, self.state_types, in_place)


def warn_of_bf16(description: Description, cause: str) -> None:
    message = (
        "%r computes in bf16, which has fewer digits, since f16 can't hold %s. INFERENCE_PRECISION_HINT overrides this"
    )
    settings.log.warning(message, description.name, cause)


def load(
    description: Description, layouts: Sequence[Layout], constants: Sequence[Constants], tail: ov.CompiledModel | None
) -> Loaded:
    """Builds the kernels, and brings the weights to the device."""
    device = layouts[0].device
    device.build(kernels_of(layouts), wide_index=False)
    weights = [
        Weights(layout, constants_in_turn(layout.program, device, given, layout.program.resident))
        for layout, given in zip(layouts, constants, strict=True)
    ]
    return Loaded(description, layouts, weights, tail)
