"""Compiles attention and MatMul for Intel GPUs with `ocloc`, and counts the hot loop's instructions. Needs no GPU."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import Target, offline_target
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.program.program import Kernel

DEVICES = {"xe-hpg": "dg2-g10", "xe2": "pvc", "xe-lp": "tgllp"}  # pvc has the fragment layout of Xe2
CASES = ["attention 64", "attention 80", "attention 128", "MatMul"]


@dataclass(frozen=True)
class Mix:
    """Instructions in the longest loop, and whether anything in the kernel spills."""

    dpas: int
    sends: int
    other: int
    spills: bool


def model_for(case: str) -> ov.Model:
    if case == "MatMul":
        x = ops.parameter([4096, 1536], np.float16)
        return ov.Model([ops.matmul(x, np.ones((1536, 1536), np.float16), False, True)], [x])
    parameters = [ops.parameter([2, 24, 4429, int(case.split()[1])], np.float16) for _ in range(3)]
    return ov.Model([ops.scaled_dot_product_attention(*parameters)], parameters)


def kernel_for(case: str, target: Target) -> Kernel:
    (op,) = (
        node for node in ov_mlir_ext.transform(model_for(case), "*").get_ops() if isinstance(node, ov_mlir_ext.MLIROp)
    )
    (launch,) = op._stored.compile(target, frozenset(constant_inputs(op))).launches
    return launch.kernel


def assemble(source: str, options: str, device: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        environment = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        command = ["ocloc", "compile", "-file", "kernel.cl", "-device", device, "-options", options]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        return max(Path(folder).glob("*.asm"), key=lambda path: path.stat().st_mtime_ns).read_text()


def mix_of(assembly: str) -> Mix:
    labels: dict[str, int] = {}
    names: list[str] = []
    longest: list[str] = []
    for line in (line.split("//")[0].strip() for line in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(names)
        elif match := re.match(r"(?:\(.*?\)\s*)?([a-z]\w*)", line):
            names.append(match[1])
            if back := [labels[word] for word in line.split() if word in labels]:
                longest = max(longest, names[min(back) :], key=len)
    dpas, sends = (sum(name.startswith(start) for name in longest) for start in ("dpas", ("send", "load", "store")))
    spills = re.search(r"^//\.(spill|private memory) size [1-9]", assembly, re.MULTILINE) is not None
    return Mix(dpas, sends, len(longest) - dpas - sends, spills)


def measure(case: str, target: str) -> Mix:
    kernel = kernel_for(case, offline_target(target))
    return mix_of(assemble(kernel.source, kernel.options, DEVICES[target]))


def main() -> None:
    print("| target | kernel | tiling | dpas | sends | other | spills |\n| --- | --- | --- | --- | --- | --- | --- |")
    for target, device in DEVICES.items():
        for case in CASES:
            mix = measure(case, target)
            counts = f"{kernel_for(case, offline_target(target)).variants[0]} | {mix.dpas} | {mix.sends} | {mix.other}"
            print(f"| {target} ({device}) | {case} | {counts} | {'yes' if mix.spills else 'no'} |")


if __name__ == "__main__":
    main()
