"""GEMVs with compressed weights against reading their bytes, and an int8 GEMM against f16. Needs an NVIDIA card."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from harness import check, kernel_times, print_table
from peers import over
from reading import empty_the_cache, reading_time
from together import measure_in_turn

from ov_mlir_ext.samples import llama

DEPTH, COLUMNS, ROWS, SIDE = 4096, 14336, (1, 2, 4, 8), 4096
WEIGHTS = {"f16": None, "u8": None, "u4": 128}  # and their group sizes


def gemvs(kind: str) -> Callable[[], list[str]]:
    rng, group = np.random.default_rng(0), WEIGHTS[kind]
    weight, x = rng.standard_normal((COLUMNS, DEPTH), np.float32), rng.standard_normal((8, DEPTH)).astype(np.float16)
    stored = llama.in_f16(weight) if kind == "f16" else llama.compressed(weight, kind, group)
    expected = torch.from_numpy(x @ (weight if kind == "f16" else llama.dequantised(weight, kind, group)).T)

    def timed(rows: int) -> tuple[float, float]:
        parameter = ops.parameter([rows, DEPTH], np.float16)
        model = ov.Model([ops.matmul(parameter, stored.input_value(0), False, True)], [parameter])
        times, actual = kernel_times(model, [x[:rows]], before_each=empty_the_cache)
        check(actual, expected[:rows], 2e-3)
        size = sum(node.get_byte_size() for node in model.get_ops() if isinstance(node, ov.op.Constant))
        return sum(times), reading_time(size)

    def measure() -> list[str]:
        found = [timed(rows) for rows in ROWS]
        return [kind, f"{found[0][1] * 1e3:.2f}", *(over(own * 1e3, reading * 1e3) for own, reading in found)]

    measure()
    return measure


def gemm(is_int8: bool) -> Callable[[], list[float]]:
    """The GEMM alone: in a model, the layer before it writes its operand as int8."""
    rng = np.random.default_rng(0)
    x, codes = (rng.integers(-127, 128, (SIDE, SIDE)).astype(np.float16) for _ in range(2))
    parameter = ops.parameter([SIDE, SIDE], np.float16)
    product = ops.matmul(parameter, codes / 1024, False, True)
    if is_int8:  # in f32, as NNCF writes it
        limits = (ops.constant(np.float32(limit)) for limit in (-128, 127) * 2)
        left = ops.fake_quantize(ops.convert(parameter, np.float32), *limits, 256)
        right = ops.convert(ops.constant(codes.astype(np.int8)), np.float32) * np.full((SIDE, 1), 1 / 1024, np.float32)
        product = ops.convert(ops.matmul(left, right, False, True), np.float16)
    model = ov.Model([product], [parameter])
    expected = torch.from_numpy(x).cuda().double() @ torch.from_numpy(codes).cuda().double().T / 1024

    def measure() -> list[float]:
        times, actual = kernel_times(model, [x], "f16")
        check(actual, expected, 2e-3)
        return times[-1:]

    measure()
    return measure


def main() -> None:
    cases = [*(partial(gemvs, kind) for kind in WEIGHTS), partial(gemm, False), partial(gemm, True)]
    *rows, (half,), (byte,) = measure_in_turn(operator.call, cases)
    print_table([f"GEMV {DEPTH}×{COLUMNS}, µs", "reading", *(f"rows: {count}" for count in ROWS)], rows)
    print_table(["GEMM, µs", "f16", "int8"], [[f"{SIDE}³", f"{half * 1e3:.2f}", over(byte * 1e3, half * 1e3)]])


if __name__ == "__main__":
    main()
