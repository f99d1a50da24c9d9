import logging

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino._offline_transformations import apply_moc_transformations

import ov_mlir_ext
from ov_mlir_ext.compiler.passes import PASSES
from ov_mlir_ext.op.devices import default_device
from support.models import model_of, normal, sdpa, small_attention
from support.routes import EVALUATE, core, launches, mlir_ops, needs_cpu_plugin

F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def runs_on_mlir(compiled, arrays, expected):
    with launches() as seen:
        EVALUATE.check(compiled(arrays)[0], expected)
    return bool(seen)


@needs_cpu_plugin
@pytest.mark.parametrize(
    ("variable", "config", "is_on"),
    [
        (None, {}, False),
        ("1", {}, False),
        ("0", {"GPU_ENABLE_MLIR": " Yes"}, True),
        ("1", {"GPU_ENABLE_MLIR": False}, False),
    ],
)
def test_only_the_config_key_switches_other_devices(monkeypatch, variable, config, is_on):
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", variable or "")
    model, arrays, expected = small_attention()
    compiled = core().compile_model(model, "CPU", config | F32)
    assert type(compiled) is ov.CompiledModel
    assert runs_on_mlir(compiled, arrays, expected) == is_on


@pytest.mark.parametrize("config", [{}, {"GPU_ENABLE_MLIR": "2"}])
def test_a_wrong_switch_lists_the_right_values(monkeypatch, config):
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", "maybe")
    with pytest.raises(ov_mlir_ext.ConfigError, match="1, true, on, yes or 0, false, off, no"):
        core().compile_model(small_attention()[0], "GPU", config)


@needs_cpu_plugin
def test_paths_buffers_hetero_and_set_property(tmp_path):
    model, arrays, expected = small_attention()
    ov.save_model(model, tmp_path / "m.xml")
    own = ov_mlir_ext.Core()
    own.set_property({"GPU_ENABLE_MLIR": True})
    own.set_property("CPU", {ov.properties.hint.inference_precision: ov.Type.f32})
    text, weights = (tmp_path / "m.xml").read_text(), (tmp_path / "m.bin").read_bytes()
    for compiled in [
        own.compile_model(tmp_path / "m.xml", "CPU"),
        own.compile_model(str(tmp_path / "m.xml"), device_name="CPU", config={}),
        own.compile_model(text, "CPU", weights=weights),
        own.compile_model(model, "HETERO:CPU"),
    ]:
        assert runs_on_mlir(compiled, arrays, expected)


def test_names_order_and_rt_info_survive_and_the_original_is_untouched():
    def build(q, k, v):
        node = sdpa(q, k, v)
        node.set_friendly_name("attn")
        node.set_rt_info("kept", "note")
        node.output(0).set_names({"context", "alias"})
        return [ops.relu(v), node]

    model = model_of(build, *small_attention()[1])
    apply_moc_transformations(model, cf=False)  # leaves marks that Python can't read
    model.set_rt_info("value", ["section", "key"])
    model.inputs[1].set_names({"key"})
    rewritten = ov_mlir_ext.transform(model)
    (op,) = mlir_ops(rewritten)
    assert not mlir_ops(model)
    assert [port.get_names() for port in rewritten.inputs + rewritten.outputs] == [
        p.get_names() for p in model.inputs + model.outputs
    ]
    assert (op.get_friendly_name(), op.rt_info["note"].astype(str)) == ("attn", "kept")
    assert rewritten.get_rt_info(["section", "key"]).astype(str) == "value"


@pytest.mark.parametrize(
    ("variables", "converted"),
    [
        ({}, {"ScaledDotProductAttention"}),
        ({"OV_MLIR_PATTERNS": ""}, {"ScaledDotProductAttention", "Relu"}),
        ({"OV_GPU_MLIR_PATTERNS": ""}, {"ScaledDotProductAttention"}),
        ({"OV_GPU_MLIR_PATTERNS": "r=Relu"}, {"Relu"}),
        ({"OV_MLIR_PATTERNS": "r=Relu", "OV_GPU_MLIR_PATTERNS": "*"}, {"Relu"}),
    ],
)
def test_pattern_variables(monkeypatch, variables, converted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model = model_of(lambda *x: ops.relu(sdpa(*x)), *small_attention()[1])
    assert {node.type for node in ov_mlir_ext.explain(model).nodes if not node.reason} == converted


def test_debug_logs_matches_and_refusals(monkeypatch, caplog):
    monkeypatch.setenv("OV_MLIR_DEBUG", "1")
    caplog.set_level(logging.NOTSET, "ov_mlir_ext")  # so that the level is restored afterwards
    ov_mlir_ext.transform(model_of(lambda a, b: [sdpa(a, a, a), sdpa(b, b, b)], normal(1, 2, 8), normal(1, 2, 300)))
    assert "matched 'sdpa'" in caplog.text
    assert "stays native: its head size, 300" in caplog.text


def test_the_dump_has_each_stage_and_names_the_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("OV_MLIR_DUMP_DIR", str(tmp_path / "dump"))
    model, arrays, expected = small_attention()
    model.get_ordered_ops()[3].set_friendly_name('my "node"\n*/ ../')
    EVALUATE.check(EVALUATE.run(model, *arrays, patterns="../<a>=ScaledDotProductAttention")[0], expected)
    (folder,) = (tmp_path / "dump").iterdir()
    files = {path.name: path.read_text() for path in folder.iterdir()}
    stages = [f"3-{n:02}-{name}.ir" for n, name in enumerate(["read", *(run.__name__ for run in PASSES)])]
    assert sorted(files)[:-2] == ["1-input.mlir", "2-simplified.mlir", *stages, "3-fused.txt"]
    assert [name[0] for name in sorted(files)[-2:]] == ["4", "5"]
    assert all("my \\" in text for text in files.values())
    assert "__kernel" in files["5-kernel-000-attention.cl"]


def test_an_unknown_device_lists_the_real_ones(monkeypatch):
    monkeypatch.setenv("OV_MLIR_DEVICE", "abacus")
    with pytest.raises(ov_mlir_ext.ConfigError, match=r"'abacus'.* 0:0 = "):
        ov_mlir_ext.compile_mlir("func.func @f(%x: tensor<1xf32>) -> tensor<1xf32> { return %x : tensor<1xf32> }")


@needs_cpu_plugin
def test_the_device_key_beats_the_variable(monkeypatch):
    monkeypatch.setenv("OV_MLIR_DEVICE", "abacus")
    model, arrays, expected = small_attention()
    assert runs_on_mlir(
        core().compile_model(model, "CPU", {"GPU_ENABLE_MLIR": 1, "MLIR_DEVICE": default_device().label, **F32}),
        arrays,
        expected,
    )


def test_a_wrong_precision_is_named():
    with pytest.raises(ov_mlir_ext.ConfigError, match="'fp8'"):
        ov_mlir_ext.transform(small_attention(dtype=np.float16)[0], precision="fp8")
