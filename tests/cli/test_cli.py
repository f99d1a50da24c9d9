import dataclasses
import importlib
import json
import os
import re
import shutil
import subprocess

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from ov_mlir_ext import ConfigError
from ov_mlir_ext.cli import main
from ov_mlir_ext.cli.shapes import parse_shapes
from ov_mlir_ext.cli.trials import Outcome
from ov_mlir_ext.rewrite import transform
from ov_mlir_ext.runtime import discovery
from support.models import model_of, normal, small_attention
from support.routes import EVALUATE, core, launches, mlir_ops

report_module = importlib.import_module("ov_mlir_ext.cli.commands.report")  # the package's `report` is the command


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def saved(tmp_path):
    ov.save_model(small_attention(dynamic=(2,))[0], tmp_path / "model.xml")
    return tmp_path / "model.xml"


@pytest.mark.parametrize("name", main.commands)
def test_help_shows_an_example(name):
    assert f"  ov-mlir {name}" in command(name, "--help").stdout.partition("Examples:")[2]


@pytest.mark.cpu_plugin
def test_a_report_checks_and_times_both_sides(tmp_path, monkeypatch):
    monkeypatch.setattr(report_module, "KERNELS", {"softmax": None, "GEMM, int8": None})
    monkeypatch.setattr(report_module, "NETWORKS", {})
    assert command("report", "--small", "--out", tmp_path / "report.md").exit_code == 0
    text = (tmp_path / "report.md").read_text("utf-8")
    assert re.search(r"(?m)^\| softmax \| [\d.]+ \| [\d.]+ \| [\d.]+x \| \de[-+]\d+ \| \de-\d+ \|", text)
    assert "2 of 2 results are right" in text


def test_a_report_marks_what_is_wrong_slow_or_failed():
    right, wrong = Outcome(np.ones(4), 2.0), Outcome(np.zeros(4), 1.0)
    sides = {"a": (right, wrong), "b": (wrong, right), "c": (right, "no <b>|")}
    text = report_module._markdown({}, [report_module._Row(name, right, *two) for name, two in sides.items()])
    assert re.findall(r"(?m)^\| (\w) .*\*\*(.*)\*\*", text) == [("a", "not right"), ("b", "slower"), ("c", "not right")]
    assert "- c, ours: no \\<b>\\|" in text
    assert "1 of 3 results are right, and 1 are slower" in text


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


def protobuf(**fields):
    """Short fields of a message, as `_3=b"text"`."""
    return b"".join(bytes([int(key[1:]) << 3 | 2, len(value)]) + value for key, value in fields.items())


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("model.XML", ["convert", "-o", "model.xml"]),
        ("model.xml", ["convert", "-o", "link.xml"]),
        ("a.onnx", ["convert", "-o", "model.xml"]),
        ("model.xml", ["explain", "--json", "model.bin"]),
    ],
)
def test_no_command_writes_over_its_model(saved, source, flags, monkeypatch):
    monkeypatch.chdir(saved.parent)
    os.link("model.bin", "link.bin")
    saved.rename(source)
    if source == "a.onnx":  # a graph's initializer with external data
        (saved.parent / source).write_bytes(
            protobuf(_7=protobuf(_5=protobuf(_13=protobuf(_1=b"location", _2=b"model.bin"))))
        )
    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    result = command(flags[0], source, *flags[1:])
    assert (result.exit_code, "would overwrite the model" in result.stderr) == (2, True)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


@pytest.fixture
def two_partitions(tmp_path):
    def build(x):
        x.output(0).set_names({"x"})
        return ops.negative(ops.softsign(ops.matmul(x, normal(16, 16), False, False, name="first")), name="<second>")

    ov.save_model(model_of(build, normal(4, 16), dynamic=[0]), tmp_path / "model.xml", compress_to_fp16=False)
    return [tmp_path / "model.xml", "--patterns", "m=MatMul;n=Negative"]


on_both_hosts = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.cpu_plugin), pytest.param("GPU", marks=pytest.mark.gpu)],
)


def convert_wrongly(monkeypatch):
    def wrongly(*arguments):
        converted = convert(*arguments)
        return dataclasses.replace(converted, text=converted.text.replace("arith.negf", "math.absf"))

    convert = transform.convert_partition
    monkeypatch.setattr(transform, "convert_partition", wrongly)


