"""Reads a GEMV's 4-bit and 8-bit weights with Intel's sub-group block reads.

One message brings 32 bytes for each lane, from a single address. They serve four of the GEMV's steps.
"""

from __future__ import annotations

from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr, variable

STEPS_A_BLOCK = 4
_WIDTHS = {DType.I32: 16, DType.I8: 8}  # the weights in 8 bytes. 4-bit ones come in words.


@dataclass(frozen=True)
class _Codes:
    load: Scalar
    start: Expr


def _codes(weights: Scalar, width: int) -> _Codes | None:
    """The load that gives this run of weights their 8 bytes."""
    lane = lane_of(width)
    loads = [load for load in weights.find("load") if load.depends_on(lane)]
    if len(loads) != 1 or _WIDTHS.get(loads[0].dtype) != width or weights.find("choose") or weights.find("let"):
        return None
    (load,), in_8_bytes = loads, 64 // loads[0].dtype.bits
    start = load.indices[0] - lane * in_8_bytes // width
    return None if start.depends_on(lane) or start.factor % in_8_bytes else _Codes(load, start)


def width_for_block_reads(b: KernelBuilder, kernel: Contraction) -> int | None:
    """How many weights a thread takes in a step, if those of neighbouring steps are neighbours in memory."""

    def suits(right: Scalar, width: int) -> bool:
        let, step = kernel.lookup_in(right), variable("step", kernel.depth.extent // width)
        codes = _codes(at(let.operands[1] if let else right, [kernel.depth], [step * width + lane_of(width)]), width)
        return codes is not None and not (codes.start - step * (64 // codes.load.dtype.bits)).depends_on(step)

    widths = [n for n in _WIDTHS.values() if b.target.has_block_reads and kernel.depth.extent.factor % n == 0]
    return next((n for n in widths if all(suits(right, n) for right in kernel.rights)), None)


def read_block(b: KernelBuilder, first_weights: Scalar, width: int) -> Val:
    """Reads several steps of weights with one block read.

    `first_weights` are those of the sub-group's first lane, in the first of the steps.
    """
    codes = _codes(first_weights, width)
    assert codes is not None
    b.features.add(features.BLOCK_READS)
    name = f"read_codes_{codes.load.dtype.value}"
    words: Val = b.primitive(name, [b.inputs[codes.load.detail.position], codes.start], DType.I32, 2 * STEPS_A_BLOCK)
    return words


def from_block(b: KernelBuilder, weights: Scalar, width: int, block: Val, step: int) -> Scalar:
    codes, words = _codes(weights, width), block.split(2)[step]
    assert codes is not None
    if codes.load.dtype is DType.I8:
        return weights.replace(codes.load, held(b.op("vector.bitcast", [words], DType.I8, width)))
    return weights.replace(codes.load, held(b.vector([words[n // 8] for n in range(width)])))
