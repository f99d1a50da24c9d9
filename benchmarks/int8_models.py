"""Vision models that NNCF has quantised, against the same models in f16, on remote tensors. Needs an NVIDIA card."""

from __future__ import annotations

from collections.abc import Callable

import nncf
import openvino as ov
import torch
from harness import OURS, GpuRun, check, print_table, relative_error
from networks import NETWORKS, converted
from peers import over
from together import measure_in_turn

MODELS = {"ViT-base, batch 32": nncf.ModelType.TRANSFORMER, "ResNet-50, batch 32": None}
TOLERANCES = 2e-2, 1e-1  # against the network in f32, so the second has the quantisation's own error too


def prepare(name: str) -> Callable[[], list[str]]:
    torch.manual_seed(0)
    torch.set_num_threads(2)
    network, inputs = NETWORKS[name]()
    (model, expected), arrays = converted(network.eval(), inputs), [x.numpy() for x in inputs]
    quantised = nncf.quantize(model.clone(), nncf.Dataset(arrays), subset_size=1, model_type=MODELS[name])
    runs = [GpuRun(own, arrays, OURS) for own in (model, quantised)]
    stock = ov.Core().compile_model(quantised, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0]

    def measure() -> list[str]:
        half, byte = (run.wall_time() for run in runs)
        errors = [check(run.result(), expected, limit) for run, limit in zip(runs, TOLERANCES, strict=True)]
        return [name, f"{half:.2f}", over(byte, half), f"{errors[1]:.1e}", f"{relative_error(stock, expected):.1e}"]

    return measure


def main() -> None:
    header = ["model", "f16", "int8", "int8's error", "the CPU plugin's, in int8"]
    print_table(header, measure_in_turn(prepare, list(MODELS)))


if __name__ == "__main__":
    main()
