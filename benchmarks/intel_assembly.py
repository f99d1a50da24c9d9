"""Compiles attention and MatMul for Intel GPUs with `ocloc`, and counts the hot loop's instructions. Needs no GPU.

Run `tests/support/get-intel-driver .venv/intel` first.
"""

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
from intel_driver import OCLOC, PRODUCTS, Product, device_info

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.op.spec import constant_inputs
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.samples import llama

CASES = ["attention 64", "attention 80", "attention 128", "MatMul", "int4 MatMul"]


@dataclass(frozen=True)
class Mix:
    """Instructions in the steady-state loop, and how many bytes of registers the whole kernel keeps in memory."""

    dpas: int
    sends: int
    other: int
    spilled: int
    synchronises: bool  # whether the loop has a barrier
    local_bytes: int


def model_for(case: str) -> ov.Model:
    if case == "MatMul":
        x = ops.parameter([4096, 1536], np.float16)
        return ov.Model([ops.matmul(x, np.ones((1536, 1536), np.float16), False, True)], [x])
    if case == "int4 MatMul":
        x, weights = ops.parameter([4096, 1536], np.float32), np.random.default_rng(0).random((1536, 1536), np.float32)
        return ov.Model([ops.matmul(x, llama.compressed(weights, "u4", 128), False, True)], [x])
    parameters = [ops.parameter([2, 24, 4429, int(case.split()[1])], np.float16) for _ in range(3)]
    return ov.Model([ops.scaled_dot_product_attention(*parameters)], parameters)


def kernel_for(case: str, target: Target) -> Kernel:
    (op,) = (
        node
        for node in ov_mlir_ext.transform(model_for(case), "*", "f16").get_ops()
        if isinstance(node, ov_mlir_ext.MLIROp)
    )
    return op.function.compile_with(op.function.options(target, frozenset(constant_inputs(op)))).launches[-1].kernel


def assemble(source: str, options: str, device: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        environment = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        command = [OCLOC, "compile", "-file", "kernel.cl", "-device", device, "-options", options]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        return max(Path(folder).glob("*.asm"), key=lambda path: path.stat().st_mtime_ns).read_text()


def loops_of(assembly: str) -> list[list[str]]:
    labels: dict[str, int] = {}
    names: list[str] = []
    loops: list[list[str]] = []
    for line in (line.split("//")[0].strip() for line in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(names)
        elif match := re.match(r"(?:\(.*?\)\s*)?([a-z][\w.]*)", line):
            # Arc A needs a dummy dpas, of a register with itself, before some runs of real ones.
            names.append("dummy" if re.search(r"null:\w+ +(r\d+):\w+ +\1\.0", line) else match[1])
            if back := [labels[word] for word in line.split() if word in labels]:
                loops.append(names[min(back) :])
    return loops


def counts_in(loop: list[str]) -> tuple[int, int, int]:
    """The loop's dpas, its memory accesses, and its other instructions."""
    dpas, sends = (sum(name.startswith(start) for name in loop) for start in ("dpas", ("send", "load", "store")))
    return dpas, sends, len(loop) - dpas - sends


def mix_of(kernel: Kernel, product: Product) -> Mix:
    assembly = assemble(kernel.source, kernel.options, product.device)
    loop = max(loops_of(assembly), key=len, default=[])
    spilled = sum(map(int, re.findall(r"^//\.(?:spill|private memory) size (\d+)", assembly, re.MULTILINE)))
    local_bytes = sum(16 * int(count) for count in re.findall(r"local_memory\[(\d+)\]", kernel.body))
    return Mix(*counts_in(loop), spilled, "sync.bar" in loop, local_bytes)


def measure(case: str, product: Product) -> Mix:
    return mix_of(kernel_for(case, choose_target(device_info(product))), product)


def main() -> None:
    print(
        "| product | kernel | tiling | dpas | sends | other | other for each dpas | bytes spilled |\n"
        + "| --- " * 8
        + "|"
    )
    for product in PRODUCTS.values():
        target = choose_target(device_info(product))
        for case in CASES:
            mix = mix_of(kernel := kernel_for(case, target), product)
            counts = f"{mix.dpas} | {mix.sends} | {mix.other} | {f'{mix.other / mix.dpas:.1f}' if mix.dpas else ''}"
            print(f"| {product.name} ({target.name}) | {case} | {kernel.variants[0]} | {counts} | {mix.spilled} |")


if __name__ == "__main__":
    main()
