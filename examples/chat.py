"""Chats with a small int4 model through openvino-genai, and streams its answers. The KV cache stays on the device.

It needs `pip install optimum-intel nncf openvino-genai`. The first run exports the model into a folder.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import openvino as ov
import openvino_genai

import ov_mlir_ext


def prepare(model, folder):
    """Leaves the stock model in the folder as stock.xml, and ours in its place."""
    run, stock = partial(subprocess.run, check=True, stdout=sys.stderr), folder / "stock.xml"
    if not stock.exists():
        export = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", model]
        run([*export, "--task", "text-generation-with-past", "--weight-format", "int4", "--group-size", "64", folder])
        for suffix in (".bin", ".xml"):
            (folder / f"openvino_model{suffix}").replace(stock.with_suffix(suffix))
    if not (ours := folder / "openvino_model.xml").exists():
        flags = ["--patterns", "*", "--precision", "f16", "--last-token", "-o", ours]
        run([Path(sys.executable).with_name("ov-mlir"), "convert", stock, *flags])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name on Hugging Face")
    parser.add_argument("--folder", type=Path, help="where it is kept; by default a folder of the model's name")
    parser.add_argument("--most-tokens", type=int, default=200)
    arguments = parser.parse_args()
    folder = arguments.folder or Path(f"{Path(arguments.model).name}-int4")
    prepare(arguments.model, folder)

    # The CPU plugin only calls our op, which runs on the GPU if there is one.
    extensions = [ov.OpExtension(ov_mlir_ext.MLIROp)]
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", extensions=extensions, ATTENTION_BACKEND="SDPA")
    pipeline.start_chat()
    print("Ask something. Ctrl-D ends the chat.")
    for question in sys.stdin:
        show = partial(print, end="", flush=True)
        result = pipeline.generate([question.strip()], max_new_tokens=arguments.most_tokens, streamer=show)
        print(f"\n[{result.perf_metrics.get_throughput().mean:.1f} tokens a second]\n")


if __name__ == "__main__":
    main()
