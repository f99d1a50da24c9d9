import json

import openvino as ov
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from ov_mlir_ext import ConfigError
from ov_mlir_ext.cli import main
from ov_mlir_ext.cli.shapes import parse_shapes
from ov_mlir_ext.runtime import discovery
from support.models import small_attention
from support.routes import EVALUATE, core, launches, mlir_ops


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def saved(tmp_path):
    ov.save_model(small_attention(dynamic=(2,))[0], tmp_path / "model.xml")
    return tmp_path / "model.xml"


@pytest.mark.parametrize("name", main.commands)
def test_help_shows_an_example(name):
    assert f"  ov-mlir {name}" in command(name, "--help").stdout.partition("Examples:")[2]


def test_explain(saved):
    assert "1 of 1 nodes convert" in command("explain", saved).stdout
    (node,) = json.loads(command("explain", saved, "--shape", "[2,3,5,?]", "--json", "-").stdout)["nodes"]
    assert node["reason"] == "its head size is dynamic"


@pytest.mark.cpu_plugin
def test_a_converted_model_runs(saved, tmp_path):
    assert command("convert", saved, "--shape", "[2,3,20,16]", "-o", tmp_path / "new" / "out.xml").exit_code == 0
    model, (_, arrays, expected) = core().read_model(tmp_path / "new" / "out.xml"), small_attention()
    assert len(mlir_ops(model)) == 1
    assert not model.is_dynamic()
    with launches() as seen:
        EVALUATE.check(core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0], expected)
    assert seen


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["-o", "model.xml"], 2, "would overwrite"),
        (["-o", "out.bin"], 2, "must end in .xml"),
        (["-o", "out.xml", "--shape", "nobody[1]"], 2, "has no input 'nobody'"),
        (["-o", "out.xml", "--shape", "[1]"], 2, "doesn't fit the model"),
        (["-o", "out.xml", "--patterns", "a=Relu"], 1, "nothing in the model matches"),
    ],
)
def test_convert_refuses_and_writes_nothing(saved, monkeypatch, flags, status, cause):
    monkeypatch.chdir(saved.parent)
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    result = command("convert", saved, *flags)
    assert result.exit_code == status
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


@pytest.mark.gpu
def test_doctor_finds_the_plugins_gpu():
    result = command("doctor", "--json", "-")
    (gpu, *_) = (device for device in json.loads(result.stdout)["devices"] if device["openvino_name"])
    assert (result.exit_code, gpu["is_gpu"], gpu["failure"]) == (0, True, None)


def test_doctor_says_what_to_install(monkeypatch):
    monkeypatch.setattr(discovery, "all_devices", dict)
    result = command("doctor")
    assert result.exit_code == 1
    assert "intel-opencl-icd" in result.stdout
    assert "pyopencl[pocl]" in result.stdout


def test_shapes_are_spelled_as_for_benchmark_app():
    found = parse_shapes("ids[1, ?], a,b:0[-1,2..,..8,1..512],scalar[]")
    assert {name: str(shape) for name, shape in found.items()} == {
        "ids": "[1,?]",
        "a,b:0": "[?,2..,..8,1..512]",
        "scalar": "[]",
    }


@settings(derandomize=True, max_examples=500)
@given(st.lists(st.sampled_from([*"[[]],,?-x \n1", "..", "[1]", "99999999999", "٣"])).map("".join))
def test_any_text_is_a_shape_that_can_be_read_back_or_a_clear_error(text):
    try:
        found = parse_shapes(text)
    except ConfigError as error:
        assert "--shape" in str(error)  # noqa: PT017
    else:
        assert parse_shapes(",".join(f"{name}{shape}" for name, shape in found.items())) == found
