import os
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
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
    assert re.search(r"MLIR kernels: \d attention.*, for 1 x 'sdpa'", output)
    assert difference < 1e-5


@pytest.mark.slow
@needs_cpu_plugin
@BY_BOTH_ROUTES
def test_the_minilm_example(launcher):
    difference, output = difference_printed_by("embed_sentences.py")
    assert re.search("MLIR kernels: .* attention.*, for 6 x 'sdpa'", output)
    assert launcher == "evaluate" or "inside the GPU plugin" in output
    assert difference < 1e-3


@needs_cpu_plugin
def test_an_example_fails_if_no_kernel_ran():
    variables = os.environ | {"OV_MLIR_PATTERNS": "nothing=Relu"}
    command = [sys.executable, ROOT / "examples" / "attention.py"]
    result = subprocess.run(command, env=variables, check=False, capture_output=True, text=True)
    assert (result.returncode, "no MLIR, since nothing matches" in result.stdout) == (1, True)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_speech_example(tmp_path):
    pytest.importorskip("piper")
    command = [sys.executable, ROOT / "examples" / "speak.py", "Hello, world.", path := tmp_path / "hello.wav"]
    variables = os.environ | {"OV_MLIR_TARGET": "cpu"}
    assert ", resident" in subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stdout
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(-1), np.int16)
        assert 0.5 < samples.size / file.getframerate() < 3
    assert samples.std() > 500


@pytest.mark.gpu
def test_the_shared_queue_example():
    assert difference_printed_by("shared_queue.py")[0] < 1e-4
