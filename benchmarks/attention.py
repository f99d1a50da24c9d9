"""Attention against PyTorch's FlashAttention-2 and cuDNN back ends, and the stock GPU plugin. Needs an NVIDIA card."""

from __future__ import annotations

from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from harness import OURS, PluginRun, check, kernel_times, print_table, torch_kernel_time
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

CASES = [
    ((2, 24, 4429, 64), False),
    ((2, 24, 4096, 64), False),
    ((1, 24, 4608, 128), False),
    ((4, 32, 2048, 128), True),
    ((1, 24, 1152, 64), False),
    ((8, 12, 512, 64), False),
    ((32, 12, 197, 64), False),
    ((16, 12, 1000, 32), False),
    ((2, 16, 3000, 80), False),
    ((2, 32, 2048, 96), True),
    ((2, 8, 4096, 256), True),
]
STOCK_CASE = (1, 24, 1152, 64)  # the stock plugin's attention faults the device at the largest shapes


def attention_model(shape: tuple[int, ...], causal: bool, dtype: type) -> ov.Model:
    parameters = [ops.parameter(list(shape), dtype) for _ in range(3)]
    return ov.Model([ops.scaled_dot_product_attention(*parameters, causal=causal)], parameters)


def plugin_time(
    model: ov.Model, arrays: list[np.ndarray], expected: torch.Tensor, config: dict, tolerance: float = 2e-3
) -> float:
    run = PluginRun(model, arrays, config | {"PERF_COUNT": True})
    time = sum(milliseconds for *_, milliseconds in run.profile())
    check(run.result(), expected, tolerance)
    return time


def measure(shape: tuple[int, ...], causal: bool) -> list[str]:
    tensors = [torch.randn(shape, device="cuda", dtype=torch.half) for _ in range(3)]
    expected = scaled_dot_product_attention(*(x.float() for x in tensors), is_causal=causal)
    peers = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            peers.append(torch_kernel_time(partial(scaled_dot_product_attention, *tensors, is_causal=causal)))
    times, result = kernel_times(attention_model(shape, causal, np.float16), [x.cpu().numpy() for x in tensors])
    check(result, expected, 2e-3)
    in_f32 = partial(
        plugin_time, attention_model(shape, causal, np.float32), [x.float().cpu().numpy() for x in tensors], expected
    )
    inside, stock = in_f32(OURS), f"{in_f32({}):.3f}" if shape == STOCK_CASE else ""
    ours = [f"{time:.3f} ({time / peers[0]:.2f}×)" for time in (sum(times), inside)]
    return [f"{list(shape)}{' causal' * causal}", *(f"{time:.3f}" for time in peers), *ours, stock]


def main() -> None:
    header = ["shape", "FlashAttention-2", "cuDNN", "ours, f16", "ours in the plugin, f32", "stock plugin"]
    print_table(header, [measure(*case) for case in CASES])


if __name__ == "__main__":
    main()
