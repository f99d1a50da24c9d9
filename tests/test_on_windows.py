"""What once failed on Windows alone. `tests/run windows` runs these and the other tests under Wine."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.gpu_plugin.config_file import LayerEntry, write_config_file
from support import processes
from support.models import model_of, normal
from support.routes import needs_cpu_plugin


@needs_cpu_plugin
def test_a_program_finds_the_cpu_runtime_and_prints_in_any_code_page():
    code = """
model, arrays, expected = small_attention()
compiled = core().compile_model(model, "CPU", ON)
EVALUATE.check(compiled(arrays)[0], expected)
print(ov_mlir_ext.what_runs(compiled), ov_mlir_ext.explain(model, "*"))
"""
    process = processes.start(code, PYTHONIOENCODING="cp437", OV_MLIR_DEVICE="intel(r) opencl")
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "for 1 x 'all'" in output


def test_a_command_takes_a_star_and_prints_a_name_that_the_code_page_lacks(tmp_path):
    ov.save_model(model_of(lambda x: ops.relu(x, name="層"), normal(4)), tmp_path / "model.xml")
    command = [sys.executable, "-c", "from ov_mlir_ext.cli import main; main()", "explain", tmp_path / "model.xml"]
    command += ["--patterns", "*"]
    variables = os.environ | {"PYTHONIOENCODING": "cp437"}
    done = subprocess.run(command, env=variables, capture_output=True, check=True, cwd=Path(__file__).parents[1])
    assert rb"\u5c64" in done.stdout


@pytest.mark.parametrize("user", ["José", "山田"])
def test_the_plugin_can_open_its_files_under_any_users_name(tmp_path, monkeypatch, user):
    """The plugin gets the path in UTF-8, and passes that to `fopen`."""
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path / user))
    path = write_config_file([LayerEntry("ours", "map", "// text", 1)], "")
    c = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    c.fopen.restype = ctypes.c_void_p
    for file in (path, *path.parent.glob("*.cl")):
        opened = c.fopen(str(file).encode(), b"rb")
        assert opened
        c.fclose(ctypes.c_void_p(opened))
