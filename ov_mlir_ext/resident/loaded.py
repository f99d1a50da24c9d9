"""A whole model on its device: built kernels, and the one copy of the weights that all requests share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyopencl as cl

from ov_mlir_ext.program.program import Kernel, Program
from ov_mlir_ext.resident.description import Description
from ov_mlir_ext.resident.programs import storage_of_states
from ov_mlir_ext.resident.runner import Runner
from ov_mlir_ext.resident.states import States
from ov_mlir_ext.runtime.device import Device


def kernels_of(programs: Sequence[Program]) -> list[Kernel]:
    launches = (launch for program in programs for launch in (*program.setup, *program.launches))
    return list(dict.fromkeys(launch.kernel for launch in launches if launch.groups.constant != 0))


class Loaded:
    """`programs` and `weights` are in the order of `Description.functions`."""

    def __init__(
        self,
        description: Description,
        device: Device,
        programs: Sequence[Program],
        weights: Sequence[Mapping[int, cl.Buffer]],
    ) -> None:
        self.description, self.device, self.programs = description, device, programs
        parts = zip(description.functions, programs, weights, strict=True)
        with device.lock:
            self.runners = [Runner(function, program, device, buffers) for function, program, buffers in parts]

    def new_states(self) -> States:
        description, step = self.description, self.programs[0]
        in_place = {n for argument, n in description.step.states if argument in step.appends}
        return States(self.device, description.states, storage_of_states(description, step), in_place)
