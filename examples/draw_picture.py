"""Draws a picture with Stable Diffusion through optimum-intel, with every network resident on the GPU.

It needs `pip install optimum-intel diffusers`. Apart from `install()` and the patterns, it is an ordinary program.
"""

import argparse

import torch
from optimum.intel import OVDiffusionPipeline

import ov_mlir_ext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="a lighthouse on a cliff at sunset, oil painting")
    parser.add_argument("--model", default="segmind/tiny-sd", help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", default="GPU")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--output", default="picture.png")
    arguments = parser.parse_args()

    ov_mlir_ext.install()
    config = {"MLIR_PATTERNS": "*"}
    pipeline = OVDiffusionPipeline.from_pretrained(arguments.model, device=arguments.device, ov_config=config)
    result = pipeline(arguments.prompt, num_inference_steps=arguments.steps, generator=torch.manual_seed(0))
    result.images[0].save(arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
