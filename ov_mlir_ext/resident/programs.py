"""Compiles a whole model's functions, so that they agree on how each state is stored."""

from __future__ import annotations

from dataclasses import replace

from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.tuning_records import tuned_program
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Program, StatePorts
from ov_mlir_ext.resident.description import Description, Function
from ov_mlir_ext.resident.quantised_cache import is_quantised
from ov_mlir_ext.runtime.device import Device

_CACHE_TYPES = {name: DType(name) for name in ("f32", "f16", "bf16")} | dict.fromkeys(
    ("u8", "i8", "u4", "i4"), DType.I8
)


def _options(description: Description, function: Function, target: Target) -> Options:
    return replace(function.stored.options(target, function.weights), is_resident=True, f16_range=description.f16_range)


def step_options(description: Description, target: Target) -> Options:
    step, written = description.step, description.step.written
    states = tuple(StatePorts(argument, written.get(n), description.states[n].axis) for argument, n in step.states)
    cache_type = _CACHE_TYPES.get(description.cache_precision)
    return replace(_options(description, step, target), states=states, cache_type=cache_type)


def storage_of_states(description: Description, step: Program) -> list[DType]:
    types = [state.type.element.dtype for state in description.states]
    for argument, n in description.step.states:
        types[n] = step.buffers[argument].dtype
    return types


def compile_programs(description: Description, device: Device) -> list[Program]:
    """In the order of `Description.functions`."""
    target = target_for(device)
    programs = [tuned_program(device, description.step.stored, step_options(description, target))]
    # A quantised cache starts empty, so its start writes nothing.
    pairs = zip(description.states, storage_of_states(description, programs[0]), strict=True)
    stored = [state.type.element.dtype if is_quantised(state, dtype) else dtype for state, dtype in pairs]
    for start in description.starts:
        states, ports = dict(start.states), start.stored.interface.inputs
        inputs = tuple(stored[states[n]] if n in states else port.dtype for n, port in enumerate(ports))
        outputs = tuple(stored[n] for n in start.writes)
        options = replace(_options(description, start, target), input_types=inputs, output_types=outputs)
        programs.append(tuned_program(device, start.stored, options))
    return programs
