"""Every variant is right, tuning keeps the fastest right one, and later compilations use it.

Times are stood in for, where a test's outcome would depend on them.
"""

import dataclasses
import json
import logging
import math
import uuid
from functools import reduce

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from click.testing import CliRunner

from ov_mlir_ext import ConfigError, transform
from ov_mlir_ext.base import disk_cache
from ov_mlir_ext.cli import main
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.tuning import partitions
from ov_mlir_ext.tuning.trial import Trial
from support.models import model_of, normal, small_attention, softmax
from support.routes import EVALUATE, HOSTS, core, launches, layers_in, mlir_ops, needs_cpu_plugin, on_both_hosts

ON = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*", "INFERENCE_PRECISION_HINT": "f32"}
X, Y = normal(70, 40), normal(40, 72, seed=1)


@pytest.fixture(autouse=True)
def _own_records(monkeypatch):
    """In a folder for each test, so that the tests still share their builds."""
    monkeypatch.setattr(disk_cache, "TUNINGS", f"tunings-{uuid.uuid4()}")


@pytest.fixture
def no_comparison(monkeypatch):
    monkeypatch.setattr(partitions, "_decide", lambda *_: tuning_records.Verdict(1, 2))


@pytest.fixture
def later_is_faster(monkeypatch):
    """The kernels that have been timed, by variant."""
    made, timed, make = {}, {}, pipeline._kernel

    def numbered(request, target):
        made[(own := make(request, target)).kernel] = request.variant
        return own

    def milliseconds(_, launch):
        timed[made[launch.kernel]] = launch.kernel
        return 1 / (1 + made[launch.kernel])

    monkeypatch.setattr(pipeline, "_kernel", numbered)
    monkeypatch.setattr(Trial, "milliseconds", milliseconds)
    return timed


