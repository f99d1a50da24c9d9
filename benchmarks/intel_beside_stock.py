"""What can be counted on Intel's driver, for us and for the stock plugin: launches, memory, the host's time and the
instructions around `dpas`. Needs no GPU.
"""

from __future__ import annotations

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import pyopencl as cl
from intel_assembly import counts_in, loops_of
from intel_driver import OCLOC, PRODUCTS, Product, call
from offline_models import language_inputs, language_model, traced

import ov_mlir_ext
from ov_mlir_ext.op.devices import default_device

PROMPT, REPEATS, HOTTEST = 1024, 15, 3
QWEN = partial(language_model, "qwen3-0.6b-int4")
WORK: dict[str, tuple[Callable[[], ov.Model], int | None]] = {  # with the tokens that come before the call
    "BERT-base, 1×128": (partial(traced, "bert_base", 12, (1, 128)), None),
    "ResNet-50, batch 1": (partial(traced, "resnet_50", 1), None),
    "Qwen3 0.6B in int4, a prompt of 1,024": (QWEN, 0),
    "the same, a token after it": (QWEN, PROMPT),
    "SD 3.5 medium, a step of 4 blocks": (partial(traced, "stable_diffusion_medium", 4, 2), None),
}
_ENQUEUE_KERNEL = 59  # in an OpenCL driver's dispatch table
_POINTER = ctypes.c_void_p
_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, _POINTER, ctypes.c_uint, *[_POINTER] * 3, ctypes.c_uint, _POINTER, _POINTER
)


@contextmanager
def all_launches() -> Iterator[list[tuple[cl.Kernel, int]]]:
    """Each kernel that anyone enqueues meanwhile, with its work-items. Both sides' loaders call this table."""
    table = ctypes.POINTER(_POINTER).from_address(default_device().queue.int_ptr)
    own, seen = table[_ENQUEUE_KERNEL], []

    def spy(queue: int, kernel: int, rank: int, offset: int, sizes: int, *others: int) -> int:
        seen.append((cl.Kernel.from_int_ptr(kernel), int(np.prod((ctypes.c_size_t * rank).from_address(sizes)))))
        return _SIGNATURE(own)(queue, kernel, rank, offset, sizes, *others)

    table[_ENQUEUE_KERNEL] = ctypes.cast(callback := _SIGNATURE(spy), _POINTER)
    try:
        yield seen
    finally:
        table[_ENQUEUE_KERNEL] = own
        del callback


def others_for_each_dpas(binary: bytes, name: str, product: Product) -> float | None:
    """In the loop of the kernel that has the fewest. None for a kernel without `dpas`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.bin").write_bytes(binary)
        command = [OCLOC, "disasm", "-file", "program.bin", "-device", product.device, "-dump", "dump"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        (text,) = Path(folder, "dump").glob(f".text.{name}.asm")
        counts = [*map(counts_in, loops_of(text.read_text()))]
    return min((other / dpas for dpas, _, other in counts if dpas), default=None)


def measure(path: Path, past: int | None, is_ours: bool) -> tuple[int, int, float, list[tuple[bytes, str]]]:
    """The launches of a call, the bytes on the device, the host's milliseconds, and the kernels, the busiest first."""
    core, config = ov_mlir_ext.Core(), {"GPU_ENABLE_MLIR": is_ours, "MLIR_PATTERNS": "*", "MLIR_BACKGROUND": False}
    request = (compiled := core.compile_model(path, "GPU", config)).create_infer_request()
    fixed = [] if past is not None else [np.zeros(x.shape, x.element_type.to_dtype()) for x in compiled.inputs]
    if past:
        request.infer(language_inputs(0, past))

    def milliseconds(number: int) -> float:
        if past == 0:
            request.reset_state()
        inputs = fixed or (language_inputs(past + number, 1) if past else language_inputs(0, PROMPT))
        start = time.perf_counter()
        request.infer(inputs, share_inputs=True, share_outputs=True)
        return (time.perf_counter() - start) * 1e3

    for number in range(REPEATS):
        milliseconds(number)
        time.sleep(0.2)  # the plugin builds kernels for the shapes that it has seen, in the background
    host = statistics.median(map(milliseconds, range(REPEATS, 2 * REPEATS)))
    with all_launches() as seen:
        milliseconds(2 * REPEATS)
    plugins = core.get_property("GPU", "GPU_MEMORY_STATISTICS")
    memory = default_device().allocated_bytes + sum(plugins.values())
    items, kernels = Counter[tuple[int, str]](), {}
    for kernel, count in seen:
        items[key := (kernel.program.int_ptr, kernel.function_name)] += count
        kernels[key] = kernel
    binaries = {(bytes(kernels[key].program.binaries[0]), key[1]): 0 for key in items}
    for key, count in items.items():
        binaries[bytes(kernels[key].program.binaries[0]), key[1]] += count
    return len(seen), memory, host, sorted(binaries, key=binaries.__getitem__, reverse=True)


def main() -> None:
    import intel_beside_stock  # the child can't import `__main__`

    print("| work | product | side | launches | memory, MB | host, ms | other for each dpas |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["OV_MLIR_CACHE_DIR", "NEO_CACHE_DIR"], folder)
        for name, (make, past) in WORK.items():
            ov.save_model(make(), path := Path(folder, "model.xml"), compress_to_fp16=past is None)
            for product in (PRODUCTS["arc-b"], PRODUCTS["arc-a"]):
                for side in ("stock", "ours"):
                    arguments = product, intel_beside_stock.measure, path, past, side == "ours"
                    launches, memory, host, kernels = call(*arguments, variables=caches)
                    ratios = [x for kernel in kernels if (x := others_for_each_dpas(*kernel, product)) is not None]
                    hottest = ", ".join(f"{ratio:.1f}" for ratio in ratios[:HOTTEST])
                    cells = f"{launches} | {memory >> 20} | {host:.2f} | {hottest}"
                    print(f"| {name} | {product.name} | {side} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
