"""The kernels that decoding spends its time in, against a plain copy. Needs an NVIDIA card."""

from __future__ import annotations

from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from ceilings import copy_bandwidth
from harness import check, kernel_times, print_table, torch_kernel_time
from torch.nn import functional

from ov_mlir_ext.samples import llama

SEQUENCES, HEADS, KEY_HEADS, KEYS, HEAD = 8, 32, 8, 8192, 128
COLUMNS, DEPTH = 16384, 8192
WEIGHTS = {"f16": None, "u8": None, "u4": 128, "i4": 64}  # and their group sizes
Figures = tuple[int, float, float]  # bytes, PyTorch's time and ours


def attention(is_dynamic: bool) -> Figures:
    query = torch.randn(SEQUENCES, HEADS, 1, HEAD, device="cuda", dtype=torch.half)
    key, value = (torch.randn(SEQUENCES, KEY_HEADS, KEYS, HEAD, device="cuda", dtype=torch.half) for _ in range(2))
    arrays = [x.cpu().numpy() for x in (query, key, value)]
    parameters = [ops.parameter([-1, a.shape[1], -1, HEAD] if is_dynamic else a.shape, a.dtype) for a in arrays]

    def repeated(x: ov.Node) -> ov.Node:
        repeats = np.array([1, 1, HEADS // KEY_HEADS, 1, 1])
        spread = ops.broadcast(ops.unsqueeze(x, np.int64(2)), repeats, broadcast_spec="bidirectional")
        return ops.reshape(spread, np.array([0, HEADS, -1, HEAD]), True)

    result = ops.scaled_dot_product_attention(parameters[0], *map(repeated, parameters[1:]))
    times, actual = kernel_times(ov.Model([result], parameters), arrays)
    check(
        actual,
        functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), enable_gqa=True),
        2e-3,
    )
    peer = torch_kernel_time(lambda: functional.scaled_dot_product_attention(query, key, value, enable_gqa=True))
    return key.nbytes + value.nbytes, peer, sum(times)


@cache
def weights(kind: str) -> tuple[torch.Tensor, ov.Node, torch.Tensor]:
    """Random weights of this kind: in f16, as the model stores them, and the values that the stored ones stand for."""
    weight, group = torch.randn(COLUMNS, DEPTH, device="cuda", dtype=torch.half), WEIGHTS[kind]
    array = weight.float().cpu().numpy()
    if kind == "f16":
        return weight, llama.in_f16(array), weight
    return weight, llama.compressed(array, kind, group), torch.from_numpy(llama.dequantised(array, kind, group)).cuda()


def matmul(kind: str, rows: int, is_dynamic: bool) -> Figures:
    """Times a GEMV. PyTorch multiplies by the f16 weights whatever the kind."""
    x, (weight, stored, exact) = torch.randn(rows, DEPTH, device="cuda", dtype=torch.half), weights(kind)
    parameter = ops.parameter([-1 if is_dynamic else rows, DEPTH], np.float16)
    model = ov.Model([ops.matmul(parameter, stored.input_value(0), False, True)], [parameter])
    times, actual = kernel_times(model, [x.cpu().numpy()])
    check(actual, x.float() @ exact.float().T, 2e-3)
    size = sum(node.get_byte_size() for node in model.get_ops() if isinstance(node, ov.op.Constant))
    return size, torch_kernel_time(lambda: x @ weight.T), sum(times)


def main() -> None:
    bandwidth, rows = copy_bandwidth(), []
    cases = {f"attention, 1 query, {SEQUENCES} × {HEADS} heads ({KEY_HEADS} for keys) × {KEYS} × {HEAD}": attention}
    for kind, count in [*((kind, 1) for kind in WEIGHTS), ("f16", 4), ("f16", 8)]:
        name = f"MatMul {count}×{DEPTH}×{COLUMNS}, {kind}" + (f" in groups of {WEIGHTS[kind]}" if WEIGHTS[kind] else "")
        cases[name] = lambda is_dynamic, kind=kind, count=count: matmul(kind, count, is_dynamic)
    for name, measure in cases.items():
        (size, peer, static), (_, _, dynamic) = measure(False), measure(True)
        rows.append([name, f"{peer:.4f}", *(f"{t:.4f} ({size / t / bandwidth:.0%})" for t in (static, dynamic))])
    print_table(["kernel", "PyTorch f16", "ours, static", "ours, dynamic"], rows)


if __name__ == "__main__":
    main()
