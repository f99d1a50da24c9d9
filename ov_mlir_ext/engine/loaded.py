"""A model on its device: built kernels, and the one copy of the weights that all its instances share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ov_mlir_ext.base import progress, settings
from ov_mlir_ext.base.errors import BuildError, gist
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.launching.arenas import Placement, kernels_of
from ov_mlir_ext.engine.launching.runner import Runner
from ov_mlir_ext.engine.launching.weights import Weights, weights_in_turn
from ov_mlir_ext.engine.programs import compiled_states, tuned_programs
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.engine.states.values import States
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.program.states import State
from ov_mlir_ext.runtime.device import Data, Device

Constants = Mapping[int, Data]  # a function's weights as the model has them, by the argument's number
Vouch = Callable[[Collection[Kernel], bool], None]  # raises unless the kernels may run. With True it may build them.
ThroughCache = Callable[[list[Kernel]], bool]  # builds the kernels, and tells whether a user's cache had them


class CompiledSpec:
    """A model's programs for one device, before anything is built. The lists are in the order of `spec.functions`.

    Without a function to `vouch` for its kernels, all of the target must have passed the self-check.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: Device,
        target: Target,
        programs: Sequence[Program] | None = None,
        vouch: Vouch = lambda *_: None,
    ) -> None:
        self.spec, self.device, self.target, self.vouch = spec, device, target, vouch
        self.take(programs or tuned_programs(spec, device, target))

    def take(self, programs: Sequence[Program]) -> None:
        self.programs = programs
        self.placements = [Placement(*pair, self.device) for pair in zip(self.spec.functions, programs, strict=True)]

    @cached_property
    def states(self) -> list[State]:
        return compiled_states(self.spec, self.programs[0])

    @property
    def is_draft(self) -> bool:
        return any(program.is_draft for program in self.programs)

    def in_another_range(self, spec: ModelSpec) -> CompiledSpec:
        return CompiledSpec(spec, self.device, self.target, vouch=self.vouch)

    @property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self.placements)

    def load(self, constants: Sequence[Constants]) -> LoadedModel:
        """Builds the kernels, and brings each function's weights to the device."""
        build_together([self])
        progress.now("loading the weights")
        weights = [
            Weights(placement, weights_in_turn(placement.program, self.device, given, placement.program.weights))
            for placement, given in zip(self.placements, constants, strict=True)
        ]
        return LoadedModel(self, weights)


def build_together(models: Sequence[CompiledSpec], through_cache: ThroughCache | None = None) -> bool:
    """Builds the kernels, and returns what `through_cache` says of them. Chains that don't build are dropped."""
    kernels = kernels_of([placement for model in models for placement in model.placements])
    models[0].vouch(kernels, through_cache is None)
    try:
        is_from_cache = through_cache is not None and through_cache(kernels)
        models[0].device.build(kernels, wide_index=False)
    except BuildError as error:
        if settings.switch("OV_MLIR_STRICT") or not any(x.chains for model in models for x in model.programs):
            raise
        for model in models:
            model.take([replace(program, chains=()) for program in model.programs])
        is_from_cache = build_together(models, through_cache)
        settings.log.warning("%r launches its kernels singly, since %s", models[0].spec.name, gist(error))
    return is_from_cache


@dataclass
class _Form:
    """The kernels for one way to treat f16's range."""

    compiled: CompiledSpec
    runners: list[Runner]
    has_its_weights: bool


class LoadedModel:
    """A model that is ready to run, through any number of `Instance`s."""

    def __init__(self, compiled: CompiledSpec, weights: Sequence[Weights]) -> None:
        self.device = compiled.device
        with self.device.lock:
            self._form = _Form(compiled, [*map(Runner, compiled.placements, weights)], has_its_weights=True)

    @property
    def compiled(self) -> CompiledSpec:
        return self._form.compiled

    @property
    def spec(self) -> ModelSpec:
        return self._form.compiled.spec

    @property
    def runners(self) -> list[Runner]:
        """A runner for each function. They are valid while the device's lock is held."""
        form = self._form
        if not form.has_its_weights:
            with self.device.lock:
                for runner in form.runners:
                    runner.weights.convert_for(runner.program)
                form.has_its_weights = True
        return form.runners

    def widen(self, cause: str) -> None:
        """Makes the model compute in bf16 from now on, if f16 was our choice."""
        with self.device.lock:
            if self.spec.f16_range is F16Range.WATCHED:
                warn_of_bf16(self.spec, cause)
                wide = self.compiled.in_another_range(replace(self.spec, f16_range=F16Range.WIDENED))
                build_together([wide])
                weights = [runner.weights for runner in self.runners]
                self._form = _Form(wide, [*map(Runner, wide.placements, weights)], has_its_weights=False)

    def complete(self, full: CompiledSpec) -> None:
        """Takes the built, full programs in place of its drafts, between two calls. A widened model has its own."""
        draft = self._form
        if draft.compiled.spec != full.spec:
            return
        if [*map(_layout, draft.compiled.programs)] != [*map(_layout, full.programs)]:
            raise BuildError("its full programs want their weights or states in another form")
        runners = [*map(Runner, full.placements, (runner.weights for runner in draft.runners))]
        with self.device.lock:
            if self._form is draft:
                # A call in flight may still read the pinned memory that goes with the draft's runners.
                self._form, self._draft = _Form(full, runners, has_its_weights=True), draft

    def new_states(self) -> States:
        return States(self.device, self.compiled.states)


def _layout(program: Program) -> object:
    return program.buffers, program.setup, program.weights, program.states


def warn_of_bf16(spec: ModelSpec, cause: str) -> None:
    message = (
        "%r computes in bf16, which has fewer digits, since f16 can't hold %s. INFERENCE_PRECISION_HINT overrides this"
    )
    settings.log.warning(message, spec.name, cause)
