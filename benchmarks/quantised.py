"""GEMVs with compressed weights against reading their bytes, and 8-bit GEMMs against f16. Needs an NVIDIA card."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import ml_dtypes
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
OPERANDS = {  # in NumPy and in OpenVINO, and the standard deviation of the values
    "f16": (np.float16, ov.Type.f16, 1),
    "int8": (np.int8, ov.Type.i8, 32),
    "fp8": (ml_dtypes.float8_e4m3fn, ov.Type.f8e4m3, 32),
}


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


def gemm(kind: str) -> Callable[[], list[float]]:
    """A timer of the GEMM alone, which also gives its error.

    In a model, the layer before it writes its operand in 8 bits.
    """
    type_, own_type, spread = OPERANDS[kind]
    draws = (np.random.default_rng(n).standard_normal((SIDE, SIDE), np.float32) for n in range(2))
    x, codes = ((draw * spread).clip(-127, 127).astype(type_) for draw in draws)
    parameter, stored = ops.parameter([SIDE, SIDE], np.float16), ov.Tensor(own_type, [SIDE, SIDE])
    stored.data.view(np.uint8)[:] = codes.view(np.uint8)
    left, right = (ops.convert(operand, np.float32) for operand in (parameter, ov.op.Constant(stored)))
    if kind == "int8":
        left = ops.fake_quantize(left, *(ops.constant(np.float32(limit)) for limit in (-128, 127) * 2), 256)
    if kind == "fp8":
        left = ops.fake_convert(left, ops.constant(np.float32(1)), destination_type="f8e4m3")
    right = right if kind == "f16" else right * np.full((SIDE, 1), 1 / 1024, np.float32)
    model = ov.Model([ops.convert(ops.matmul(left, right, False, True), np.float16)], [parameter])
    x, codes = (array.astype(np.float16) for array in (x, codes))
    expected = torch.from_numpy(x).cuda().double() @ torch.from_numpy(codes).cuda().double().T

    def measure() -> list[float]:
        times, actual = kernel_times(model, [x], "f16")
        return [times[-1] * 1e3, check(actual, expected / (1 if kind == "f16" else 1024), 2e-3)]

    measure()
    return measure


def main() -> None:
    found = measure_in_turn(
        operator.call, [*(partial(gemvs, x) for x in WEIGHTS), *(partial(gemm, x) for x in OPERANDS)]
    )
    rows, gemms = found[: len(WEIGHTS)], dict(zip(OPERANDS, found[len(WEIGHTS) :], strict=True))
    print_table([f"GEMV {DEPTH}×{COLUMNS}, µs", "reading", *(f"rows: {count}" for count in ROWS)], rows)
    rows = [[kind, over(time, gemms["f16"][0]), f"{error:.0e}"] for kind, (time, error) in gemms.items()]
    print_table([f"GEMM {SIDE}³", "µs", "error"], rows)


if __name__ == "__main__":
    main()
