"""Each way to schedule a kernel gives the right result, also those that only tuning would pick."""

import dataclasses

import numpy as np
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.schedules.units import warp_groups
from ov_mlir_ext.compiler.targets import TARGETS, hopper
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.op.devices import default_device
from support.models import attention, model_of, normal, sdpa
from support.routes import EDGE_CASES, Route, core

HOPPER = Route("evaluate", "hopper", "f16")
on_hopper = pytest.mark.parametrize("route", [pytest.param(HOPPER, marks=pytest.mark.gpu)], indirect=True, ids=str)


def halves(*shapes):
    return [normal(*shape, seed=n).astype(np.float16) for n, shape in enumerate(shapes)]


def product(rows, transposes=(False, True)):
    x, y, bias = halves((rows, 328), (328, 200), (200,))
    given = [np.ascontiguousarray(a.T) if flips else a for a, flips in zip((x, y), transposes, strict=True)]
    model = model_of(lambda a, b, c: ops.matmul(a, b, *transposes) + c, *given, bias)
    return model, [*given, bias], x.astype(np.float64) @ y + bias


def attends(head, causal=False):
    arrays = halves(*[(1, 2, 300, head)] * 3)
    return model_of(lambda *x: sdpa(*x, causal=causal), *arrays), arrays, attention(*arrays, causal=causal)


def softmax():
    x = normal(9, 1000)
    weights = np.exp(x.astype(np.float64))
    return model_of(lambda a: ops.softmax(a, 1), x), [x], weights / weights.sum(1, keepdims=True)


CASES = {
    "product": lambda: product(264),
    "transposed product": lambda: product(264, (True, False)),
    "few rows": lambda: product(3),
    "attention": lambda: attends(64),
    "causal attention": lambda: attends(128, causal=True),
    "attention in blocks of 16": lambda: attends(80),
    "attention in blocks of 32": lambda: attends(96),
    "softmax": softmax,
    "map": lambda: (model_of(ops.negative, x := normal(77, 130)), [x], -x),
}


def check_variants(route, name, monkeypatch, tmp_path, only_the_first_with=None):
    (model, arrays, expected), make, labels = CASES[name](), pipeline._kernel, []
    self_check.target_for(default_device())

    def run(variant):
        def forced(request, target):
            labels[:] = make(request, target)[0].variants
            return make(dataclasses.replace(request, variant=variant), target)

        monkeypatch.setattr(pipeline, "_kernel", forced)
        monkeypatch.setenv("OV_MLIR_DUMP_DIR", str(tmp_path))  # which bypasses the cache of programs
        route.check(route.run(model, *arrays)[0], expected)

    run(0)
    assert len(labels) > 1
    others = [n for n, label in enumerate(labels) if (only_the_first_with or "") in label]
    for variant in others[:1] if only_the_first_with else others[1:]:
        run(variant)
    assert others


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "route",
    [
        Route("evaluate", "cpu", "f32"),
        pytest.param(Route("evaluate", "portable", "f32"), marks=pytest.mark.gpu),
        pytest.param(HOPPER, marks=pytest.mark.gpu),  # it has nvidia's too
    ],
    indirect=True,
    ids=str,
)
def test_every_variant(route, name, monkeypatch, tmp_path):
    if route.target == "cpu" and not (
        default_device().info.is_cpu and name.startswith(("att", "causal", "prod", "tr"))
    ):
        pytest.skip("the cpu target is for CPUs, and has variants only where it multiplies tiles")
    check_variants(route, name, monkeypatch, tmp_path)


@on_hopper
@pytest.mark.parametrize("name", [pytest.param("product", marks=pytest.mark.slow), "attention in blocks of 32"])
def test_wgmma(route, name, monkeypatch, tmp_path):
    check_variants(route, name, monkeypatch, tmp_path, only_the_first_with="wgmma")


@pytest.mark.slow
@on_hopper
@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases_on_wgmma_alone(route, name, monkeypatch):
    """Left to choose, most of these would take the narrower instruction."""
    own = hopper.hopper(default_device().info)
    wide = dataclasses.replace(own.matrix_tilings, attention=hopper._ATTENTION, contraction=hopper._CONTRACTION)
    target = dataclasses.replace(own, matrix_tilings=wide)
    monkeypatch.setitem(TARGETS, "hopper", dataclasses.replace(TARGETS["hopper"], describe=lambda _: target))
    assert self_check.target_for(default_device()).matrix_tilings is target.matrix_tilings
    route.check_edge_case(name)


@pytest.mark.slow
@on_hopper
def test_a_wrong_product_costs_only_wgmma(route, monkeypatch, tmp_path, caplog):
    issue = warp_groups.WarpGroups._issue
    monkeypatch.setattr(warp_groups.WarpGroups, "_issue", lambda *given: [issue(*given) for _ in range(2)])
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    caches = (pipeline._kernel, pipeline.compile_cached)
    try:
        [own.cache_clear() for own in caches]
        nvidia = TARGETS["nvidia"].describe(default_device().info)
        assert self_check.target_for(default_device()).matrix_tilings == nvidia.matrix_tilings
        assert "do without f16 MatMul on wgmma" in caplog.text
    finally:
        [own.cache_clear() for own in caches]


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("plugin", "hopper", "f16")], indirect=True, ids=str)
def test_wgmma_inside_the_plugin(route, monkeypatch, tmp_path):
    x, y = normal(264, 328), normal(328, 200, seed=1)
    monkeypatch.setitem(CASES, "f32 ports", lambda: (model_of(lambda a: ops.matmul(a, y, False, False), x), [x], x @ y))
    check_variants(route, "f32 ports", monkeypatch, tmp_path, only_the_first_with="wgmma")


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("plugin", "hopper", "f16")], indirect=True, ids=str)
def test_an_exported_model_keeps_the_register_limit(route):
    if default_device().info.nvidia_capability != (9, 0):
        pytest.skip("this needs a Hopper card")
    arrays = [normal(2, 66, 512, 64, seed=n) for n in range(3)]
    stored = route.open(model_of(sdpa, *arrays)).request.get_compiled_model().export_model()
    assert b".maxnreg 128" in stored.getvalue()
    route.check(core().import_model(stored, "GPU")(arrays)[0], attention(*arrays))
