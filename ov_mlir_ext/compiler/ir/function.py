"""A whole function in the middle IR. Passes edit it in place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Job, Map, RowReduction, Window
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Interface, RefusedFusion
from ov_mlir_ext.program.symbolic import Expr


@dataclass
class Function:
    """A function in the middle IR. At first it is a graph: the outputs, and whatever their bodies load.

    The pass `fuse` adds the `jobs`, in launch order, and from then on only those count.

    - `constants` are the same in every call, and the `exact` tensors must keep all their digits. The GEMMs that write
      the `exact_products` multiply in f32.
    - `storage` has the type in which each of the jobs' tensors lies in memory.
    - `appends` maps the input of each cache that grows in place to its output. For the windows among those, `drops` has
      how many positions a call drops from the front. The `pools` among them get their new rows in given slots instead.
    - `outliers` has, for the input of each quantised cache, how many values of a head it keeps whole.
    """

    interface: Interface
    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: set[Tensor] = field(default_factory=set)
    jobs: list[Job] = field(default_factory=list)
    storage: dict[Tensor, DType] = field(default_factory=dict)
    appends: dict[int, int] = field(default_factory=dict)
    drops: dict[int, Expr] = field(default_factory=dict)
    pools: set[int] = field(default_factory=set)
    outliers: dict[int, int] = field(default_factory=dict)
    exact: set[Tensor] = field(default_factory=set)
    exact_products: set[Tensor] = field(default_factory=set)
    refusals: dict[RefusedFusion, None] = field(default_factory=dict)

    def refuse(self, rule: str, origins: Iterable[str], reason: str) -> None:
        """Notes why a pass left some work unfused, for the dump and the debug log."""
        self.refusals[RefusedFusion(rule, tuple(filter(None, origins)), reason)] = None

    def is_rounded_to_f16(self, tensor: Tensor) -> bool:
        """Whether f16 is our choice for it, and not its declared type."""
        return self.storage[tensor] is DType.F16 and tensor.dtype is not DType.F16

    def fixed_tensors(self) -> set[Tensor]:
        """The constants, and what jobs make of them alone. Those jobs run once, when the model is loaded."""
        fixed = set(self.constants)
        for job in self.jobs:
            is_the_same = fixed.issuperset(job.sources) and not job.depends_on_sizes
            if is_the_same and not job.is_repeated and job.result not in self.outputs:
                fixed.add(job.result)
        return fixed

    def ports(self) -> set[Tensor]:
        """The tensors whose storage isn't ours to choose."""
        return {*self.inputs, *self.outputs, *self.constants}

    def shared_weights(self, shared_inputs: frozenset[int]) -> set[Tensor]:
        """Weights with readers other than GEMMs, such as a tied embedding. Repacking those would double them."""
        fixed = self.fixed_tensors()
        others = (
            job
            for job in self.jobs
            if isinstance(job.computation, Map | RowReduction | Window) and job.result not in fixed
        )
        read_by_others = {source for job in others for source in job.sources if source in fixed}
        return read_by_others | {self.inputs[n] for n in shared_inputs}
