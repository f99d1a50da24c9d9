"""A whole model on its device: built kernels, and the one copy of the weights that all requests share."""

from __future__ import annotations

from collections.abc import Sequence

import openvino as ov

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


class Loaded:
    """`layouts` and `weights` are in the order of `Description.functions`. `tail` is the CPU plugin's."""

    def __init__(
        self,
        description: Description,
        layouts: Sequence[Layout],
        weights: Sequence[Weights],
        tail: ov.CompiledModel | None,
    ) -> None:
        self.tail = tail
        self.description, self.device, self.layouts = description, layouts[0].device, layouts
        self.programs = [layout.program for layout in layouts]
        with self.device.lock:
            self.runners = [Runner(*pair) for pair in zip(layouts, weights, strict=True)]

    def new_states(self) -> States:
        description, step = self.description, self.programs[0]
        in_place = {n for argument, n in description.step.states if argument in step.appends}
        return States(self.device, description.states, storage_of_states(description, step), in_place)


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
