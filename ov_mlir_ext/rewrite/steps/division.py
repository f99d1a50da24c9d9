"""Makes steps of a placement's levels, and finds the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ov_mlir_ext.converters.states import StateNodes
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.rewrite.steps.placement import Placement, Side
from ov_mlir_ext.rewrite.steps.submodels import BodyModel


@dataclass(eq=False)
class StepNodes:
    """One step, in the survey's terms.

    - `reads` has the step that gives each tensor, or None for an input of the model.
    - `handed` has the results that later steps read, and whether the host needs each.
    - `outputs` are the numbers of the model's outputs that the device's last step writes before those.
    - `late` has the step that gives a state its new value, if that is a later one.
    """

    level: int
    members: list[int] = field(default_factory=list)
    reads: dict[PortKey, StepNodes | None] = field(default_factory=dict)
    handed: dict[PortKey, bool] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    states: list[StateNodes] = field(default_factory=list)
    late: dict[StateNodes, StepNodes] = field(default_factory=dict)

    @property
    def side(self) -> Side:
        return Side.of(self.level)


class Division:
    """`steps` are in order. `ends` has each output of the model, with the step that gives it."""

    def __init__(
        self, found: Survey, placement: Placement, results: Sequence[int], bodies: Mapping[int, Sequence[BodyModel]]
    ) -> None:
        self._found, self._placement, self._steps = found, placement, dict[tuple[int, int], StepNodes]()
        self._homes = {n: self._step_at(level, n) for n, level in sorted(placement.levels.items())}
        for position, step in self._homes.items():
            step.members.append(position)
        self._last = self._step_at(placement.last)
        self.ends = [self._end(n, found.sources[position][0]) for n, position in enumerate(results)]
        for state in found.states:
            (owner := self._homes[state.read]).states.append(state)
            if placement.is_late(state):
                owner.late[state] = self._hand_over(found.sources[state.assign][0], on_host=True)
        for position, own in bodies.items():
            self._pass_constants(position, own)
        self.steps = [step for _, step in sorted(self._steps.items())]
        for step in reversed(self.steps):
            self._connect(step)

    def _pass_constants(self, position: int, bodies: Sequence[BodyModel]) -> None:
        """Has the host's step before a branch or a loop give it the constants that its bodies don't hold."""
        step, node = self._homes[position], self._found.nodes[position]
        step.handed |= {(position, n): step.handed.get((position, n), False) for n in range(node.get_output_size())}
        fed = (feed.read for body in bodies for feed in body.feeds if feed.read is not None)
        for n in (*range({"If": 1, "Loop": 2}.get(node.get_type_name(), 0)), *fed):
            if (port := self._found.sources[position][n])[0] in self._placement.fixed:
                step.reads[port] = self._hand_over(port, True, self._step_at(step.level - Side.CONTROL))

    def _step_at(self, level: int, position: int = 0) -> StepNodes:
        return self._steps.setdefault((level, position * (Side.of(level) is Side.CONTROL)), StepNodes(level))

    def _end(self, number: int, port: PortKey) -> tuple[PortKey, StepNodes]:
        home = self._homes.get(port[0], self._last)
        if home.side is Side.HOST or home.level > self._last.level:
            return port, self._hand_over(port, on_host=True)
        self._last.outputs.append(number)
        return port, self._last

    def _hand_over(self, port: PortKey, on_host: bool, home: StepNodes | None = None) -> StepNodes:
        home = home or self._homes[port[0]]
        home.handed[port] = on_host or home.handed.get(port, False)
        return home

    def _needs(self, step: StepNodes) -> Iterable[PortKey]:
        found, placement = self._found, self._placement
        needs = [port for position in step.members for port in placement.needs(position, step.side)]
        if step.side is not Side.DEVICE:
            return needs
        assigned = (found.sources[state.assign][0] for state in step.states if state not in step.late)
        return [*needs, *found.ports_behind([*(self.ends[n][0] for n in step.outputs), *step.handed, *assigned])]

    def _connect(self, step: StepNodes) -> None:
        placement, on_host = self._placement, step.side is Side.HOST
        for port in self._needs(step):
            if port[0] in placement.fixed:
                continue
            if not placement.is_input(port[0]):
                if self._homes[port[0]] is not step:
                    step.reads[port] = self._hand_over(port, on_host)
            elif step.level > self._last.level:  # by then an output may have overwritten the caller's tensor
                step.reads[port] = self._hand_over(port, on_host, self._last)
            else:
                step.reads[port] = None
