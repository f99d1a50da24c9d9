"""A decoding step as one persistent kernel, against its launches. Needs an H100 or H200.

The step's own kernels become phases, with a barrier across the device between them. That hangs unless all work-groups
are resident, which OpenCL doesn't promise, so this is an experiment and no part of the compiler.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import numpy as np
import pyopencl as cl
from harness import host_time, print_table
from int4_models import PAST, Ours
from int4_networks import Int4
from language_model import SHAPE
from peers import over
from together import measure_in_turn

from ov_mlir_ext.program.program import C_STORAGE, Kernel
from ov_mlir_ext.resident.runner import Runner

LOCAL_BYTES, TABLE_WIDTH, MOST_BARRIERS = 200 * 1024, 72, 15
WEIGHTS = {"f16": Int4.as_f16, "int4": Int4.as_int4}
_LOCAL_ARRAY = re.compile(r"__local uint4 local_memory\[(\d+)\].*")

# A work-group of the persistent kernel holds several of a phase's, each with a named barrier and its own local memory.
_PHASE = """
case {number}: {{
  const int team = get_local_id(0) / {size}, member = get_local_id(0) % {size};
  __local uint4* local_memory = all_local + team * {pieces};
  {pointers}
  for (int group = team * get_num_groups(0) + get_group_id(0); team < {teams} && group < groups;
       group += {teams} * get_num_groups(0)) {{
    {body}
    {barrier};
  }}
}} break;"""
_STEP = """
kernel void address(global char* buffer, global ulong* out) {{ *out = (ulong)buffer; }}

kernel void step(global const ulong* restrict table, int phases, volatile global int* arrived, int before) {{
  local uint4 all_local[{pieces}] __attribute__((aligned(1024)));
  for (int phase = 1; phase <= phases; phase++, table += {width}) {{
    const int groups = table[1];
    switch ((int)table[0]) {{ {cases} }}
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {{
      __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
      atomic_inc(arrived);
      while (*arrived < (before + phase) * get_num_groups(0)) {{}}
      __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
    }}
    barrier(CLK_GLOBAL_MEM_FENCE);
  }}
}}"""


def as_phase(number: int, kernel: Kernel, threads: int) -> str:
    size, found = kernel.group_size, _LOCAL_ARRAY.search(kernel.body)
    pieces = -(-int(found[1]) // 64) * 64 if found else 0
    teams = min(threads // size, LOCAL_BYTES // 16 // max(pieces, 1), MOST_BARRIERS)
    barrier = f'__asm__ volatile("bar.sync %0, {size};" :: "r"(team + 1) : "memory")'
    body = re.sub(r"barrier\(\w+\)", barrier, _LOCAL_ARRAY.sub("", kernel.body))
    for function, own in (("get_local_id", "member"), ("get_group_id", "group"), ("get_num_groups", "groups")):
        body = body.replace(f"{function}(0)", own)
    ports = [(f"in{n}", f"const {C_STORAGE[dtype]}") for n, dtype in enumerate(kernel.inputs)]
    ports += [(f"out{n or ''}", C_STORAGE[dtype]) for n, dtype in enumerate((kernel.output, *kernel.more_outputs))]
    pointers = "".join(
        f"global {type_}* {name} = (global {type_}*)table[{2 + n}]; const int {name}_ALIGNED = 1, {name}_HALF = 0;\n"
        for n, (name, type_) in enumerate(ports)
    )
    return _PHASE.format(
        number=number, size=size, pieces=pieces, teams=teams, pointers=pointers, body=body, barrier=barrier
    )


def source_of(kernels: Sequence[Kernel], threads: int) -> str:
    cases = "".join(as_phase(n, kernel, threads) for n, kernel in enumerate(kernels))
    prelude = max((kernel.prelude for kernel in kernels), key=len)
    return f"#define MLIR_HAS_ARENAS\n{prelude}" + _STEP.format(
        pieces=LOCAL_BYTES // 16, width=TABLE_WIDTH, cases=cases
    )


class Step:
    """The last call of a model, which can be run again either way."""

    def __init__(self, make: Callable[[], Ours]) -> None:
        with mock.patch.object(Runner, "point", autospec=True, side_effect=Runner.point) as spy:
            self._ours = make()
            self._ours.token(PAST)
        self.runner: Runner = spy.call_args.args[0]
        self._places = {own[1]: (*own[2:], 0)[:2] for own, _ in spy.call_args_list if own[0] is self.runner}
        self.launches, self._queue = self.runner._chosen[0], self.runner.device.queue

    def launched(self) -> None:
        self.runner.launch()
        self._queue.finish()

    def persistent(self, threads: int) -> Callable[[], None]:
        runner, device = self.runner, self.runner.device
        kernels = list(dict.fromkeys(launch.kernel for launch in self.launches))
        program = device.program(source_of(kernels, threads), f"-cl-nv-maxrregcount={65536 // threads}")
        find, step, found = program.address, program.step, device.allocate(8)

        def address(buffer: cl.Buffer, offset: int) -> int:
            find(self._queue, [1], [1], buffer, found)
            cl.enqueue_copy(self._queue, start := np.zeros(1, np.uint64), found)
            return int(start[0]) + offset

        table = np.zeros((len(self.launches), TABLE_WIDTH), np.uint64)
        for row, launch in zip(table, self.launches, strict=True):
            sizes = [runner.mailbox.size_lists[runner._size_lists.index(launch.sizes)]] if launch.sizes else []
            places = [*map(self._places.__getitem__, launch.inputs), *sizes]
            places += map(self._places.__getitem__, launch.outputs)
            groups = runner._items[launch.groups * launch.kernel.group_size].value // launch.kernel.group_size
            row[: 2 + len(places)] = [kernels.index(launch.kernel), groups, *(address(*place) for place in places)]
        phases, arrived = device.upload(table.view(np.uint8)), device.upload(np.zeros(4, np.uint8))
        barriers_so_far = iter(range(0, 2**20, len(table)))

        def run() -> None:
            arguments = phases, np.int32(len(table)), arrived, np.int32(next(barriers_so_far))
            step(self._queue, [device.info.compute_units * threads], [threads], *arguments).wait()

        return run

    def logits_of(self, run: Callable[[], None]) -> np.ndarray:
        (buffer, _), logits = self._places[self.runner.program.outputs[0]], np.zeros(SHAPE.vocabulary, np.float32)
        cl.enqueue_copy(self._queue, buffer, logits)
        run()
        cl.enqueue_copy(self._queue, logits, buffer)
        return logits


def prepare(weights: str) -> Callable[[], list[str]]:
    step = Step(partial(Ours, SHAPE, WEIGHTS[weights], [PAST]))
    runs = [step.persistent(threads) for threads in (512, 1024)]

    def measure() -> list[str]:
        for run in runs:
            np.testing.assert_allclose(step.logits_of(run), step.logits_of(step.launched), atol=1e-2)
        launched = host_time(step.launched)
        times = [over(host_time(run), launched) for run in runs]
        return [f"Llama 1.2B, {weights}", str(len(step.launches)), f"{launched:.2f}", *times]

    return measure


def main() -> None:
    header = ["a token's kernels", "launches", "launched", "persistent, 512 threads", "1,024 threads"]
    print_table(header, measure_in_turn(prepare, list(WEIGHTS)))


if __name__ == "__main__":
    main()
