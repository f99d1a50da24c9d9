"""The part of format 2 that tells how an op which keeps KV caches on the device relates to its function."""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.program.program import Interface
from ov_mlir_ext.program.symbolic import product


@dataclass(frozen=True)
class KeptCaches:
    """How the ports of an op that keeps caches map to its function.

    The op's inputs are the arguments in `inputs`, the table of slots, and then the chunks of weights.

    `caches` are a name, an argument and the axis that grows. Their new values are the function's last results. The
    op's outputs are the other results, and the new slots. `weights` are an argument, a chunk and a byte offset.
    """

    inputs: tuple[int, ...]
    caches: tuple[tuple[str, int, int], ...]
    weights: tuple[tuple[int, int, int], ...]

    def check(self, interface: Interface, chunk_bytes: list[int]) -> None:
        ports = interface.inputs
        arguments = [*self.inputs, *(cache[1] for cache in self.caches), *(weight[0] for weight in self.weights)]

        def lies_inside(argument: int, chunk: int, offset: int) -> bool:
            count = product(ports[argument].shape).constant
            is_placed = count is not None and 0 <= chunk < len(chunk_bytes) and offset >= 0
            return is_placed and offset + ports[argument].dtype.bytes_for(count or 0) <= chunk_bytes[chunk]

        if not (
            sorted(arguments) == list(range(len(ports)))
            and 0 < len(self.caches) < len(interface.outputs)
            and all(0 < axis < len(ports[argument].shape) for _, argument, axis in self.caches)
            and all(lies_inside(*weight) for weight in self.weights)
        ):
            raise CompileError(f"{interface.name}: this MLIROp's caches and weights don't fit its function")
