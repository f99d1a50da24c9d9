"""The `portable` target in f32, against cuBLAS without TF32 and the stock GPU plugin. Needs an NVIDIA card."""

from __future__ import annotations

import os

import numpy as np
import torch
from attention import STOCK_CASE, attention_model, plugin_timer
from harness import OURS, print_table
from single_ops import matmul
from torch.nn.functional import scaled_dot_product_attention


def attention() -> list[str]:
    tensors = [torch.randn(STOCK_CASE, device="cuda") for _ in range(3)]
    model, arrays = attention_model(STOCK_CASE, False, np.float32), [x.cpu().numpy() for x in tensors]
    expected = scaled_dot_product_attention(*(x.double() for x in tensors))
    stock, ours = (
        plugin_timer(model, arrays, expected, c | {"INFERENCE_PRECISION_HINT": "f32"}, 2e-5)() for c in ({}, OURS)
    )
    return [f"attention {list(STOCK_CASE)}", "stock plugin", f"{stock:.3f}", f"{ours:.3f}", f"{ours / stock:.2f}×"]


def main() -> None:
    os.environ["OV_MLIR_TARGET"] = "portable"
    torch.backends.cuda.matmul.allow_tf32 = False
    peer, ours = matmul(4096, 4096, 4096, torch.float)
    first = ["MatMul 4096×4096×4096", "cuBLAS, TF32 off", f"{peer:.3f}", f"{ours:.3f}", f"{ours / peer:.2f}×"]
    print_table(["job", "peer", "peer's time", "ours", "ratio"], [first, attention()])


if __name__ == "__main__":
    main()
