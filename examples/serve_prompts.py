"""Answers many prompts at once with openvino-genai's continuous batching, and prints the rate."""

import argparse
import time
from itertools import cycle, islice

import openvino_genai

import ov_mlir_ext

COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Norway", "India", "Canada", "Egypt"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a language model from optimum-intel; chat.py shows how to export one")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--most-tokens", type=int, default=100)
    arguments = parser.parse_args()

    ov_mlir_ext.install()
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 2048  # the default of 256 leaves a large card idle during prompts
    pipeline = openvino_genai.ContinuousBatchingPipeline(arguments.folder, scheduler, "GPU")
    config, tokenizer = pipeline.get_config(), pipeline.get_tokenizer()
    config.max_new_tokens = arguments.most_tokens

    questions = [f"Tell me about the capital of {name}." for name in islice(cycle(COUNTRIES), arguments.prompts)]
    prompts = [tokenizer.apply_chat_template([{"role": "user", "content": text}], True) for text in questions]
    start = time.perf_counter()
    handles = [pipeline.add_request(number, prompt, config) for number, prompt in enumerate(prompts)]
    while pipeline.has_non_finished_requests():
        pipeline.step()
    seconds, answers = time.perf_counter() - start, [handle.read_all()[0].generated_ids for handle in handles]

    print(questions[0], tokenizer.decode(answers[0]), sep="\n")
    count = sum(map(len, answers))
    print(f"\n{len(answers)} prompts, {count} new tokens, {count / seconds:.1f} tokens a second")


if __name__ == "__main__":
    main()
