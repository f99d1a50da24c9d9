import dataclasses
import logging

import intel_assembly
import numpy as np
import nvidia_assembly
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest
from click.testing import CliRunner

from ov_mlir_ext import ConfigError, transform
from ov_mlir_ext.cli import main
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.emit.arithmetic import ARITHMETIC
from ov_mlir_ext.compiler.targets import TARGETS, choose_target, description
from ov_mlir_ext.conformance import run
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.program.program import DeviceInfo
from support.models import attention, encoder, model_of, normal, sdpa, small_attention
from support.programs import probes_for, program_of_op
from support.routes import EDGE_CASES, INTEL_TARGETS, Route, launches, needs_intel_driver, needs_sub_groups

on_intel_targets = pytest.mark.parametrize(
    "route",
    [pytest.param(Route("evaluate", name, "f16"), marks=[pytest.mark.gpu, needs_sub_groups]) for name in INTEL_TARGETS],
    indirect=True,
    ids=str,
)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *((family.reference, name) for name, family in TARGETS.items() if name != "nvidia"),
        (DeviceInfo(nvidia_capability=(8, 0)), "nvidia"),
        (DeviceInfo(nvidia_capability=(10, 0)), "nvidia"),
        (DeviceInfo(nvidia_capability=(7, 5)), "portable"),
        (dataclasses.replace(TARGETS["xe2"].reference, is_cpu=True), "cpu"),
        (dataclasses.replace(TARGETS["xe2"].reference, least_sub_group=32), "portable"),
    ],
)
def test_a_device_gets_its_target_by_what_it_can_do(device, name):
    assert choose_target(device).name == name


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_a_stable_cache_key(name):
    first, second = (choose_target(TARGETS[name].reference, name) for _ in range(2))
    assert (first, hash(first)) == (second, hash(second))
    assert " at 0x" not in repr(first)


def test_an_unknown_target_lists_the_real_ones():
    with pytest.raises(ConfigError, match="xe-hpg"):
        choose_target(DeviceInfo(), "xe9")


@pytest.mark.parametrize("head", [64, 256])
def test_portable_keeps_within_small_limits(monkeypatch, head):
    monkeypatch.setattr(default_device(), "info", DeviceInfo(local_memory=32 * 1024, max_group_size=64))
    route, arrays = Route("evaluate", "portable", "f32"), [normal(1, 40, head, seed=n) for n in range(3)]
    route.check(route.run(model_of(sdpa, *arrays), *arrays)[0], attention(*arrays))
    kernel = intel_assembly.kernel_for(f"attention {head}", choose_target(default_device().info))
    assert kernel.group_size <= 64
    assert int(kernel.body.split("local_memory[")[1].split("]")[0]) * 16 <= 32 * 1024


def test_the_cpu_target_has_no_local_memory_or_barriers():
    for case in ("attention 64", "MatMul"):
        body = intel_assembly.kernel_for(case, choose_target(TARGETS["cpu"].reference)).body
        assert "float8" in body
        assert "__local" not in body
        assert "barrier" not in body


@pytest.mark.slow
@on_intel_targets
def test_an_encoder_on_each_intel_target(route):
    (model, reference), x = encoder(layers=1, weight_type=np.float16), normal(2, 24, 64)
    route.check(route.run(model, x)[0], reference(x))


@pytest.mark.slow
@on_intel_targets
def test_the_loops_as_they_are_spelled_out_for_the_hardware(route, monkeypatch):
    family = TARGETS[route.target]
    spelled = lambda device: dataclasses.replace(family.describe(device), spells_out_loops=True, fallback=None)  # noqa: E731
    monkeypatch.setitem(TARGETS, route.target, dataclasses.replace(family, describe=spelled))
    (model, reference), x = encoder(layers=1, weight_type=np.float16), normal(2, 24, 64)
    route.check(route.run(model, x)[0], reference(x))


@pytest.mark.slow
@on_intel_targets
@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases_on_each_intel_target(route, name):
    route.check_edge_case(name)


@pytest.mark.slow
@on_intel_targets
def test_conformance_on_each_intel_target(route):
    """Every type of the ops that reach the matrix unit, and the quick run of the others."""
    multiplies = ("MatMul", "Convolution", "Einsum", "ScaledDotProductAttention")
    variants = [v for v in run.variants() if v.case.op in multiplies and v.type in ("f16", "bf16")]
    assert self_check.target_for(default_device()).name == route.target
    with launches() as seen:
        assert not {str(v): failure for v in [*variants, *run.variants(quick=True)] if (failure := run.failure_of(v))}
    assert seen


