"""A stock Core that is given our op behaves as `ov_mlir_ext.Core`, and a compiled model tells what it runs."""

import importlib.util

import openvino as ov
import pytest

import ov_mlir_ext
from ov_mlir_ext import MLIROp, what_runs
from ov_mlir_ext.op.devices import default_device
from support import processes
from support.models import small_attention
from support.routes import EVALUATE, core, launches, layers_in, needs_cpu_plugin, on_both_hosts

F32 = {"INFERENCE_PRECISION_HINT": "f32"}
ON = {"GPU_ENABLE_MLIR": True, **F32}


class Other(ov.Op):
    def __init__(self, inputs=None):
        super().__init__(self, inputs)


def runs_our_kernel(compiled):
    _, arrays, expected = small_attention()
    with launches() as seen:
        EVALUATE.check(compiled(arrays)[0], expected)
    return bool(seen or layers_in(compiled))


def extended():
    stock = ov.Core()
    stock.add_extension(MLIROp)
    return stock


@needs_cpu_plugin
@pytest.mark.parametrize(
    "add",
    [
        lambda c: c.add_extension(MLIROp),
        lambda c: c.add_extension(custom_op=MLIROp),
        lambda c: c.add_extension(ov.OpExtension(MLIROp)),
        lambda c: c.add_extension(extensions=[ov.OpExtension(Other), ov.OpExtension(MLIROp)]),
        lambda c: c.add_extension([MLIROp]),
    ],
)
def test_each_way_to_add_the_extension(add):
    stock = ov.Core()
    add(stock), add(stock)
    assert runs_our_kernel(stock.compile_model(small_attention()[0], "CPU", ON))


@needs_cpu_plugin
def test_other_cores_stay_stock():
    extended()
    stock = ov.Core()
    stock.add_extension([ov.OpExtension(Other)])
    assert type(stock) is ov.Core
    with pytest.raises(RuntimeError, match="GPU_ENABLE_MLIR"):
        stock.compile_model(small_attention()[0], "CPU", ON)
    with pytest.raises(ov_mlir_ext.ConfigError, match="a Core that has the extension"):
        what_runs(stock.compile_model(small_attention()[0], "CPU"))


@needs_cpu_plugin
def test_a_subclass_keeps_its_methods_and_attributes():
    class Counting(ov.Core):
        def __init__(self, count):
            super().__init__()
            self.count = count
            self.add_extension(MLIROp)

        def compile_model(self, *arguments):
            self.count += 1
            return super().compile_model(*arguments)

    mine = Counting(4)
    assert runs_our_kernel(mine.compile_model(small_attention()[0], "CPU", ON))
    assert (isinstance(mine, Counting), type(mine).__name__, mine.count) == (True, "Counting", 5)


@pytest.mark.gpu
def test_variables_contexts_and_saved_models(monkeypatch, tmp_path):
    model, stock = small_attention()[0], extended()
    ov.save_model(ov_mlir_ext.transform(model), tmp_path / "model.xml")
    assert runs_our_kernel(stock.compile_model(tmp_path / "model.xml", "GPU", F32))
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", "1")
    monkeypatch.setenv("OV_MLIR_PATTERNS", "mine=ScaledDotProductAttention")
    for device in ("GPU", stock.get_default_context("GPU")):
        assert runs_our_kernel(compiled := stock.compile_model(model, device, F32))
        assert what_runs(compiled).partitions[0].pattern == "mine"


@pytest.mark.gpu
def test_a_core_from_before_our_import_keeps_its_properties():
    before = """
import openvino as ov
early = ov.Core()
early.set_property("GPU", {"INFERENCE_PRECISION_HINT": "f32"})
"""
    code = """
early.add_extension(ov_mlir_ext.MLIROp)
model, arrays, expected = small_attention()
compiled = early.compile_model(model, "GPU")
assert kernels_run_by(compiled, lambda: EVALUATE.check(compiled(arrays)[0], expected))
"""
    processes.run(code, before=before, OV_GPU_ENABLE_MLIR="1")


@pytest.mark.slow
@needs_cpu_plugin
@pytest.mark.skipif(not importlib.util.find_spec("openvino_tokenizers"), reason="this needs openvino-tokenizers")
@pytest.mark.parametrize("tokenizers_first", [True, False])
def test_beside_openvino_tokenizers(tokenizers_first, tmp_path):
    code = """
import openvino_tokenizers
from openvino_tokenizers import _get_factory
text = ops.parameter([-1], ov.Type.string)
folded = _get_factory().create("CaseFold", ov.opset15.string_tensor_unpack(text).outputs())
ov.save_model(ov.Model([ov.opset15.string_tensor_pack(*folded.outputs())], [text]), sys.argv[1])
stock = ov.Core()
stock.add_extension(ov_mlir_ext.MLIROp)
for each in (stock, ov_mlir_ext.Core()):
    assert list(each.compile_model(sys.argv[1], "CPU", ON)(["ABC"])[0]) == ["abc"]
    assert ov_mlir_ext.what_runs(each.compile_model(small_attention()[0], "CPU", ON))
"""
    processes.run(code, tmp_path / "fold.xml", before="import openvino_tokenizers" * tokenizers_first)


@on_both_hosts
def test_a_compiled_model_tells_what_it_runs(host):
    model = small_attention(dynamic=(0,))[0]
    model.get_ordered_ops()[3].set_friendly_name('my "attention"')
    compiled = core().compile_model(model, host, ON)
    assert runs_our_kernel(compiled)
    (partition,) = what_runs(compiled.create_infer_request().get_compiled_model()).partitions
    assert (partition.pattern, partition.nodes, partition.kernels) == ("sdpa", ('my "attention"',), ("attention",))
    route = "evaluate" if host == "CPU" else "plugin" if layers_in(compiled) else "resident"
    assert (partition.device, partition.route) == (default_device().label, route)
    assert what_runs(core().compile_model(model, host, {"GPU_ENABLE_MLIR": False})).reason == "the switch is off"
