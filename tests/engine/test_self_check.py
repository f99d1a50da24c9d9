"""No kernel runs on a device that hasn't shown that it computes correctly."""

import dataclasses
import logging
import re

import numpy as np
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.base.errors import DeviceError
from ov_mlir_ext.compiler.targets import TARGETS, offline_target
from ov_mlir_ext.compiler.targets.description import read_source
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.checks import checks_of
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.program import features
from ov_mlir_ext.runtime import discovery
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.samples import llama
from support import processes
from support.models import attention, model_of, normal, sdpa
from support.programs import probes_for, program_of
from support.routes import Route, needs_cpu_plugin, slow

HELPERS = ["gather_codes", "half_at", "plain_rows", "plain_packed", "plain_transposed", "plain_write_"]
LEFT_OUT = {
    "xe2": [*HELPERS, "read_rows_8", "read_rows_16"],  # the instruction of read_rows_32, for lower blocks
    "xe-hpg": [*HELPERS, "mma_u8_s8"],  # only xe2's kernels call it
    "xe-lp": [*HELPERS, "in_any_lane"],  # only attention on a matrix unit calls it
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_probes_call_every_primitive(name):
    target = offline_target(name)
    programs = [probe.program for probe in probes_for(target)]
    bodies = "".join(launch.kernel.body for program in programs for launch in program.launches)
    bodies += "".join(chain.kernel.body for program in programs for chain in program.chains)
    bodies = bodies.replace("MLIR_READ_ONCE", "mlir_stream")  # the macro that calls it
    files = [file for file in target.primitives if "twin" not in file] + ["hopper.cl"] * (name == "hopper")
    defined = set(re.findall(r"(?m)^(?:#define|MLIR_INLINE \w+) (mlir_\w+)", "".join(map(read_source, files))))
    defined -= {f"mlir_{primitive}" for primitive in LEFT_OUT.get(name, [])}
    defined |= {f"mlir_{way}_{type_}" for way in ("from", "to") for type_ in ("f16", "bf16")}
    defined |= {f"mlir_mma_{dtype.value}" for dtype in target.matrix_types}
    assert {primitive for primitive in defined if primitive not in bodies} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_each_feature_has_probes_that_use_it_and_need_no_more_local_memory(name):
    checks = checks_of(offline_target(name))
    for feature, check in checks.items():
        programs = [make().program for make in check.probes]
        used = {x for program in programs for own in (*program.launches, *program.chains) for x in own.kernel.features}
        assert feature in used | {features.BASICS}
        assert used <= checks.keys() | {"f32 MatMul", "f32 attention"}
        if check.without and feature != features.LARGE_LOCAL_MEMORY and "chains" not in feature:
            assert feature not in checks_of(check.without)
        if check.without is None:
            assert features.LARGE_LOCAL_MEMORY not in used


@pytest.fixture
def as_a_consumer_card(monkeypatch, tmp_path):
    """Gives the twins of `nvidia` a driver that refuses the sources that `is_refused` picks."""
    own = dataclasses.replace(TARGETS["nvidia"].describe(default_device().info), local_memory=96 * 1024)
    target, build = dataclasses.replace(own, promised_local_memory=48 * 1024), Device.program
    monkeypatch.setitem(TARGETS, "nvidia", dataclasses.replace(TARGETS["nvidia"], describe=lambda _: target))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_reported", set())
    monkeypatch.setattr(default_device(), "_kernels", {})
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))

    def refuse(is_refused):
        monkeypatch.setattr(Device, "program", lambda d, x, *rest: build(d, "#error no" if is_refused(x) else x, *rest))

    return refuse


def local_bytes(source):
    return max((16 * int(count) for count in re.findall(r"local_memory\[(\d+)\]", source)), default=0)


on_nvidia = pytest.mark.parametrize("route", [Route("evaluate", "nvidia", "f16")], indirect=True, ids=str)


@pytest.mark.gpu
@on_nvidia
def test_a_card_with_48_kb_keeps_its_tensor_cores_and_probes_only_what_is_used(route, as_a_consumer_card, caplog):
    as_a_consumer_card(lambda source: local_bytes(source) > 48 * 1024)
    x, weights = normal(256, 512), normal(256, 512, seed=1)
    model = model_of(lambda p: ops.matmul(p, weights, False, True), x)
    with caplog.at_level(logging.WARNING):
        route.check(route.run(model, x)[0], x.astype(np.float64) @ weights.T)
    assert caplog.text.count("do without more local memory than the driver reports") == 1
    target = self_check.likely_target(default_device())
    assert "mlir_mma_f16" in program_of(model, target=target).launches[-1].kernel.body
    assert self_check._known(default_device(), target).keys() == {features.BASICS, "f16 MatMul"}


