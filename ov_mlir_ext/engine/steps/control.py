"""Runs a branch or a loop from the host. Its bodies are models, and what they carry stays on the device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ov_mlir_ext.engine.slots import Input, Output, Slot
from ov_mlir_ext.engine.steps.handover import hand_over, keep_on_device
from ov_mlir_ext.engine.steps.outline import Body, ControlStep, Outline, Take
from ov_mlir_ext.runtime.device import Device


class BodyInstance(Protocol):
    inputs: list[Input]
    outputs: list[Output]

    def start(self) -> None: ...

    def finish(self) -> None: ...


class Control:
    """An If has an instance of each branch. A loop has two of its body, which read each other's results in turn."""

    def __init__(
        self, step: ControlStep, given: Sequence[Slot | None], device: Device, new: Callable[[Outline], BodyInstance]
    ) -> None:
        self._step, self._given = step, {n: slot for n, slot in enumerate(given) if slot is not None}
        self.results = [Output(port, device) for port in step.results]
        self._bodies = [(body, new(body.outline)) for body in (step.bodies * 2)[:2]]
        for body, instance in self._bodies:
            on_host = {body.condition, *(take.output for take in body.takes if take.slices)}
            for n, result in enumerate(instance.outputs):
                if n not in on_host:
                    keep_on_device(result, device)

    def __call__(self) -> None:
        if self._step.op == "If":
            self._iterate([self._bodies[0 if self._given[0].on_host().all() else 1]], limit=1)
        elif self._step.op == "Loop":
            limit = int(self._given[0].on_host().item()) * bool(self._given[1].on_host().all())
            self._iterate(self._bodies, limit if limit >= 0 else None)
        else:
            self._iterate(self._bodies, None)

    def _iterate(self, turns: Sequence[tuple[Body, BodyInstance]], limit: int | None) -> None:
        body, before = turns[0][0], None
        sliced = {x: x.slices.of(self._given[x.read or 0].on_host()) for x in body.feeds if x.slices}
        collected: dict[int, list[np.ndarray]] = {take.output: [] for take in body.takes if take.slices}
        limit = min((n for n in (limit, *map(len, sliced.values())) if n is not None), default=None)
        for number, (_, instance) in enumerate(itertools.islice(itertools.cycle(turns), limit)):
            for slot, feed in zip(instance.inputs, body.feeds, strict=True):
                if feed.read is None:
                    slot.give(np.full(slot.port.type.first_shape or (), number), is_shared=False)
                elif feed.slices:
                    slot.give(sliced[feed][number], is_shared=False)
                elif before is None or feed.carried is None:
                    hand_over(self._given[feed.read], slot)
                else:
                    hand_over(before.outputs[feed.carried], slot)
            instance.start()
            (before := instance).finish()
            for n, parts in collected.items():
                parts.append(instance.outputs[n].on_host().copy())
            if body.condition is not None and not instance.outputs[body.condition].on_host().all():
                break
        for result, take in zip(self.results, body.takes, strict=True):
            result.let_go()
            if take.slices and before:
                result.fill(take.slices.joined(collected[take.output]))
            elif source := before.outputs[take.output] if before else self._initial(body, take):
                _adopt(source, result)

    def _initial(self, body: Body, take: Take) -> Slot | None:
        """What a loop of no iterations gives. Its other results are blank."""
        carried = (feed.read for feed in body.feeds if feed.carried == take.output and not take.slices)
        return next((self._given[read] for read in carried if read is not None), None)


def _adopt(source: Slot, result: Output) -> None:
    if source.tensor is None or isinstance(source, Input):
        result.fill(source.on_host().astype(result.dtype))
    else:
        result.set(source.tensor)
