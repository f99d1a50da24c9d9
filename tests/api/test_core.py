import openvino as ov
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler.passes import PASSES
from ov_mlir_ext.op.devices import default_device
from support.models import small_attention
from support.routes import EVALUATE, core, launches, needs_cpu_plugin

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


def test_the_dump_has_each_stage_and_names_the_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("OV_MLIR_DUMP_DIR", str(tmp_path / "dump"))
    model, arrays, expected = small_attention()
    model.get_ordered_ops()[3].set_friendly_name('my "node"\n*/ ../')
    EVALUATE.check(EVALUATE.run(model, *arrays, patterns="../<a>=ScaledDotProductAttention")[0], expected)
    (folder,) = (tmp_path / "dump").iterdir()
    files = {path.name: path.read_text() for path in folder.iterdir()}
    stages = [f"3-{n:02}-{name}.ir" for n, name in enumerate(["read", *(run.__name__ for run in PASSES)])]
    assert sorted(files)[:-2] == ["1-input.mlir", "2-simplified.mlir", *stages, "3-fused.txt", "3-refused.txt"]
    assert [name[0] for name in sorted(files)[-2:]] == ["4", "5"]
    assert all("my \\" in text for name, text in files.items() if name != "3-refused.txt")
    assert "__kernel" in files["5-kernel-000-attention.cl"]


def test_an_unknown_device_lists_the_real_ones(monkeypatch):
    monkeypatch.setenv("OV_MLIR_DEVICE", "abacus")
    with pytest.raises(ov_mlir_ext.ConfigError, match=r"'abacus'.* 0:0 = "):
        ov_mlir_ext.compile_mlir("func.func @f(%x: tensor<1xf32>) -> tensor<1xf32> { return %x : tensor<1xf32> }")


@needs_cpu_plugin
def test_the_device_key_beats_the_variable(monkeypatch):
    label = default_device().label
    monkeypatch.setenv("OV_MLIR_DEVICE", "abacus")
    model, arrays, expected = small_attention()
    assert runs_on_mlir(
        core().compile_model(model, "CPU", {"GPU_ENABLE_MLIR": 1, "MLIR_DEVICE": label, **F32}),
        arrays,
        expected,
    )
