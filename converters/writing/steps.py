"""Writes an `scf.for` that carries tensors from step to step, and collects others."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ov_mlir_ext.converters.elements import Element
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.writing.linalg import empty, mixed
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, size

STEP = size("step")  # the number of the present one
Step = Callable[[list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def in_steps(
    writer: Writer, count: Expr, initial: Sequence[Value], outputs: Sequence[tuple[Sequence[Expr], Element]], step: Step
) -> tuple[list[Value], list[Value]]:
    """The states after the last step, and the outputs of all steps along a new first axis.

    `step` gets the states, and gives their next values and then the `outputs`, which have these shapes and types.
    """
    starts = [*initial, *(empty(writer, [count, *shape], element) for shape, element in outputs)]
    if any(ZERO in x.shape for x in starts):
        raise Refusal("a state or a result is always empty")
    carried = [Value.named(writer, writer.fresh_name(), x.element, x.shape) for x in starts]
    counter = writer.fresh_name()
    pairs = ", ".join(f"{own.name} = {start.name}" for own, start in zip(carried, starts, strict=True))
    types, limits = ", ".join(x.type for x in starts), f"{writer(0)} to {writer(count)} step {writer(1)}"
    with writer.region(f"scf.for {counter} = {limits} iter_args({pairs}) -> ({types})", "", len(starts)) as name:
        writer.known[STEP] = counter
        states, found = step(carried[: len(initial)])
        names = [state.name for state in states]
        for part, whole in zip(found, carried[len(initial) :], strict=True):
            lists = [STEP, *[ZERO] * part.rank], [ONE, *part.shape], [ONE] * whole.rank
            place = " ".join(mixed(writer, items) for items in lists)
            names.append(
                writer.op(f"tensor.insert_slice {part.name} into {whole.name}{place} : {part.type} into {whole.type}")
            )
        writer.line(f"scf.yield {', '.join(names)} : {types}")
    results = [Value.named(writer, f"{name}#{n}", x.element, x.shape) for n, x in enumerate(starts)]
    return results[: len(initial)], results[len(initial) :]
