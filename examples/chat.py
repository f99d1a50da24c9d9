"""Chats with a language model through openvino-genai. Its one argument is a folder from optimum-intel, such as:

optimum-cli export openvino -m HuggingFaceTB/SmolLM2-135M-Instruct --weight-format int4 --group-size 64 llm
"""

import sys

import openvino_genai

import ov_mlir_ext

ov_mlir_ext.install()
pipeline = openvino_genai.LLMPipeline(sys.argv[1], "GPU")
history = openvino_genai.ChatHistory()
for question in sys.stdin:
    history.append({"role": "user", "content": question.strip()})
    answer = pipeline.generate(history, max_new_tokens=200, streamer=lambda text: print(text, end="", flush=True))
    history.append({"role": "assistant", "content": answer.texts[0]})
    print()
