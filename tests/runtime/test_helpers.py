"""Building in helper processes, as on NVIDIA's driver. Here the default device plays that part."""

from unittest import mock

import numpy as np
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.engine import head_start, self_check
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.program import features
from ov_mlir_ext.runtime import builders, device, helpers
from ov_mlir_ext.runtime.discovery import is_pocl
from support.models import model_of, normal
from support.routes import on_the_gpu


@pytest.fixture
def own(monkeypatch):
    if is_pocl(default_device().queue.device):
        pytest.skip("PoCL builds through its own cache")
    monkeypatch.setattr(helpers, "_SECONDS_OF_REST", 2)
    return helpers.Helpers(default_device().queue.device)


@pytest.mark.gpu
def test_a_source_that_fails_or_finds_no_helper_is_left_to_the_caller(own):
    assert own.binary("__kernel void right() {}", "", most=0) == b""
    assert own.binary("wrong", "", most=4) == b""
    assert own.binary("__kernel void right() {}", "", most=4)
    assert own.count == 1


@on_the_gpu
def test_kernels_that_are_built_while_the_others_are_scheduled_are_those_that_run(route, own, monkeypatch, tmp_path):
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    for module in (builders, device):
        monkeypatch.setattr(module, "builds_in_turn", lambda _: True)
        monkeypatch.setattr(module, "helpers_of", lambda _: own)
    monkeypatch.setattr(device, "in_batches", lambda kernels, _: [[kernel] for kernel in kernels])
    monkeypatch.setattr(builders, "thread_count", lambda: 2)
    monkeypatch.setattr(builders, "_BYTES_A_HELPER", 1)
    monkeypatch.setattr(head_start, "_LINES_A_KERNEL", 1)
    x, weights = normal(3, 17), [normal(n, n + 2) / n for n in range(17, 29, 2)]

    def build(value):
        for matrix in weights:
            value = ops.tanh(ops.matmul(value, matrix, False, False))
        return value

    with mock.patch.object(own, "start", wraps=own.start) as start:
        (actual,) = route.run(model_of(build, x), x)
    for matrix in weights:
        x = np.tanh(x @ matrix)
    route.check(actual, x)
    early, wanted = ({call.args[:2] for call in start.call_args_list if len(call.args) == n} for n in (2, 3))
    assert len(early) >= 5
    assert early <= wanted


@on_the_gpu
def test_a_child_compiles_the_probes_of_a_head_start(route, monkeypatch, tmp_path):
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(device.Device, "expect_builds", lambda *_: True)
    pipeline.compile_cached.cache_clear()
    own = head_start._HeadStart({"text": None}, default_device(), target := self_check.likely_target(default_device()))
    with mock.patch.object(pipeline, "compile_text", side_effect=AssertionError):
        assert own.begins("text")
        own._checks[0].result()
    own.stop()
    assert not self_check.unchecked(default_device(), target, [features.BASICS])
    assert not self_check.setbacks_of(default_device())
