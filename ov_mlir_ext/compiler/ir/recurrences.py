"""A recurrence: a loop over steps that is one kernel, since its states fall into lines that never read one another.

A line is a sequence of an LSTM's batch, or a column of one head's state in the gated delta rule. It has numbered slots,
first its states and then its stages, which formulas read with the op `slot`:

    a step:  each stage in turn, from the states and earlier stages ▶ the outputs ▶ the last stages become the states
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide

_ALIGNMENT = 16  # elements, so that every slot can be read in vectors
_MOST_LOCAL = 6144  # elements of a line's slots that fit in any device's local memory


@dataclass(frozen=True)
class Part:
    """A state, stage or output of one line: its `value` at each `position`. Only a stage's may be a reduction.

    A state's value is its initial one. A state's last value and each step's output go to `offset` of the result.
    """

    position: Expr
    value: Scalar
    offset: Expr = ZERO

    def as_scalar(self) -> Scalar:
        return node("part", DType.F32, [self.value], [self.position, self.offset])


@dataclass(frozen=True)
class Recurrence:
    """Slots that don't fit in local memory lie in the result, one line's behind another's from `spill` on."""

    line: Expr
    step: Expr
    states: tuple[Part, ...]
    stages: tuple[Part, ...]
    outputs: tuple[Part, ...]
    spill: Expr

    @property
    def slots(self) -> tuple[Part, ...]:
        return self.states + self.stages


def slot_starts(slots: Sequence[Part]) -> list[Expr]:
    """Where each slot starts in a line's memory, and then their end."""
    return [*accumulate((ceil_divide(x.position.extent, _ALIGNMENT) * _ALIGNMENT for x in slots), initial=ZERO)]


def spilled_elements(slots: Sequence[Part]) -> Expr:
    """How much of the result each line needs for its slots."""
    room = slot_starts(slots)[-1]
    return ZERO if room.bounds[1] <= _MOST_LOCAL else room


def recurrence_body(
    step: Expr,
    lines: Sequence[Expr],
    states: Sequence[Part],
    stages: Sequence[Part],
    outputs: Sequence[Part],
    spill: Expr,
) -> Scalar:
    """The body of the flat f32 tensor that holds all results. `lines` are the variables that together name a line."""
    parts = [part.as_scalar() for part in (*states, *stages, *outputs)]
    return node("recurrence", DType.F32, parts, [spill, step, *lines], (len(states), len(stages)))


def recurrence_of(body: Scalar, line: Expr) -> Recurrence:
    """The kernel for a body whose variables of lines have been replaced by formulas of the one `line`."""
    parts = tuple(Part(x.indices[0], x.operands[0], x.indices[1]) for x in body.operands)
    (states, stages), (spill, step, *_) = body.detail, body.indices
    return Recurrence(line, step, parts[:states], parts[states : states + stages], parts[states + stages :], spill)
