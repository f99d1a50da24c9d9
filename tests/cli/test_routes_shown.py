"""`explain`, `dump` and `convert` speak of the route that a model really takes."""

import json
import logging
import re

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from click.testing import CliRunner

import ov_mlir_ext
from ov_mlir_ext.cli import main
from ov_mlir_ext.converters.registry import REGISTRY
from support.language import tiny_llama
from support.models import cache_of, last_positions, model_of, normal
from support.programs import program_of
from support.routes import RESIDENT, core

ALL = ["--patterns", "*"]


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


def saved(model, path):
    path.parent.mkdir(exist_ok=True)
    ov.save_model(model, path, compress_to_fp16=False)
    return path


def stateful(after=ops.negative, **kept):
    new, beams = ops.parameter([-1, 2, -1, 16], np.float32), ops.parameter([-1], np.int32)
    present, keeps = cache_of("cache", new, beams, **kept)
    return ov.Model([ops.result(after(present))], [keeps], [new, beams])


@pytest.mark.gpu
@pytest.mark.slow
def test_the_dump_and_the_page_have_the_kernels_of_the_resident_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "portable")
    path, flags = saved(tiny_llama()[0], tmp_path / "llama.xml"), [*ALL, "--precision", "f32"]
    resident = core().compile_model(path, "GPU", RESIDENT.config).parts[0].compiled
    kernels = {x.kernel.source for program in resident.programs for x in (*program.setup, *program.launches)}
    monkeypatch.setattr("ov_mlir_ext.cli.commands.dump.offline_target", lambda _: resident.target)
    assert "for the resident route" in command("dump", path, *flags, "--out", tmp_path / "dump").stdout
    assert {file.read_text() for file in tmp_path.glob("dump/*.cl")} == kernels

    command("explain", path, *flags, "--device", "GPU", "--html", tmp_path / "page.html")
    data = json.loads(re.search(r'(?s)id="data"[^>]*>(.*?)</script>', (tmp_path / "page.html").read_text())[1])
    (partition,) = data["partitions"]
    assert {data["texts"][kernel["source"]] for kernel in partition["kernels"]} == kernels
    assert not [node for node in data["nodes"] if node["reason"]]


def test_the_dump_of_the_plugin_route_has_the_plugins_kernels(tmp_path):
    path = saved(
        model_of(lambda x: ops.matmul(x, normal(64, 64), False, True), normal(9, 64), dynamic=[0]), tmp_path / "a.xml"
    )
    for route in ("plugin", "resident"):
        command("dump", path, *ALL, "--route", route, "--out", tmp_path / route)
    assert len([*tmp_path.glob("plugin/contraction*.cl")]) == 1 < len([*tmp_path.glob("resident/contraction*.cl")])


def test_a_refused_fusion_gives_its_reason(tmp_path, caplog):
    model = model_of(lambda x: ops.matmul(ops.exp(x, name="power"), normal(64, 64), False, True), normal(32, 64))
    command("dump", saved(model, tmp_path / "model.xml"), *ALL, "--out", tmp_path / "dump")
    (refused,) = tmp_path.glob("dump/*/3-refused.txt")
    assert re.search(r'fuse at \["power"\]: .*a matrix product reads each element many times', refused.read_text())
    for _ in ("compiled", "from the cache"):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "ov_mlir_ext"):
            program_of(model)
        assert re.search(r"fuse refused at \['power'\]: .*a matrix product", caplog.text)


def test_explain_lists_only_what_keeps_a_model_off_the_resident_route(few_converters, monkeypatch):
    monkeypatch.delitem(REGISTRY, "MatMul")
    explanation = ov_mlir_ext.explain(
        stateful(lambda x: ops.matmul(ops.negative(ops.elu(x, 1.0)), x, True, False)), "*"
    )
    assert [node.type for node in explanation.obstacles] == ["Elu", "MatMul"]
    assert {"ReadValue", "Concat"} <= {node.type for node in explanation.nodes if node.reason}
    assert re.findall(r"(?m)^\S+ +(\w+) +native: ", str(explanation)) == ["Elu", "MatMul"]
    assert "ReadValue" in str(ov_mlir_ext.explain(stateful(), "*", "plugin"))


def test_explain_takes_an_exported_folder(tmp_path):
    saved(stateful(), tmp_path / "openvino_model.xml")
    (tmp_path / "openvino_tokenizer.xml").write_text("only openvino-tokenizers can read this")
    assert json.loads(command("explain", tmp_path, *ALL, "--json", "-").stdout)["route"] == "resident"
    saved(model_of(ops.negative, normal(4)), tmp_path / "vae" / "openvino_model.xml")
    names = ["openvino_model.xml", "vae/openvino_model.xml"]
    assert [*json.loads(command("explain", tmp_path, *ALL, "--json", "-").stdout)] == names
    assert re.findall("(?m)^# (.*)", command("explain", tmp_path, *ALL).stdout) == names
    command("explain", tmp_path, *ALL, "--html", tmp_path / "page.html")
    assert {path.name for path in tmp_path.glob("*.html")} == {
        "page-openvino_model.html",
        "page-vae-openvino_model.html",
    }
    (tmp_path / "empty").mkdir()
    assert "has no openvino*.xml" in CliRunner().invoke(main, ["explain", str(tmp_path / "empty")]).stderr


def linear():
    return model_of(lambda x: ops.relu(ops.matmul(x, normal(8, 8), False, True)), normal(4, 8))


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (stateful, ALL, None),
        (linear, [*ALL, "--precision", "f16"], None),
        (linear, ALL, "--precision f16 allows that"),
        (linear, ["--patterns", "r=Relu", "--precision", "f16"], "the patterns leave some nodes native"),
        (stateful, [*ALL, "--route", "plugin"], "leaves its states to the plugin"),
        (lambda: stateful(kept=last_positions(4)), ALL, "only KV caches"),
        (lambda: model_of(lambda x: ops.non_zero(ops.relu(x)), normal(4)), ALL, "the CPU plugin runs NonZero"),
    ],
)
def test_convert_says_when_the_saved_model_is_slower(tmp_path, model, flags, cause):
    notes = command("convert", saved(model(), tmp_path / "in.xml"), *flags, "-o", tmp_path / "out.xml").stderr
    assert [cause in note for note in notes.splitlines()] == [True] * bool(cause)
