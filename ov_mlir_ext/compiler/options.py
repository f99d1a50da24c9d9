"""All that affects a compilation, besides the text."""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.states import State


@dataclass(frozen=True)
class Options:
    """How to compile a function.

    - `constants` are the positions of the inputs that are the same in every call. Other functions read
      the `shared` ones too.
    - `input_types` and `output_types` say how the host stores the ports, where that differs from the text.
    - A `pitched` pair of input and axis has room for `pitch_of(input)` elements along that axis.
    - `variants` are tuning's choices, by the digest of the default kernel.
    - With an `activation_scale`, f16 GEMM operands are stored divided by it.
    - Kernels that run `inside_plugin` are restricted: each writes one buffer, and all are launched in every call, so
      one kernel must hold every schedule that the sizes may ask for.
    - `states` are the arguments whose values stay on the device. KV caches among them are stored in `cache_type`,
      where i8 means quantised, or else in the precision's type.
    - `f16_range` says whether kernels check the f32 values that they round to f16.
    - One that `is_draft` builds sooner: it has no chains, and simpler kernels for dynamic GEMMs.
    """

    target: Target
    precision: str | None = None
    constants: frozenset[int] = frozenset()
    input_types: tuple[DType, ...] | None = None
    output_types: tuple[DType, ...] | None = None
    shared: frozenset[int] = frozenset()
    pitched: tuple[tuple[int, int], ...] = ()
    variants: tuple[tuple[str, int], ...] = ()
    activation_scale: float | None = None
    inside_plugin: bool = False
    states: tuple[State, ...] = ()
    cache_type: DType | None = None
    f16_range: F16Range = F16Range.TRUSTED
    is_draft: bool = False

    @property
    def narrow_type(self) -> DType | None:
        """The 16-bit type that the precision allows for matrix operands."""
        return DType(self.precision) if self.precision in ("f16", "bf16") else None
