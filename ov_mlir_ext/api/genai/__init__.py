"""Runs openvino-genai's pipelines on our kernels. docs/architecture.md has the picture."""