def tune(folder, model, *flags):
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    result = CliRunner().invoke(main, ["tune", str(folder / "model.xml"), "--precision", "f32", *map(str, flags)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


def device_flag(host):
    return ["--device", "GPU" if host == "GPU" else default_device().label]


def kernels_used(monkeypatch, model, host, config):
    """By a new compilation, whose result is checked."""
    used, tuned = [], tuning_records.tuned_program

    def spy(*arguments):
        program = tuned(*arguments)
        used.extend(launch.kernel for launch in program.launches)
        return program

    for module in ("gpu_plugin.lower", "engine.programs"):
        monkeypatch.setattr(f"ov_mlir_ext.{module}.tuned_program", spy)
    compiled = core().compile_model(model, host, ON | config)
    with launches() as seen:
        EVALUATE.check(compiled([X, Y])[0], X.astype(np.float64) @ Y)
    assert seen or layers_in(compiled)
    return set(used)


def matmul(dynamic=False):
    def build(x, y):
        x.output(0).set_names({"x"}), y.output(0).set_names({"y"})
        return ops.matmul(x, y, False, False)

    model = model_of(build, X, Y)
    model.reshape({"x": [-1 if dynamic else 70, 40]})
    return model


@pytest.mark.usefixtures("no_comparison")
@on_both_hosts
def test_the_fastest_variant_is_stored_and_used(host, later_is_faster, monkeypatch):
    assert kernels_used(monkeypatch, matmul(), host, {"MLIR_TUNE": True}) == {later_is_faster[max(later_is_faster)]}
    best, count = later_is_faster[max(later_is_faster)], len(later_is_faster)
    later_is_faster.clear()
    assert kernels_used(monkeypatch, matmul(), host, {"MLIR_TUNE": "on"}) == {best}
    assert kernels_used(monkeypatch, matmul(), host, {}) == {best}
    assert count > 1
    assert not later_is_faster
    monkeypatch.setattr(default_device(), "identity", "another driver")
    assert kernels_used(monkeypatch, matmul(), host, {}) != {best}


@needs_cpu_plugin
@pytest.mark.usefixtures("no_comparison", "later_is_faster")
@pytest.mark.parametrize(("body", "cause"), [("", "its result differs"), ("no_such_name;\n", "no_such_name")])
def test_a_wrong_variant_is_rejected_however_fast(body, cause, tmp_path, monkeypatch, caplog):
    sound = pipeline._kernel

    def damaged(request, target):
        own = sound(request, target)
        return own._replace(kernel=dataclasses.replace(own.kernel, body=body)) if request.variant == 2 else own

    monkeypatch.setattr(pipeline, "_kernel", damaged)
    (found,) = tune(tmp_path, matmul(), "--patterns", "*", *device_flag("CPU"), "--json", "-")["kernels"]
    assert (found["tried"], found["rejected"], found["best_ms"]) == (3, 1, 0.5)
    assert cause in caplog.text


@needs_cpu_plugin
@pytest.mark.usefixtures("no_comparison")
def test_a_second_run_goes_on_where_the_budget_ended(tmp_path, later_is_faster):
    flags = ["--patterns", "*", *device_flag("CPU")]
    assert "the time ran out: run it again" in tune(tmp_path, matmul(), *flags, "--seconds", 0)
    assert list(later_is_faster) == [0]
    assert tune(tmp_path, matmul(), *flags, "--json", "-")["finished"]
    later_is_faster.clear()
    assert "3 of 3" in tune(tmp_path, matmul(), *flags)
    assert list(later_is_faster) == [0]
    tune(tmp_path, matmul(), *flags, "--afresh")
    assert sorted(later_is_faster) == [0, 1, 2]


@needs_cpu_plugin
@pytest.mark.usefixtures("no_comparison")
def test_a_dynamic_model_is_tuned_at_given_inputs(tmp_path, later_is_faster, monkeypatch, caplog):
    kernels_used(monkeypatch, matmul(True), "CPU", {"MLIR_TUNE": True})
    assert "MLIR_TUNE needs static shapes" in caplog.text
    np.savez(tmp_path / "inputs.npz", x=X, y=Y)
    tune(tmp_path, matmul(True), "--patterns", "*", *device_flag("CPU"), "--inputs", tmp_path / "inputs.npz")
    assert later_is_faster[2] in kernels_used(monkeypatch, matmul(True), "CPU", {"MLIR_DEVICE": default_device().label})
    result = CliRunner().invoke(main, ["tune", str(tmp_path / "model.xml")])
    assert (result.exit_code, "--inputs" in result.output) == (2, True)


@on_both_hosts
@pytest.mark.plugin_route
@pytest.mark.parametrize(
    ("verdict", "is_native"),
    [
        (tuning_records.Verdict(2, 1), True),
        (tuning_records.Verdict(1, 1), False),
        (tuning_records.Verdict(2, 1, "it is wrong"), False),
    ],
)
def test_what_is_faster_native_stays_native(host, verdict, is_native, monkeypatch, caplog):
    verdicts = iter([verdict, tuning_records.Verdict(1, 2)])
    monkeypatch.setattr(partitions, "_decide", lambda *_: next(verdicts))
    monkeypatch.setattr(Trial, "ratio", lambda *_: (1, None))
    monkeypatch.setattr(Device, "try_to_build", lambda *_, **__: None)
    model = model_of(lambda x: ops.negative(ops.relu(ops.abs(x))), X)
    config = ON | {"MLIR_PATTERNS": "longer=Abs,Relu;shorter=Negative"}
    core().compile_model(model, host, config | {"MLIR_TUNE": True})
    with caplog.at_level(logging.INFO, "ov_mlir_ext"):
        compiled = core().compile_model(model, host, config)
    with launches() as seen:
        EVALUATE.check(compiled(X)[0], -np.abs(X))
    assert len(seen or layers_in(compiled)) == 2 - is_native
    assert ("faster" in caplog.text) == is_native


@pytest.mark.gpu
@pytest.mark.parametrize(("ours", "stocks"), [(2, 1), (1, 2)])
def test_a_resident_model_competes_whole_unless_that_route_is_asked_for(ours, stocks, monkeypatch):
    monkeypatch.setattr(partitions, "_decide", lambda *_: tuning_records.Verdict(ours, stocks))
    monkeypatch.setattr(Trial, "ratio", lambda *_: (1, None))
    model = model_of(lambda x: ops.negative(ops.abs(x)), X)
    for config, is_ours in [
        ({"MLIR_TUNE": True}, ours < stocks),
        ({}, ours < stocks),
        ({"MLIR_ROUTE": "resident"}, True),
    ]:
        compiled = core().compile_model(model, "GPU", ON | config)
        with launches() as seen:
            EVALUATE.check(compiled(X)[0], -np.abs(X))
        assert (bool(seen), layers_in(compiled)) == (is_ours, [])


def short_kernels():
    """A model of many dependent kernels, and its result for X."""
    model = model_of(lambda x: reduce(lambda y, n: ops.softmax(y, n % 2), range(8), x), X)
    return model, reduce(lambda y, n: softmax(y, n % 2), range(8), X.astype(np.float64))


@pytest.mark.gpu
@pytest.mark.parametrize(("singly", "chained"), [(2, 1), (1, 2)])
def test_chains_are_used_where_they_are_faster(singly, chained, monkeypatch):
    monkeypatch.delenv("OV_MLIR_CHAINS")
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    monkeypatch.setattr(partitions, "_decide", lambda *_: tuning_records.Verdict(singly, chained))
    monkeypatch.setattr(Trial, "ratio", lambda *_: (1, None))
    model, expected = short_kernels()
    for config, is_chained in [({}, False), ({"MLIR_TUNE": True}, chained < singly), ({}, chained < singly)]:
        compiled = core().compile_model(model, "GPU", ON | config | {"MLIR_ROUTE": "resident"})
        with launches() as seen:
            EVALUATE.check(compiled(X)[0], expected)
        assert (seen[0][1], len(seen) > 1) == (("chain", False) if is_chained else ("rows", True))


@pytest.mark.gpu
@pytest.mark.slow
def test_chains_are_really_timed(tmp_path, monkeypatch):
    monkeypatch.delenv("OV_MLIR_CHAINS")
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    found = tune(tmp_path, short_kernels()[0], *device_flag("GPU"), "--patterns", "*", "--seconds", 600, "--json", "-")
    chains = found["chains"]
    assert chains["chained_ms"] > 0 < chains["single_ms"]
    assert (chains["are_used"], chains["note"]) == (chains["chained_ms"] < 0.98 * chains["single_ms"], "")


@pytest.mark.parametrize("host", [HOSTS[0], pytest.param("GPU", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_a_real_contest_times_both_sides(host, tmp_path):
    found = tune(tmp_path, small_attention()[0], *device_flag(host), "--seconds", 600, "--json", "-")
    (kernel,), (partition,) = found["kernels"], found["partitions"]
    assert (kernel["tried"], kernel["rejected"]) == (kernel["candidates"], 0)
    assert 0 < kernel["best_ms"] <= kernel["default_ms"] < math.inf
    assert partition["mlir_ms"] > 0 < partition["native_ms"]


@needs_cpu_plugin
@pytest.mark.parametrize("config", [{"MLIR_TUNE": "maybe"}, {"MLIR_TUNE": True, "MLIR_TUNE_SECONDS": "-1"}], ids=str)
def test_bad_settings(config):
    with pytest.raises(ConfigError, match="MLIR_TUNE"):
        core().compile_model(matmul(), "CPU", ON | config)


@needs_cpu_plugin
def test_an_upgrade_keeps_the_tuning_of_kernels_that_it_leaves_alone(later_is_faster, monkeypatch):
    monkeypatch.setattr(partitions, "_decide", lambda *_: tuning_records.Verdict(1, 2))
    (best,) = kernels_used(monkeypatch, matmul(), "CPU", {"MLIR_TUNE": True})
    (op,) = mlir_ops(transform(matmul(), "*", "f32"))
    options = step_options(op.hosted_spec(), target_for(default_device()))
    monkeypatch.setattr(disk_cache, "_release", lambda: b"the next release")
    assert kernels_used(monkeypatch, matmul(), "CPU", {}) == {best} != {later_is_faster[0]}
    assert tuning_records.verdict_on(default_device(), "CPU", op.function, options) == tuning_records.Verdict(1, 2)

    def changed(request, target):
        own = unchanged(request, target)
        return own._replace(kernel=dataclasses.replace(own.kernel, body=f"// changed\n{own.kernel.body}"))

    unchanged = pipeline._kernel
    monkeypatch.setattr(pipeline, "_kernel", changed)
    monkeypatch.setattr(pipeline, "compile_cached", pipeline.compile_text)
    (used,) = kernels_used(monkeypatch, matmul(), "CPU", {})
    assert used.body.endswith(later_is_faster[0].body)
    assert tuning_records.verdict_on(default_device(), "CPU", op.function, options) is None
