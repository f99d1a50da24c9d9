"""`ov-mlir run` and `install`, on programs that don't know of us. Each is a process of its own."""

import os
import subprocess
import sys

import openvino as ov
import pytest

from support import processes
from support.models import small_attention

PROGRAM = """
import sys, numpy as np, openvino as ov

def work(device):
    compiled = ov.compile_model(ov.Core().read_model("model.xml"), device, {"INFERENCE_PRECISION_HINT": "f32"})
    result = compiled([np.ones(port.shape, np.float32) * n for n, port in enumerate(compiled.inputs)])[0]
    assert np.allclose(result, 2)
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops()]
    print("ours:", kinds.count("MLIROp"))
"""


@pytest.fixture
def folder(tmp_path):
    model = small_attention()[0]
    model.set_friendly_name("tiny")
    ov.save_model(model, tmp_path / "model.xml")
    return tmp_path


def python(folder, *arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)


def run(folder, *arguments, **variables):
    return python(folder, "-c", "from ov_mlir_ext.cli import main; main()", "run", *arguments, **variables)


@pytest.mark.gpu
def test_a_child_process_that_compiles_for_auto(folder):
    main = """
if __name__ == "__main__":
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=work, args=["AUTO"])
    child.start(), child.join()
    sys.exit(child.exitcode or int(sys.argv[2]))
"""
    (folder / "program.py").write_text(PROGRAM + main)
    done = run(folder, "program.py", "--patterns", "7")
    assert (done.returncode, done.stdout) == (7, "ours: 1\n")
    summary = "ov-mlir: 'tiny' on GPU: 1 nodes on MLIR, as 1 x 'sdpa', resident, since the whole model converts\n"
    assert done.stderr.endswith(summary)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["resident", pytest.param("plugin", marks=pytest.mark.slow)])
def test_benchmark_app(folder, route):
    program = ["benchmark_app", "-m", "model.xml", "-d", "GPU", "-niter", "2", "-pc"]
    done = run(folder, "--patterns", "*", "--route", route, *program)
    assert done.returncode == 0
    assert "mlir_all_attention" in done.stdout
    assert f"on MLIR, as 1 x 'all', {'resident' if route == 'resident' else 'inside'}" in done.stderr


@pytest.mark.gpu
def test_install_reaches_a_core_that_was_made_before(folder):
    main = """
core = ov.Core()
import ov_mlir_ext
ov_mlir_ext.install(), ov_mlir_ext.install()
assert ov.Core is ov_mlir_ext.Core
core.compile_model("model.xml", "GPU")
"""
    done = python(folder, "-c", PROGRAM + main)
    assert done.returncode == 0
    assert done.stderr.count("ov-mlir: 'model.xml' on GPU: 1 nodes on MLIR") == 1


@pytest.mark.gpu
def test_the_environment_may_keep_the_switch_off(folder):
    (folder / "program.py").write_text(PROGRAM + "import ov_mlir_ext; work('GPU')")
    done = run(folder, "-m", "program", OV_GPU_ENABLE_MLIR="0")
    assert done.stdout == "ours: 0\n"
    assert "no MLIR, since the switch is off" in done.stderr


@pytest.mark.cpu_plugin
def test_it_says_why_a_cpu_gets_none_and_keeps_the_users_sitecustomize(folder):
    (folder / "sitecustomize.py").write_text("print('mine')")
    (folder / "program.py").write_text("import ov_mlir_ext\n" + PROGRAM + "work('CPU'), work('CPU')")
    done = run(folder, "program.py", PYTHONPATH=os.pathsep.join([str(folder), *sys.path]))
    assert done.stdout.count("mine") == 2  # the command's own process, and the program's
    assert "'tiny' on CPU: no MLIR, since the switch affects only GPUs (2 times)" in done.stderr


def test_a_program_without_a_model_and_one_that_is_missing(folder):
    (folder / "program.py").write_text("import sys; print('openvino' in sys.modules)")
    done, missing = run(folder, "program.py"), run(folder, "missing.py")
    assert (done.returncode, done.stdout) == (0, "False\n")
    assert "compiled no model" in done.stderr
    assert missing.returncode == 2
    assert "neither a file nor a command" in missing.stderr


@pytest.mark.cpu_plugin
def test_it_says_why_attention_stayed_native():
    code = """
ov_mlir_ext.install()
ov.Core().compile_model(small_attention(dynamic=(3,))[0], "CPU", {"GPU_ENABLE_MLIR": True})
"""
    assert "stays native, as its head size is dynamic" in processes.start(code).communicate()[1]
