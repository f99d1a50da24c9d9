"""MatMul against cuBLAS, and the memory-bound kernels against a plain copy. Needs an NVIDIA card."""

from __future__ import annotations

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from ceilings import share
from harness import Kernels, check, kernel_times, print_table, torch_kernel_time
from torch.nn import functional

MATMULS = [
    (4096, 4096, 4096),
    (8858, 1536, 6144),
    (4096, 768, 3072),
    (1024, 1536, 1536),
    (128, 3072, 768),
    (33, 4096, 4096),
    (4096, 1001, 4096),
]
CALLS = 20  # in a row, on both sides
ROWS, COLUMNS = 32768, 3072  # 200 MB in f16, several times the L2


def matmul(m: int, k: int, n: int, dtype: torch.dtype, target: str | None = None) -> tuple[float, float]:
    """The times of cuBLAS and of our kernels."""
    a, b = (torch.randn(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
    arrays = [a.cpu().numpy(), b.cpu().numpy()]
    parameters = [ops.parameter(array.shape, array.dtype) for array in arrays]
    ours = Kernels(ov.Model([ops.matmul(*parameters, False, True)], parameters), arrays, target=target)
    times = torch_kernel_time(lambda: a @ b.T, CALLS), ours.queued_time(CALLS)
    check(ours.result(), a.double() @ b.double().T, 2e-3 if dtype == torch.half else 2e-5)
    return times


def matmul_row(m: int, k: int, n: int) -> list[str]:
    (peer, wide), (_, narrow) = (matmul(m, k, n, torch.half, target) for target in (None, "nvidia"))
    row, work = [f"{m}×{k}×{n}", f"{peer:.4f}"], (2 * m * k * n, 2 * (m * k + k * n + m * n))
    for time in (wide, narrow):
        row += [f"{time:.4f} ({time / peer:.2f}×)", f"{share(time, *work):.0%}"]
    return row


def memory_bound(dtype: torch.dtype, columns: int = COLUMNS, is_dynamic: bool = False) -> dict[str, str]:
    x, gain = (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((ROWS, columns), (columns,)))
    copy = torch.empty_like(x)
    copy_time, array, g = torch_kernel_time(lambda: copy.copy_(x)), x.cpu().numpy(), gain.cpu().numpy()
    last, x, gain = np.array([-1]), x.float(), gain.float()

    def rms_norm(p: ov.Node) -> ov.Node:
        return (
            p
            / ops.sqrt(ops.reduce_mean(ops.power(p, np.array(2, g.dtype)), last, True) + np.array(1 / 1024, g.dtype))
            * g
        )

    cases = {
        "bias and GELU": (lambda p: ops.gelu(p + g, "erf"), lambda: functional.gelu(x + gain)),
        "LayerNorm": (
            lambda p: ops.mvn(p, last, True, 1e-5, "inside_sqrt") * g + g,
            lambda: functional.layer_norm(x, [columns], gain, gain),
        ),
        "RMS norm": (rms_norm, lambda: functional.rms_norm(x, [columns], gain, 1 / 1024)),
        "softmax": (lambda p: ops.softmax(p, -1), lambda: x.softmax(-1)),
        "transpose": (lambda p: ops.transpose(p, np.array([1, 0])), lambda: x.T),
    }
    shares = {"copy": f"{2 * array.nbytes / copy_time / 1e9:.2f} TB/s"}
    for name, (build, reference) in cases.items():
        parameter = ops.parameter([-1, -1] if is_dynamic else array.shape, array.dtype)
        (time,), result = kernel_times(ov.Model([build(parameter)], [parameter]), [array])
        check(result, reference(), 2e-3 if dtype == torch.half else 2e-5)
        shares[name] = f"{copy_time / time:.0%}"
    return shares


def main() -> None:
    header = ["M×K×N", "cuBLAS", "ours, `hopper`", "of the ceiling", "ours, `nvidia`", "of the ceiling"]
    print_table(header, [matmul_row(*shape) for shape in MATMULS])
    cases = {
        "f16": memory_bound(torch.half),
        "f32": memory_bound(torch.float),
        f"f16, rows of {COLUMNS - 1}": memory_bound(torch.half, COLUMNS - 1),
        "the same, dynamic": memory_bound(torch.half, COLUMNS - 1, is_dynamic=True),
    }
    print_table(["kernel", *cases], [[name, *(own[name] for own in cases.values())] for name in cases["f16"]])


if __name__ == "__main__":
    main()
