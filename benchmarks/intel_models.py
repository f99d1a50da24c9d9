"""Builds every kernel of the benchmarks' whole models for each Intel product, and looks for spills. Needs no GPU.

Equal layers share their kernels, so the models keep one layer of each kind. It exits with 1 if anything doesn't fit.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openvino as ov
from intel_assembly import mix_of
from intel_driver import PRODUCTS, Product, device_info

from ov_mlir_ext.compiler.pipeline import compile_text
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.resident.compile import describe_as_configured
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.route import choose_route
from ov_mlir_ext.samples import llama

LARGEST_ALLOCATION = 4 * 2**30 - 8192  # Arc A's, which is also the most that the integrated GPUs allow
LLAMA_8B = llama.Sizes(2, 4096, 32, 8, 14336, 128256)
LONGEST_PROMPT = 4096


def _traced(name: str, *arguments: int) -> ov.Model:
    """A network that is traced from PyTorch, which the other models don't need."""
    import image_networks
    import networks

    network, inputs = (getattr(image_networks, name, None) or getattr(networks, name))(*arguments)
    return networks.traced(network.eval(), inputs, 16)


def _llama(store: llama.Store) -> ov.Model:
    return llama.stateful_llama(LLAMA_8B, llama.random_weights(LLAMA_8B), store, last_only=True)


MODELS: dict[str, Callable[[], ov.Model]] = {
    "BERT": partial(_traced, "bert_base", 2),
    "Llama 8B, f16": partial(_llama, llama.in_f16),
    "Llama 8B, int4": partial(_llama, partial(llama.compressed, kind="u4", group=128)),
    "ResNet-50": partial(_traced, "resnet_50", 32),
    "VAE decoder, 1024×1024": partial(_traced, "vae_decoder", 1024),
    "SD 3.5 medium": partial(_traced, "stable_diffusion_medium", 4, 2),
}


def described(model: ov.Model) -> ModelSpec:
    route = choose_route(model, read_patterns("*"), "resident")
    return describe_as_configured(model, route.whole, {})[1].specs[0]


def program_for(spec: ModelSpec, product: Product) -> Program:
    return compile_text(spec.step.stored.text, step_options(spec, choose_target(device_info(product))))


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
            program = program_for(spec, product)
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
