"""Compiles a model's functions, so that they agree on how each state is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.spec import BoundFunction, ModelSpec
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import tuned_program
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.program.states import State
from ov_mlir_ext.runtime.device import Device

Compile = Callable[[StoredFunction, Options], Program]
CACHE_TYPES = {name: DType(name) for name in ("f32", "f16", "bf16")}
CACHE_TYPES |= dict.fromkeys(("u8", "i8", "u4", "i4"), DType.I8)


def _options(spec: ModelSpec, function: BoundFunction, target: Target) -> Options:
    return replace(
        function.stored.options(target, function.weights),
        f16_range=spec.f16_range,
        shared=function.shared,
        input_types=function.input_types,
        output_types=function.output_types,
    )


def step_options(spec: ModelSpec, target: Target) -> Options:
    nameless = tuple(replace(state, name="") for state in spec.step.with_ports_of(spec.states))
    return replace(_options(spec, spec.step, target), states=nameless, cache_type=CACHE_TYPES.get(spec.cache_precision))


def compiled_states(spec: ModelSpec, step: Program) -> list[State]:
    """The model's states, with what the compiler decided about them."""
    return [replace(compiled, name=state.name) for state, compiled in zip(spec.states, step.states, strict=True)]


def compile_programs(spec: ModelSpec, target: Target, compile_: Compile) -> list[Program]:
    """A program for each of `spec.functions`."""
    programs = [compile_(spec.step.stored, step_options(spec, target))]
    # A quantised cache starts empty, so its start writes nothing.
    stored = [state.type.dtype if state.is_quantised else state.dtype for state in programs[0].states]
    for start in spec.starts:
        states, ports = dict(start.states), start.stored.interface.inputs
        inputs = tuple(stored[states[n]] if n in states else port.dtype for n, port in enumerate(ports))
        outputs = tuple(stored[n] for n in start.writes)
        options = replace(_options(spec, start, target), input_types=inputs, output_types=outputs)
        programs.append(compile_(start.stored, options))
    return programs


def tuned_programs(spec: ModelSpec, device: Device, target: Target, is_draft: bool = False) -> list[Program]:
    def compile_(function: StoredFunction, options: Options) -> Program:
        return tuned_program(device, function, replace(options, is_draft=is_draft))

    return compile_programs(spec, target, compile_)