@pytest.mark.gpu
@pytest.mark.slow
@on_nvidia
def test_a_driver_without_fp8_loses_only_that(route, as_a_consumer_card):
    as_a_consumer_card(lambda source: "= mlir_mma_e4m3(" in source)
    whole = TARGETS["nvidia"].describe(None).with_chains(False)
    assert self_check.target_for(default_device()) == dataclasses.replace(whole, has_fp8_products=False)


@pytest.mark.gpu
@pytest.mark.slow
@on_nvidia
def test_a_head_of_512_in_48_kb(route, as_a_consumer_card):
    as_a_consumer_card(lambda source: local_bytes(source) > 48 * 1024)
    arrays = [normal(1, 1, 70, 512, seed=n) / 2 for n in range(3)]
    route.check(route.run(model_of(sdpa, *arrays), *arrays)[0], attention(*arrays))
    assert self_check.likely_target(default_device()).local_memory == 48 * 1024


@pytest.mark.parametrize("name", ["nvidia", slow("hopper")])
@pytest.mark.parametrize("head", [64, slow(80), 128, slow(256), slow(512)])
def test_attention_has_a_tiling_for_48_kb(name, head):
    model = model_of(sdpa, *[normal(1, 4, 600, head)] * 3, dynamic=[2])
    launches = program_of(model, target=offline_target(name).within_promised_memory()).launches
    assert any("mlir_mma_f16" in launch.kernel.body for launch in launches)
    assert max(local_bytes(launch.kernel.body) for launch in launches) <= 48 * 1024


def test_a_gemv_with_a_norm_of_wide_rows_fits_in_48_kb():
    weights = llama.compressed(normal(64, 4096), "u4", 128)
    normed = lambda x: x / ops.sqrt(ops.reduce_mean(x * x, [1], True))  # noqa: E731
    model = model_of(lambda x: ops.matmul(normed(x), weights, False, True), normal(8, 4096))
    nvidia = offline_target("nvidia")
    most = [
        max(local_bytes(launch.kernel.body) for launch in program_of(model, target=target).launches)
        for target in (nvidia, nvidia.within_promised_memory())
    ]
    assert most[1] <= 48 * 1024 < most[0]


BROKEN_DRIVER = """
import logging, re
from ov_mlir_ext.runtime.device import Device
logging.basicConfig(stream=sys.stdout, format="%(message)s")
build = Device.program
def damaged(self, source, *arguments):
    is_broken = sys.argv[1] in self.label
    return build(self, re.sub(sys.argv[2], sys.argv[3], source) if is_broken else source, *arguments)
Device.program = damaged
model, arrays, expected = small_attention()
compiled = core().compile_model(model, "CPU", ON)
EVALUATE.check(compiled(arrays)[0], expected)
print(ov_mlir_ext.what_runs(compiled))
"""


@needs_cpu_plugin
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("typedef int mlir_index", "#error unknown target CPU", "failed to build (error: unknown target CPU"),
        (r"\(bits\) << 16", "(bits) << 15", "4-bit MatMul differs from NumPy's"),
    ],
)
def test_a_device_that_fails_leaves_the_model_to_stock_with_one_warning(tmp_path, old, new, cause):
    printed = processes.run(
        BROKEN_DRIVER, "Intel(R) OpenCL", old, new, OV_MLIR_CACHE_DIR=tmp_path, OV_MLIR_DEVICE="intel(r) opencl"
    )
    warning, execution = printed.splitlines()
    assert cause in warning
    assert "`cpu` extra" in warning
    assert execution.startswith("no MLIR, since")


@needs_cpu_plugin
def test_choosing_skips_a_device_that_fails(tmp_path):
    if len(discovery.all_devices()) < 2:
        pytest.skip("there is only one device")
    pocl_first = "from ov_mlir_ext.runtime import discovery\n"
    pocl_first += "discovery._best_first = lambda devices: sorted(devices, key=discovery.is_pocl, reverse=True)\n"
    arguments = ("Portable", "typedef int mlir_index", "#error unknown target CPU")
    printed = processes.run(pocl_first + BROKEN_DRIVER, *arguments, OV_MLIR_CACHE_DIR=tmp_path, OV_MLIR_DEVICE="")
    assert "MLIR kernels: 1 attention" in printed
    assert "Portable" not in printed.splitlines()[-1]


def test_a_probe_that_found_the_memory_full_is_run_again_by_the_next_process(monkeypatch, tmp_path):
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_check, "_verdicts", {})
    device, target = default_device(), TARGETS["nvidia"].describe(default_device().info)
    verdicts = {"f16 MatMul": "a kernel failed to run (OUT_OF_HOST_MEMORY)", "bf16 MatMul": "its product differs"}
    monkeypatch.setattr(self_check, "_check", lambda *_: verdicts)
    with pytest.raises(DeviceError, match="OUT_OF_HOST_MEMORY"):
        self_check.require(device, target, verdicts)
    self_check._verdicts.clear()
    assert self_check.unchecked(device, target, verdicts) == ["f16 MatMul"]
