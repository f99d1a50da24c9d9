"""Runs Python in a process of its own, which can import the tests' support."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_posix = pytest.mark.skipif(os.name != "posix", reason="it tests POSIX signals, permissions or links")

# A shell's background job inherits an ignored SIGINT.
HEEDS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
PREAMBLE = """
import os, sys, numpy as np, openvino as ov, ov_mlir_ext
from support.models import *
from support.routes import *
ON = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*", "INFERENCE_PRECISION_HINT": "f32"}
"""


def start(code, *arguments, before="", **variables):
    """`before` runs ahead of our import."""
    folders = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", HEEDS_CTRL_C + before + PREAMBLE + code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": folders} | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, status=0):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output


def run(code, *arguments, **variables):
    return output_of(start(code, *arguments, **variables))
