"""Each property of the GPU plugin takes effect on the resident route, can't matter there, or is refused."""

from pathlib import Path
from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.runtime.device import Device
from support.models import model_of, normal
from support.routes import RESIDENT, core, launches

pytestmark = pytest.mark.gpu
ALL = {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32", "MLIR_PATTERNS": "*"}
X, BIAS = normal(3, 64), normal(64)


def flipped(data):
    return (np.frombuffer(data, np.uint8) ^ 0x55).tobytes()


CIPHER = {"CACHE_ENCRYPTION_CALLBACKS": [flipped, flipped]}


def compile_with(config):
    return core().compile_model(model_of(lambda x: ops.tanh(x + BIAS), X, dynamic=[0]), "GPU", ALL | config)


def check(compiled):
    with launches() as seen:
        RESIDENT.check(compiled(X)[0], np.tanh(X.astype(np.float64) + BIAS))
    assert seen


def test_the_manual_accounts_for_every_property_that_can_be_set():
    manual = (Path(__file__).parents[2] / "docs" / "devices.md").read_text("utf-8")
    properties = core().get_property("GPU", "SUPPORTED_PROPERTIES")
    assert not [name for name, access in properties.items() if "W" in access and f"`{name}`" not in manual]


def test_an_export_is_encrypted():
    blob = compile_with(CIPHER).export_model().getvalue()
    assert not any(secret in blob for secret in (BIAS.tobytes(), b"linalg.", b"weights/"))
    check(core().import_model(blob, "GPU", CIPHER))
    with pytest.raises(RuntimeError, match="needs CACHE_ENCRYPTION_CALLBACKS"):
        core().import_model(blob, "GPU")
    with pytest.raises(RuntimeError, match="don't decrypt"):
        core().import_model(blob, "GPU", {"CACHE_ENCRYPTION_CALLBACKS": [bytes, bytes]})


def adopted_after(properties):
    stock = ov.Core()
    stock.set_property("GPU", properties)
    stock.add_extension(ov_mlir_ext.MLIROp)
    return stock


def test_callbacks_from_before_the_extension_never_give_a_plain_file(tmp_path):
    adopted, model = adopted_after(CIPHER), model_of(lambda x: ops.tanh(x + BIAS), X)
    check(compiled := adopted.compile_model(model, "GPU", ALL))
    with pytest.raises(ov_mlir_ext.ConfigError, match="Set them after"):
        compiled.export_model()
    with pytest.raises(ov_mlir_ext.ConfigError, match="Set them after"):
        adopted.compile_model(model, "GPU", ALL | {"CACHE_DIR": str(tmp_path)})
    assert not list(tmp_path.glob("mlir-*"))
    adopted.set_property("GPU", CIPHER)
    assert BIAS.tobytes() not in adopted.compile_model(model, "GPU", ALL).export_model().getvalue()


def test_weightless_blobs_from_before_the_extension_are_refused_too():
    compiled = adopted_after({"ENABLE_WEIGHTLESS": True}).compile_model(model_of(ops.tanh, X), "GPU", ALL)
    with pytest.raises(ov_mlir_ext.ConfigError, match="asks for one without"):
        compiled.export_model()


def test_cache_dir_is_encrypted(tmp_path):
    config = CIPHER | {"CACHE_DIR": str(tmp_path)}
    assert not compile_with(config).get_property("LOADED_FROM_CACHE")
    (path,) = tmp_path.glob("mlir-*")
    assert b"binaries/" in flipped(path.read_bytes())
    assert b"binaries/" not in path.read_bytes()
    check(compiled := compile_with(config))
    assert compiled.get_property("LOADED_FROM_CACHE")


@pytest.mark.parametrize(("offset", "bit"), [(10, 8), (8, 1), (16, 1), (50, 1)])
def test_a_damaged_file_in_cache_dir_is_replaced(tmp_path, offset, bit):
    """The offsets are those of the method, the flags, the checksum and the name in the ZIP directory."""
    compile_with(config := {"CACHE_DIR": str(tmp_path)})
    (path,) = tmp_path.glob("mlir-*")
    damaged = bytearray(path.read_bytes())
    damaged[damaged.find(b"PK\1\2") + offset] ^= bit
    path.write_bytes(damaged)
    check(compiled := compile_with(config))
    assert not compiled.get_property("LOADED_FROM_CACHE")
    assert compile_with(config).get_property("LOADED_FROM_CACHE")


def test_a_blob_without_weights_is_refused():
    check(compiled := compile_with({"CACHE_MODE": "OPTIMIZE_SIZE"}))
    with pytest.raises(ov_mlir_ext.ConfigError, match="holds its weights"):
        compiled.export_model()


def test_offloading_needs_the_plugin():
    with pytest.raises(ov_mlir_ext.ConfigError, match="OFFLOAD_RATIO"):
        compile_with({"OFFLOAD_RATIO": "50", "MLIR_ROUTE": "resident"})
    assert "OFFLOAD_RATIO" in ov_mlir_ext.what_runs(compile_with({"OFFLOAD_RATIO": "50"})).route_reason


@pytest.mark.parametrize(
    ("config", "levels"),
    [({"GPU_QUEUE_THROTTLE": "LOW"}, ("MEDIUM", "LOW")), ({"MODEL_PRIORITY": "HIGH"}, ("HIGH", "MEDIUM"))],
)
def test_hints_for_the_queue(config, levels):
    with mock.patch.object(Device, "on_new_queue", side_effect=Device.on_new_queue, autospec=True) as made:
        check(compile_with(config))
    assert made.call_args.args[2:] == levels


def test_a_users_kernel_for_a_standard_op_is_kept(tmp_path):
    source = "kernel void own(const global float* x, global float* y) { y[get_global_id(0)] = 7; }"
    (tmp_path / "own.cl").write_text(source)
    (tmp_path / "layers.xml").write_text("""<CustomLayer name="Tanh" type="SimpleGPU" version="1">
      <Kernel entry="own"><Source filename="own.cl"/></Kernel><WorkSizes global="B*F*Y*X"/><Buffers>
      <Tensor arg-index="0" type="input" port-index="0"/><Tensor arg-index="1" type="output" port-index="0"/></Buffers>
    </CustomLayer>""")
    model, config = model_of(ops.tanh, X), ALL | {"CONFIG_FILE": str(tmp_path / "layers.xml")}
    compiled = ov_mlir_ext.Core().compile_model(model, "GPU", config)
    assert (compiled(X)[0] == 7).all()
    assert "CONFIG_FILE replaces" in ov_mlir_ext.what_runs(compiled).reason
