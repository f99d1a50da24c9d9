"""The docs' examples run, their links lead somewhere, and the reference names all that is public."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import openvino as ov
import pytest

import ov_mlir_ext
from ov_mlir_ext.cli import main
from ov_mlir_ext.op.properties import OUR_KEYS
from support import processes
from support.exports import MODEL, exported
from support.models import small_attention

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/results/*.md")])]
COUNTS_KERNELS = """
import openvino, support.routes
with support.routes.launches() as seen:
    exec({!r}, own := {{}})
models = [x.get_compiled_model() for x in [getattr(own.get("model"), "request", None)] if x] or [own.get("compiled")]
assert seen or support.routes.layers_in(models[0])
"""


def blocks(page, heading):
    (section,) = (part for part in re.split(r"(?m)^##+ ", (ROOT / page).read_text("utf-8")) if part.startswith(heading))
    found = re.findall(r"(?s)```(python|sh)\n(.*?)```", section)
    assert found
    return found


def follow(heading, folder, page="docs/guides.md"):
    """What the guide's last example prints."""
    paths = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
    }
    for language, code in blocks(page, heading):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", COUNTS_KERNELS.format(code)]
        result = subprocess.run(
            command, cwd=folder, env=os.environ | paths, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.cpu_plugin
def test_the_plain_openvino_guide(tmp_path):
    ov.save_model(small_attention()[0], tmp_path / "model.xml")
    follow("With plain OpenVINO", tmp_path)
    assert "attention" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.gpu
def test_the_opencl_guide(tmp_path):
    assert follow("With your own OpenCL", tmp_path) == ""


@pytest.mark.slow
@pytest.mark.gpu
def test_the_optimum_guide(tmp_path):
    pytest.importorskip("optimum.intel")
    assert "Paris" in follow("With optimum-intel", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "page"),
    [
        pytest.param("With openvino-genai", "docs/guides.md", marks=pytest.mark.gpu),
        ("A converted model", "docs/genai.md"),
    ],
)
def test_the_genai_guides(request, tmp_path, heading, page):
    pytest.importorskip("openvino_genai")
    shutil.copytree(exported(request, "default", MODEL, "text-generation-with-past"), tmp_path / "llm")
    assert "Paris" in follow(heading, tmp_path, page)


@pytest.mark.gpu
def test_the_readmes_code():
    (code,) = re.findall(r"(?s)```python\n(.*?)```", PAGES[0].read_text("utf-8"))
    printed = processes.run(f"model = small_attention()[0]\n{code}assert kernels_run_by(compiled, compiled)")
    assert "partition 0 (all)" in printed


def test_the_architectures_listings_are_what_the_dump_writes(tmp_path):
    (_, code), (_, command) = blocks("docs/architecture.md", "One model")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    subprocess.run([Path(sys.executable).with_name("ov-mlir"), *shlex.split(command)[1:]], cwd=tmp_path, check=True)
    dumped = "".join(path.read_text("utf-8") for path in tmp_path.glob("dump/*/*"))
    walk = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## The stored format")[0]
    lines = "".join(re.findall(r"(?s)```(?:mlir|text|c)\n(.*?)```", walk)).splitlines()
    assert len(lines) > 30
    assert not [line for line in lines if not re.search(re.escape(line.strip(" …")).replace("…", ".*"), dumped)]


def test_adding_an_op():
    ((_, code),) = blocks("docs/extending.md", "Adding an op")
    processes.run(
        code + "x = normal(9); EVALUATE.check(EVALUATE.run(model_of(ops.softsign, x), x)[0], x / (1 + abs(x)))"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = (re.sub(r"[^\w -]", "", line.lower()) for line in re.findall(r"(?m)^#+ (.*)", text))
        assert not anchor or anchor in {heading.replace(" ", "-") for heading in headings}


def test_the_reference_is_complete():
    reference = (ROOT / "docs/configuration.md").read_text("utf-8") + (ROOT / "docs/commands.md").read_text("utf-8")
    source = "".join(path.read_text("utf-8") for path in (ROOT / "ov_mlir_ext").rglob("*.py"))
    variables = re.findall(r'(?:variable|switch)\("(OV_\w+)"', source)
    options = [p.opts for command in main.commands.values() for p in command.params if p.param_type_name == "option"]
    names = [*ov_mlir_ext.__all__, *OUR_KEYS, *variables, *main.commands]
    assert not [name for name in names if f"`{name}" not in reference]
    assert not [flags for flags in options if not any(flag in reference for flag in flags)]
