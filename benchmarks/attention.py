"""Attention against PyTorch's FlashAttention-2 and cuDNN back ends, and the stock GPU plugin. Needs an NVIDIA card."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from ceilings import share
from harness import OURS, GpuRun, check, kernel_times, print_table, torch_kernel_time
from together import measure_in_turn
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
_NARROW = 16


def attention_model(shape: tuple[int, ...], causal: bool, dtype: type) -> ov.Model:
    parameters = [ops.parameter(list(shape), dtype) for _ in range(3)]
    return ov.Model([ops.scaled_dot_product_attention(*parameters, causal=causal)], parameters)


def plugin_timer(
    model: ov.Model, arrays: list[np.ndarray], expected: torch.Tensor, config: dict, tolerance: float, kind: str = ""
) -> Callable[[], float]:
    """A timer of the plugin's kernels whose names hold `kind`, which also checks the result."""
    run = GpuRun(model, arrays, config | {"PERF_COUNT": True, "MLIR_ROUTE": "plugin"})

    def time() -> float:
        times = [milliseconds for _, kernel, milliseconds in run.profile() if kind in kernel]
        check(run.result(), expected, tolerance)
        return sum(times) or math.nan

    return time


def between_projections(shape: tuple[int, ...], causal: bool) -> Callable[[], float]:
    """A timer of attention between two small projections.

    The plugin has no f16 ports on this card, but tensors between two of our kernels are f16.
    """
    narrow, head = (*shape[:-1], _NARROW), shape[-1]
    tensors = [torch.randn(narrow, device="cuda") for _ in range(3)]
    widen = [torch.randn(_NARROW, head, device="cuda") / _NARROW**0.5 for _ in tensors]
    last = torch.randn(head, _NARROW, device="cuda")
    expected = scaled_dot_product_attention(*map(torch.matmul, tensors, widen), is_causal=causal) @ last
    parameters = [ops.parameter(list(narrow), np.float32) for _ in tensors]
    wide = (ops.matmul(x, w.cpu().numpy(), False, False) for x, w in zip(parameters, widen, strict=True))
    result = ops.matmul(ops.scaled_dot_product_attention(*wide, causal=causal), last.cpu().numpy(), False, False)
    arrays = [x.cpu().numpy() for x in tensors]
    return plugin_timer(ov.Model([result], parameters), arrays, expected, OURS, 2e-3, "attention")


def prepare(case: tuple[tuple[int, ...], bool]) -> Callable[[], list[float]]:
    shape, causal = case
    tensors = [torch.randn(shape, device="cuda", dtype=torch.half) for _ in range(3)]
    expected = scaled_dot_product_attention(*(x.float() for x in tensors), is_causal=causal)

    def peer(backend: SDPBackend) -> float:
        with sdpa_kernel(backend):
            return torch_kernel_time(partial(scaled_dot_product_attention, *tensors, is_causal=causal))

    def direct(target: str | None = None) -> float:
        model = attention_model(shape, causal, np.float16)
        times, result = kernel_times(model, [x.cpu().numpy() for x in tensors], target=target)
        check(result, expected, 2e-3)
        return sum(times)

    arrays = [x.float().cpu().numpy() for x in tensors]
    in_f32 = partial(plugin_timer, attention_model(shape, causal, np.float32), arrays, expected, tolerance=2e-3)
    timers = [partial(peer, SDPBackend.CUDNN_ATTENTION), direct, partial(direct, "nvidia")]
    timers.append(partial(peer, SDPBackend.FLASH_ATTENTION))
    for timer in timers:
        timer()  # these compile on their first call
    timers += [between_projections(shape, causal), in_f32(OURS), *([in_f32({})] if shape == STOCK_CASE else [])]
    return lambda: [timer() for timer in timers]


def main() -> None:
    direct_rows, plugin_rows = [], []
    for (shape, causal), times in zip(CASES, measure_in_turn(prepare, CASES), strict=True):
        cudnn, wide, narrow, flash, inside, in_f32, *stock = times
        name, elements = f"{list(shape)}{' causal' * causal}", math.prod(shape)
        work = (2 if causal else 4) * elements * shape[2], 8 * elements
        cells = ([f"{time:.3f} ({time / cudnn:.2f}×)", f"{share(time, *work):.0%}"] for time in (wide, narrow))
        direct_rows.append([name, f"{cudnn:.3f}", *chain(*cells)])
        in_f16 = [f"{inside:.3f} ({inside / flash:.2f}×)", f"{share(inside, *work):.0%}"]
        others = [f"{in_f32:.3f} ({in_f32 / flash:.2f}×)", "".join(f"{time:.3f}" for time in stock)]
        plugin_rows.append([name, f"{flash:.3f}", *in_f16, *others])
    print_table(["shape", "cuDNN", "ours, `hopper`", "of the ceiling", "ours, `nvidia`", "of the ceiling"], direct_rows)
    print_table(
        ["shape", "FlashAttention-2", "ours in the plugin", "of the ceiling", "ours, f32 ports", "stock plugin"],
        plugin_rows,
    )


if __name__ == "__main__":
    main()
