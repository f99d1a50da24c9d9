import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_lock_file_names_no_registry():
    assert not re.search(r"://", (ROOT / "requirements.lock").read_text())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="this needs uv")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_attention(tmp_path, source):
    def run(*command):
        return subprocess.run(command, check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout

    if source == "wheel":
        run("uv", "build", "--quiet", "--out-dir", tmp_path, ROOT)  # by way of the sdist
    python = tmp_path / "env" / "bin" / "python"
    run("uv", "venv", "--quiet", "--python", sys.executable, tmp_path / "env")
    run("uv", "pip", "install", "--quiet", "--python", python, next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert "largest difference" in run(python, shutil.copy(ROOT / "examples" / "attention.py", tmp_path))
    assert (
        run(python, "-c", "import importlib.util as u; print(u.find_spec('patterns'), u.find_spec('converters'))")
        == "None None\n"
    )
