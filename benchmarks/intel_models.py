"""Builds every kernel of the benchmarks' whole models for each Intel product, and looks for spills. Needs no GPU.

It exits with 1 if anything doesn't fit.
"""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from intel_assembly import mix_of
from intel_driver import PRODUCTS, device_info
from offline_models import MODELS, described, program_for

from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.program.shapes import SizeValues

LARGEST_ALLOCATION = 4 * 2**30 - 8192  # Arc A's, which is also the most that the integrated GPUs allow
LONGEST_PROMPT = 4096


def largest_buffer(program: Program) -> int:
    """The size of the program's largest buffer.

    Dynamic batches count as 1, and other dynamic sizes as the longest prompt.
    """
    values = SizeValues({size.symbol: LONGEST_PROMPT if size.axis else 1 for size in program.interface.sizes})
    return max(program.byte_size(n, values) for n in range(len(program.buffers)))


def main() -> None:
    print(
        "| model | product | kernels | that spill | most local memory, KB | largest buffer, MB |\n" + "| --- " * 6 + "|"
    )
    all_fit = True
    for name, make in MODELS.items():
        spec = described(make())
        for product in PRODUCTS.values():
            program = program_for(spec, choose_target(device_info(product)))
            kernels = {launch.kernel for launch in (*program.setup, *program.launches)}
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                mixes = list(pool.map(partial(mix_of, product=product), kernels))
            spills, local = sum(mix.spilled > 0 for mix in mixes), max(mix.local_bytes for mix in mixes)
            largest = largest_buffer(program)
            all_fit &= not spills and local <= device_info(product).local_memory and largest <= LARGEST_ALLOCATION
            print(
                f"| {name} | {product.name} | {len(kernels)} | {spills} | {local // 1024} | {largest >> 20} |",
                flush=True,
            )
    sys.exit(not all_fit)


if __name__ == "__main__":
    main()
