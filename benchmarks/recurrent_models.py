"""Recurrent layers, a hybrid's prompt, speech, and a native op inside a model. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import skeleton
import torch
from harness import OURS, GpuRun, check, check_route, core, host_time, print_table
from huggingface_hub import hf_hub_download
from networks import FirstOutput, bert_base, converted
from peers import Replay, over
from together import measure_in_turn
from tokens import EXACT, TOLERANCE, inputs_of

from ov_mlir_ext.base.difference import relative_error

Times = Callable[[], list[float]]  # measures ours, and any peer
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PROMPT, SECONDS, SAMPLE_RATE = 2048, 10, 22050
HELLO = [0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3]  # Piper's phonemes, and a space


def check_against_stock(actual: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE) -> None:
    if actual.shape != expected.shape or not relative_error(actual, expected) <= tolerance:
        raise RuntimeError("wrong result: it differs from the CPU plugin's")


def on_device(model: ov.Model, inputs: list[np.ndarray], expected: torch.Tensor) -> Callable[[], float]:
    (run := GpuRun(model, inputs, OURS)).infer()
    check(run.result(), expected, TOLERANCE)
    return partial(run.wall_time, 100)


def lstm(batch: int) -> Times:
    torch.manual_seed(0)
    network, x = FirstOutput(torch.nn.LSTM(512, 512, 2, batch_first=True)).eval(), torch.randn(batch, 200, 512)
    model, expected = converted(network, [x])
    ours, peer = on_device(model, [x.numpy()], expected), Replay(network.cuda().half(), [x.numpy()])
    check(peer.with_numpy()[0], expected, TOLERANCE)
    return lambda: [ours(), peer.device_time()]


def prompt(name: str) -> Times:
    model, text = skeleton.with_last_logits(skeleton.model_of(name), 1), np.arange(100, 100 + PROMPT)[None]
    check_route(compiled := core().compile_model(model, "GPU", OURS))
    ours, stock = (x.create_infer_request() for x in (compiled, ov.Core().compile_model(model, "CPU", EXACT)))

    def read(request: ov.InferRequest) -> np.ndarray:
        request.reset_state()
        return request.infer(inputs_of(request, text, 0, PROMPT))[0]

    check_against_stock(read(ours), read(stock))
    return lambda: [host_time(partial(read, ours))]


def piper(voice: str) -> Times:
    """Its noise is scaled to nothing, so that both speak alike."""
    check_route(ours := core().compile_model(voice, "GPU", OURS))
    stock = ov.Core().compile_model(voice, "CPU")

    def inputs(words: int) -> list[np.ndarray]:
        return [ids := np.array([[1, *HELLO * words, 0, 2]]), np.array([ids.size]), np.float32([0, 1, 0])]

    given = inputs(round(20 * SECONDS * SAMPLE_RATE / stock(inputs(20))[0].size))
    check_against_stock(ours(given)[0], ov.Core().compile_model(voice, "CPU", EXACT)(given)[0], 5e-2)
    return lambda: [host_time(lambda: ours(given)), host_time(lambda: stock(given), 10)]


class Unchanged(ov.Op):
    """A user's own op, which copies its input."""

    def __init__(self, inputs: list[ov.Output] | None = None) -> None:
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs: list[ov.Output]) -> Unchanged:
        return Unchanged(inputs)

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: list[ov.Tensor], inputs: list[ov.Tensor]) -> bool:
        inputs[0].copy_to(outputs[0])
        return True


def native_op() -> Times:
    network, (ids,) = bert_base(shape=(1, 128))
    model, expected = converted(network.eval(), [ids])
    whole = on_device(model, [ids.numpy()], expected)
    norms = [node.input(0) for node in model.get_ordered_ops() if node.get_type_name() == "MVN"]
    middle = norms[len(norms) // 2]
    middle.replace_source_output(Unchanged([middle.get_source_output()]).output(0))
    divided = on_device(model, [ids.numpy()], expected)
    return lambda: [divided(), whole()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voice", help="Piper's en_US-ljspeech-medium as ONNX or IR. The default is to download it.")
    voice = parser.parse_args().voice or hf_hub_download(*VOICE)
    cases = [partial(lstm, 1), partial(lstm, 32), *(partial(prompt, x) for x in ("qwen3.5-0.8b", "qwen3-0.6b"))]
    one, many, hybrid, plain, speech, native = measure_in_turn(
        operator.call, [*cases, partial(piper, voice), native_op]
    )
    rows = [
        ("an LSTM of two layers of 512, 200 steps, batch 1", "cuDNN in a CUDA graph", *one),
        ("the same, batch 32", "cuDNN in a CUDA graph", *many),
        ("Qwen3.5 0.8B, a prompt of 2,048", "our Qwen3 0.6B", *hybrid, *plain),
        (f"Piper, {SECONDS} s of speech", "the CPU plugin", *speech),
        ("BERT-base at 1×128, with a native op", "ours without it", *native),
    ]
    table = [[work, over(ours, theirs), peer, f"{theirs:.2f}"] for work, peer, ours, theirs in rows]
    print_table(["work", "ours", "peer", "its time"], table)


if __name__ == "__main__":
    main()
