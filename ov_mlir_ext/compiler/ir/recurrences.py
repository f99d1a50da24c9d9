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
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide

_ALIGNMENT = 16  # elements, so that every slot can be read in vectors
_MOST_LOCAL = 6144  # elements of a line's slots that fit in any device's local memory
_FEWEST_WIDE_TERMS = 2**17  # of a line's step. With fewer, the weights stay in one compute unit's cache.
_MOST_WIDE_SUMS = 8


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
    """Slots that local memory doesn't hold lie in the result, one line's behind another's from `spill` on.

    If it `may_round`, its products needn't keep all of f32's digits.
    """

    line: Expr
    step: Expr
    states: tuple[Part, ...]
    stages: tuple[Part, ...]
    outputs: tuple[Part, ...]
    spill: Expr
    may_round: bool = False

    @property
    def slots(self) -> tuple[Part, ...]:
        return self.states + self.stages


@dataclass(frozen=True)
class WideStep:
    """A step with large weights, as formulas of the old states alone: the next `states` and `outputs` at `position`.

    `sums` are the reductions in them, each over `depth`. So the positions can be computed anywhere, in any order.
    """

    position: Expr
    states: tuple[Scalar, ...]
    outputs: tuple[Scalar, ...]
    sums: tuple[Scalar, ...]
    depth: Expr


def wide_step(kernel: Recurrence) -> WideStep | None:
    """None for a small step, or one in which a reduction reads another stage, as a GRU's may read its reset gate."""
    count = len(kernel.states)
    reductions, results = _reductions(kernel.stages), (*kernel.stages[-count:], *kernel.outputs)
    position = results[0].position
    if not _is_large(kernel.stages) or any(x.detail >= count for part in reductions for x in part.value.find("slot")):
        return None
    if len({part.position.extent for part in results}) > 1 or len({x.value.indices[0].extent for x in reductions}) > 1:
        return None

    def inlined(scalar: Scalar) -> Scalar:
        if scalar.op != "slot" or scalar.detail < count:
            return scalar
        stage: Part = kernel.slots[scalar.detail]
        return stage.value.rewrite(inlined, done).substitute(binding([stage.position], scalar.indices))

    done: dict[Scalar, Scalar] = {}
    values = [x.value.rewrite(inlined, done).substitute(binding([x.position], [position])) for x in results]
    sums = tuple(dict.fromkeys(total for value in values for total in value.find("reduce")))
    is_guarded = any(x.find("reduce") for value in values for x in (*value.find("choose"), *value.find("let")))
    if is_guarded or not 0 < len(sums) <= _MOST_WIDE_SUMS:
        return None
    return WideStep(position, (*values[:count],), (*values[count:],), sums, sums[0].indices[0].extent)


def _reductions(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.value.op == "reduce"]


def _is_large(parts: Sequence[Part]) -> bool:
    terms = (part.position.extent * part.value.indices[0].extent for part in _reductions(parts))
    return sum(count.bounds[0] for count in terms) >= _FEWEST_WIDE_TERMS


def slot_starts(slots: Sequence[Part]) -> list[Expr]:
    """Where each slot starts in a line's memory, and then their end."""
    return [*accumulate((ceil_divide(x.position.extent, _ALIGNMENT) * _ALIGNMENT for x in slots), initial=ZERO)]


def fit_in_local_memory(slots: Sequence[Part]) -> bool:
    return slot_starts(slots)[-1].bounds[1] <= _MOST_LOCAL


def spilled_elements(slots: Sequence[Part]) -> Expr:
    """How much of the result each line may need for its slots."""
    return ZERO if fit_in_local_memory(slots) and not _is_large(slots) else slot_starts(slots)[-1]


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
