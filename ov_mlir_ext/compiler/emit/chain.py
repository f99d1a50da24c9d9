"""Prints the kernel of a chain: a case for each kind of phase, between taking a ticket and counting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from textwrap import indent

from ov_mlir_ext.compiler.emit.kernel import declarations, finished
from ov_mlir_ext.compiler.schedules.building.builder import Scheduled
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.compiler.targets.description import Chaining, read_source
from ov_mlir_ext.program import features
from ov_mlir_ext.program.chains import ChainKernel
from ov_mlir_ext.program.kernel import Kernel


def emit_chain(
    bodies: Sequence[tuple[Scheduled, Kernel]], phases: int, target: Target, chaining: Chaining
) -> ChainKernel:
    """The kernel for up to this many phases. It takes the registers and the local memory of its largest body."""
    local_bytes = max(scheduled.local_bytes for scheduled, _ in bodies)
    if chaining.is_alone:  # only its local memory can keep a second work-group off a compute unit
        local_bytes = max(local_bytes, chaining.local_memory)
    whole = replace(
        bodies[0][0],
        kind="chain",
        local_bytes=local_bytes,
        primitives=frozenset().union(*(scheduled.primitives for scheduled, _ in bodies)),
        divides_exactly=any(scheduled.divides_exactly for scheduled, _ in bodies),
        features=frozenset([features.CHAINS_OF_TILES if chaining.is_alone else features.CHAINS]).union(
            *(kernel.features for _, kernel in bodies)
        ),
        occupancy=min(chaining.occupancy, target.local_memory // (local_bytes + chaining.own_bytes)) or 1,
    )
    cases = "".join(
        f"  case {n}: {{\n{indent(_arguments(kernel) + kernel.body, '  ')}  }} break;\n"
        for n, (_, kernel) in enumerate(bodies)
    )
    body = f"  MLIR_TAKE_TASK\n  switch ((uint)mlir_row[MLIR_FIELD_BODY]) {{\n{cases}  }}\n  MLIR_END_TASK\n"
    plain = finished(whole, target, declarations(whole, target) + body)
    own = f"#define MLIR_MOST_POLLS {chaining.most_polls}u\n{read_source(chaining.counters)}{read_source('chain.cl')}"
    return ChainKernel(
        whole.kind,
        (),
        plain.output,
        plain.group_size,
        prelude=plain.prelude + own,
        body=plain.body,
        options=plain.options.replace("-cl-std=CL1.2", f"-cl-std={chaining.language}"),
        sub_group_size=plain.sub_group_size,
        is_narrow=plain.is_narrow,
        register_limit=plain.register_limit,
        features=plain.features,
        phases=phases,
        arguments=max(len(kernel.ports) for _, kernel in bodies),
    )


def _arguments(kernel: Kernel) -> str:
    lines = [f"  {type_} {name} = MLIR_ARGUMENT({type_}, {n});\n" for n, (name, type_) in enumerate(kernel.ports)]
    return "".join(lines) + "  uint sample = mlir_row[MLIR_FIELD_SAMPLE];\n" * bool(kernel.notes)
