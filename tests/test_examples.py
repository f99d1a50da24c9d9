import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.routes import needs_cpu_plugin

ROOT = Path(__file__).parents[1]
BY_BOTH_ROUTES = pytest.mark.parametrize("launcher", ["evaluate", pytest.param("plugin", marks=pytest.mark.gpu)])


def difference_printed_by(example):
    command = [sys.executable, ROOT / "examples" / example]
    # Some OpenCL loaders cut up their variables, but not Python's copy of them.
    result = subprocess.run(command, env=os.environ, check=False, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return float(re.search(r"largest difference .*: (\S+)", result.stdout)[1]), result.stdout


@BY_BOTH_ROUTES
def test_the_tiny_example(launcher):
    difference, output = difference_printed_by("attention.py")
    assert "partition 0 (sdpa)" in output
    assert difference < 1e-5


@pytest.mark.slow
@needs_cpu_plugin
@BY_BOTH_ROUTES
def test_the_minilm_example(launcher):
    difference, output = difference_printed_by("embed_sentences.py")
    assert "on MLIR: 6 ScaledDotProductAttention" in output
    assert launcher == "evaluate" or "inside the GPU plugin" in output
    assert difference < 1e-3


@pytest.mark.gpu
def test_the_shared_queue_example():
    assert difference_printed_by("shared_queue.py")[0] < 1e-4