@pytest.mark.gpu
@needs_sub_groups
@pytest.mark.parametrize("target", ["xe2", "xe-hpg"])
@pytest.mark.parametrize(("address", "is_misread"), [("8", False), ("4", True), ("8 * get_local_id(0)", True)])
def test_the_block_reads_twin_fails_where_the_hardware_would_misread(target, address, is_misread):
    device, own = default_device(), choose_target(DeviceInfo(), target)
    size = own.sub_group_size
    source = f"""{own.prelude(["read_block"])}
        __kernel __attribute__((intel_reqd_sub_group_size({size}))) void probe(__global int* out) {{
          __local ushort tile[512] __attribute__((aligned(64)));
          for (int i = get_local_id(0); i < 512; i += {size}) tile[i] = i;
          barrier(CLK_LOCAL_MEM_FENCE);
          out[get_local_id(0)] = (short)mlir_read_block(tile, 0, (int)({address})).s1;
        }}"""
    result = np.empty(size, np.int32)
    buffer = device.allocate(result.nbytes)
    cl.Program(device.context, source).build(own.build_options).probe(device.queue, (size,), (size,), buffer)
    cl.enqueue_copy(device.queue, result, buffer)
    np.testing.assert_array_equal(result, -1 if is_misread else 8 + 16 + np.arange(size) * (16 // size))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        pytest.param("4 * 2 + n % 2", "4 * 2", "differs from NumPy's", marks=pytest.mark.slow),
        ("MLIR_MEET;", "oops;", "failed to build"),
    ],
)
def test_a_wrong_primitive_is_caught_once_and_the_next_target_is_used(monkeypatch, tmp_path, caplog, old, new, cause):
    if default_device().info.nvidia_capability:
        pytest.skip("this damages the twin, which a real card doesn't use")
    read = description.read_source
    monkeypatch.setattr(description, "read_source", lambda name: read(name).replace(old, new))
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")

    def as_in_a_new_process():
        self_check._verdicts.clear()
        for cached in (pipeline._kernel, pipeline.compile_cached):
            cached.cache_clear()

    try:
        as_in_a_new_process()
        route, (model, arrays, expected) = Route("evaluate", "portable", "f16"), small_attention()
        with caplog.at_level(logging.WARNING):
            route.check(route.run(model, *arrays)[0], expected)
        assert cause in caplog.text
        as_in_a_new_process()
        with launches() as seen:
            assert self_check.target_for(default_device()).name == "portable"
        assert not seen
    finally:
        as_in_a_new_process()


@pytest.mark.slow
@pytest.mark.skipif(not nvidia_assembly.IS_INSTALLED, reason="it needs clang-19, libclc-19 and ptxas")
@pytest.mark.parametrize("is_granted", [True, False])
@pytest.mark.parametrize("card", nvidia_assembly.CARDS, ids=lambda card: card.architecture)
def test_every_probe_assembles_for_a_consumer_card(card, is_granted):
    programs = [probe.program for probe in probes_for(card.target(is_granted))]
    kernels = {own.kernel for program in programs for own in (*program.launches, *program.chains)}
    most = max(nvidia_assembly.usage_of(kernel, card.architecture).local_bytes for kernel in kernels)
    assert 0 < most <= (card.local_memory if is_granted else nvidia_assembly.REPORTED_LOCAL_MEMORY)
    assert (most > nvidia_assembly.REPORTED_LOCAL_MEMORY) == is_granted


@needs_intel_driver
def test_dump_needs_no_device_and_writes_complete_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_MLIR_DEVICE", "no such device")
    ov.save_model(encoder(-1, -1)[0], tmp_path / "model.xml")
    arguments = ["dump", str(tmp_path / "model.xml"), "--patterns", "*", "--precision", "f16", "--target", "xe2"]
    result = CliRunner().invoke(main, [*arguments, "--out", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    assert list((tmp_path / "out").glob("*/2-simplified.mlir"))
    (path,) = (tmp_path / "out").glob("attention*.cl")
    options = path.with_suffix(".options").read_text().strip()
    assert "dpas" in intel_assembly.assemble(path.read_text(), options, "bmg-g21")
    assert CliRunner().invoke(main, [*arguments[:2], "--patterns", "a=Nope", "--out", str(tmp_path)]).exit_code == 2


@pytest.mark.parametrize(("dtype", "is_wide"), [(np.float16, True), (np.float32, False)])
def test_hopper_leaves_room_in_registers_for_keys_that_it_converts(dtype, is_wide):
    model = model_of(sdpa, *[np.zeros((32, 12, 197, 64), dtype)] * 3)
    (op,) = mlir_ops(transform(model, "*", "f16"))
    (launch,) = program_of_op(op, "hopper").launches
    assert ("wgmma" in launch.kernel.variants[0]) == is_wide
    assert (launch.kernel.register_limit is not None) == is_wide


@pytest.mark.parametrize("route", [Route("evaluate", "cpu", "f32")], ids=str, indirect=True)
def test_no_index_depends_on_exact_division(route, monkeypatch):
    """Tiger Lake's division may be 2.5 units in the last place off."""
    family = TARGETS["cpu"]
    inexact = lambda device: family.describe(dataclasses.replace(device, exact_division=False))  # noqa: E731
    monkeypatch.setitem(TARGETS, "cpu", dataclasses.replace(family, describe=inexact))
    monkeypatch.setitem(ARITHMETIC, "arith.divf", lambda _, a, b: f"{a} / {b} * 0.9999998f")
    monkeypatch.setitem(ARITHMETIC, "math.sqrt", lambda _, a: f"sqrt({a}) * 0.9999998f")

    def build(x, y):
        resized = ops.interpolate(x, [32], "nearest", "sizes", None, None, "asymmetric", "floor", axes=[1])
        return [resized, ops.floor(ops.divide(y * np.arange(1, 9, dtype=np.float32), y)), ops.floor(ops.sqrt(y * y))]

    x, y = normal(2, 28), np.float32([3, 7, 49, 1e30, -5, 0, np.inf, 1])
    resized, whole, roots = route.run(model_of(build, x, y), x, y)
    route.check(resized, x[:, (np.arange(32, dtype=np.float32) / (np.float32(32) / np.float32(28))).astype(int)])
    route.check(whole, [1, 2, 3, 4, 5, np.nan, np.nan, 8])
    np.testing.assert_array_equal(roots, [3, 7, 49, np.inf, 5, 0, np.inf, 1])