@on_both_hosts
def test_check_names_the_first_partition_that_differs(two_partitions, device, monkeypatch):
    flags = [*two_partitions, "--device", device, "--shape", "[4,16]"]
    result = command("check", *flags)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "nothing differs by more than 0.0001")
    convert_wrongly(monkeypatch)
    result = command("check", *flags, "--json", "-")
    first = json.loads(result.stdout)["first_difference"]
    assert (result.exit_code, first["partition"], first["pattern"], first["node"]) == (1, 1, "n", "<second>")


@pytest.mark.cpu_plugin
@pytest.mark.parametrize(
    ("arrays", "status", "said"),
    [
        ({"x": normal(7, 16)}, 0, "nothing differs"),
        ({"y": normal(7, 16)}, 2, "has nothing for the input"),
        ({"x": normal(7, 15)}, 2, "must have the shape [?,16]"),
        ({"x": np.array([None])}, 2, "no .npz file of plain arrays"),
    ],
)
def test_check_on_given_inputs(two_partitions, tmp_path, arrays, status, said):
    np.savez(tmp_path / "inputs.npz", **arrays)
    result = command("check", *two_partitions, "--inputs", tmp_path / "inputs.npz")
    assert result.exit_code == status
    assert said in result.output


@on_both_hosts
def test_bench_reports_both_sides(two_partitions, device):
    flags = ["--device", device, "--shape", "[512,16]", "--seconds", "0"]
    flags += ["--patterns", "m=MatMul"]  # of two ops, the timing would decide which is named
    found = json.loads(command("bench", *two_partitions, *flags, "--json", "-").stdout)
    assert found["difference"] < 1e-4
    assert found["speedup"] == found["stock"]["latency_ms"] / found["mlir"]["latency_ms"]
    assert "first" in [kernel["slowest_node"] for kernel in found["mlir"]["top_kernels"]]
    assert "as fast as stock" in command("bench", *two_partitions, *flags).stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["check", "bench"])
@pytest.mark.parametrize(("flags", "route"), [([], "resident"), (["--route", "plugin"], "plugin")])
def test_the_route_that_ran_is_named(two_partitions, name, flags, route):
    flags = [*two_partitions, "--patterns", "*", "--device", "GPU", "--shape", "[4,16]", *flags]
    flags += ["--seconds", "0", "--top", "0"] * (name == "bench")
    assert json.loads(command(name, *flags, "--json", "-").stdout)["route"] == route
    assert route in command(name, *flags).stdout.splitlines()[0]


@pytest.mark.cpu_plugin
def test_bench_says_which_side_is_wrong(two_partitions, monkeypatch):
    convert_wrongly(monkeypatch)
    flags = [*two_partitions, "--device", "cpu", "--shape", "[4,16]", "--seconds", "0", "--top", "0"]
    assert json.loads(command("bench", *flags, "--json", "-").stdout)["wrong"] == ["mlir"]
    assert "MLIR is wrong" in command("bench", *flags).stdout


def test_a_device_that_is_missing_is_wrong_usage(two_partitions):
    for device in ("GPU.9", "abacus"):
        result = command("bench", *two_partitions, "--device", device)
        assert (result.exit_code, device in result.stderr) == (2, True)


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name = "</script><script>document.title = 'taken'</script><!--"
    ov.save_model(model_of(lambda x: ops.softsign(ops.negative(x, name=name)), normal(4)), tmp_path / "model.xml")
    path = tmp_path / "page.html"
    assert command("explain", tmp_path / "model.xml", "--patterns", "n=Negative", "--html", path).exit_code == 0
    text = path.read_text()
    data = json.loads(re.search('type="application/json">(.*?)</script>', text)[1])
    assert [(node["name"], node["partition"]) for node in data["nodes"]][1] == (name, 0)
    assert "__kernel" in data["texts"][data["partitions"][0]["kernels"][0]["source"]]
    assert not re.search("src=|href=", text)
    if browser := shutil.which("chromium"):
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", f"--user-data-dir={tmp_path}/user"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        shown = subprocess.run([browser, *flags, "--dump-dom", path], capture_output=True, text=True, check=True).stdout
        assert "<title>model.xml</title>" in shown
        assert "1 node in 1 partition, and 1 native" in shown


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
    assert "`cpu` extra" in result.stdout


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
