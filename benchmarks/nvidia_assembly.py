"""Assembles every kernel of the benchmarks' models for consumer NVIDIA cards with `ptxas`. Needs no GPU.

clang and libclc stand in for the driver's OpenCL compiler: install Debian's clang-19 and libclc-19, and CUDA 13's
`ptxas`. It exits with 1 if a kernel doesn't assemble, or takes more than a card has.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import skeleton
from offline_models import MODELS, described, program_for

from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import DeviceInfo

CLANG, PTXAS, LIBCLC = shutil.which("clang-19"), shutil.which("ptxas"), Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
IS_INSTALLED = bool(CLANG and PTXAS and LIBCLC.exists())
REGISTERS, REPORTED_LOCAL_MEMORY = 65536, 48 * 1024  # of a work-group


@dataclass(frozen=True)
class Card:
    """`local_memory` is the most that the hardware gives a work-group, from the CUDA programming guide."""

    name: str
    capability: tuple[int, int]
    compute_units: int
    local_memory: int

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    def target(self, is_granted: bool) -> Target:
        """The target if the driver grants more local memory than it reports, or else if it doesn't."""
        device = DeviceInfo(
            REPORTED_LOCAL_MEMORY, 1024, self.compute_units, nvidia_capability=self.capability, exact_division=True
        )
        return choose_target(device) if is_granted else choose_target(device).within_promised_memory()


CARDS = [
    Card("A100", (8, 0), 108, 163 * 1024),
    Card("RTX 3060", (8, 6), 28, 99 * 1024),
    Card("RTX 4090", (8, 9), 128, 99 * 1024),
    Card("RTX 5070", (12, 0), 48, 99 * 1024),
]


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled: int
    local_bytes: int


def _output(command: list[str], given: str) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result


@cache
def _ptx(kernel: Kernel) -> str:
    command = [CLANG, "-x", "cl", "-cl-std=CL1.2", "-w", "-O3", "-S", "-o", "-", "-target", "nvptx64-nvidia-nvcl"]
    command += ["-march=sm_80", "-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(LIBCLC), "-"]
    return _output(command, kernel.source).stdout


def usage_of(kernel: Kernel, architecture: str) -> Usage:
    """`ptxas` refuses over 48 KB of static shared memory, so the array is made dynamic, and counted here."""
    ptx = _ptx(kernel)
    ptx = re.sub(r"\.version .*", ".version 8.7", ptx, count=1).replace(".target sm_80", f".target {architecture}", 1)
    array = re.search(r"\.shared \.align \d+ \.b8 (\S+local_memory)\[(\d+)\];", ptx)
    if array:
        ptx = ptx.replace(array[0], "").replace(
            ".address_size 64", f".address_size 64\n.extern .shared .b8 {array[1]}[];"
        )
    limit = [f"--maxrregcount={kernel.register_limit}"] * bool(kernel.register_limit)
    report = _output([PTXAS, "-v", f"-arch={architecture}", *limit, "-o", os.devnull, "/dev/stdin"], ptx).stderr
    found = [re.search(rf"(\d+) {words}", report) for words in ("registers", "bytes spill stores", "bytes smem")]
    registers, spilled, static = (int(number[1]) if number else 0 for number in found)
    return Usage(registers, spilled, static + (int(array[2]) if array else 0))


def main() -> None:
    header = ["model", "card", "local memory", "kernels", "that spill", "most bytes spilled", "most local memory, KB"]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    exports = {name: partial(skeleton.model_of, name, has_weights=False) for name in skeleton.NAMES}
    all_fit, usages = True, dict[tuple[Kernel, Card], Usage]()
    for name, make in ({name: x for name, x in MODELS.items() if "Llama" not in name} | exports).items():
        spec = described(make())
        for card, is_granted in [*((card, True) for card in CARDS), (CARDS[1], False)]:
            program = program_for(spec, card.target(is_granted))
            kernels = {launch.kernel for launch in (*program.setup, *program.launches)}
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                new = [kernel for kernel in kernels if (kernel, card) not in usages]
                found = pool.map(partial(usage_of, architecture=card.architecture), new)
                usages |= {(kernel, card): usage for kernel, usage in zip(new, found, strict=True)}
            own, room = (
                {x: usages[x, card] for x in kernels},
                card.local_memory if is_granted else REPORTED_LOCAL_MEMORY,
            )
            all_fit &= all(x.local_bytes <= room and x.registers * k.group_size <= REGISTERS for k, x in own.items())
            spills, local = [x.spilled for x in own.values()], max(x.local_bytes for x in own.values())
            cells = f"{room // 1024} KB | {len(own)} | {sum(map(bool, spills))} | {max(spills)} | {local // 1024}"
            print(f"| {name} | {card.name} ({card.architecture}) | {cells} |", flush=True)
    sys.exit(not all_fit)


if __name__ == "__main__":
    main()
