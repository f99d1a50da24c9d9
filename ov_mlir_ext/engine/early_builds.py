"""Has helpers build a model's first kernels while the compiler is still scheduling the others."""

from __future__ import annotations

from ov_mlir_ext.engine.launching.arenas import Placement, kernels_of
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device

_LINES_A_KERNEL, _MOST_EXPECTED = 25, 48  # a guess from the text. Eight helpers keep up with the compiler.


class EarlyBuilds:
    """Observes the compilation of the function that each call runs. A kernel whose arguments change is built again."""

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        self._function, self._device, self._started = spec.step, device, set[Kernel]()

    def begins(self, text: str) -> bool:
        expected = min(text.count("\n") // _LINES_A_KERNEL, _MOST_EXPECTED)
        return text == self._function.stored.text and self._device.expect_builds(expected)

    def has_grown(self, program: Program) -> None:
        kernels = [x for x in kernels_of([Placement(self._function, program, self._device)]) if x not in self._started]
        self._device.start_building(kernels)
        self._started.update(kernels)
