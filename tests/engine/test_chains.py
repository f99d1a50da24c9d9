"""Chains give the results of single launches, on a device that runs only two work-groups at a time."""

import logging
from functools import reduce

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.compiler.targets import generic
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.launching import arenas
from ov_mlir_ext.program.chains import ChainKernel
from support.custom_op import Twice
from support.language import Conversation, tiny_llama
from support.models import model_of, normal
from support.routes import EVALUATE, Route, core, launches, needs_sub_groups

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
ON = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}
X, STEPS = normal(1, 64), 12
WEIGHTS = [normal(64, 64, seed=n) / 8 for n in range(STEPS)]


@pytest.fixture(autouse=True)
def _chained(monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", "1")


def layers(x):
    for weights in WEIGHTS:
        x = ops.matmul(x, weights, False, True) + x
    return x


def expected(x):
    x = x.astype(np.float64)
    for weights in WEIGHTS:
        x = x @ weights.T + x
    return x


@pytest.mark.parametrize(
    ("route", "weights"),
    [
        pytest.param(Route("resident", "cpu", "f32"), ("f16",), marks=GPU),
        pytest.param(Route("resident", "nvidia", "f16"), ("f16",), marks=[GPU, SLOW]),
        pytest.param(Route("resident", "hopper", "f16"), ("u4", 32), marks=[GPU, SLOW]),
        pytest.param(Route("resident", "portable", "f32"), ("u8",), marks=[GPU, SLOW]),
    ],
    ids=str,
    indirect=["route"],
)
def test_a_step_of_decoding_is_one_launch(route, weights):
    model, exact = tiny_llama(*weights)
    session = route.open(model, "*")
    for padding in ([0], [0, 2, 1]):
        conversation = Conversation(session, exact, padding)
        conversation.add(70)
        assert "chain" not in session.kernels
        for beams in (None, [0] * len(padding), None):
            conversation.add(1, beams)
        assert session.kernels == ["chain"]


@pytest.mark.parametrize(
    "route",
    [
        EVALUATE,
        pytest.param(Route("evaluate", "nvidia", "f16"), marks=GPU),
        pytest.param(Route("evaluate", "xe2", "f16"), marks=[GPU, SLOW, needs_sub_groups]),
    ],
    ids=str,
    indirect=True,
)
def test_each_call_starts_afresh(route):
    session = route.open(model_of(layers, X), "*")
    for x in (X, normal(1, 64, seed=1), X):
        route.check(session(x)[0], expected(x))
    assert session.kernels == ["chain"]


@GPU
@SLOW
@pytest.mark.parametrize("route", [Route("evaluate", "hopper", "f16")], ids=str, indirect=True)
def test_large_tiles_have_a_compute_unit_alone(route):
    x, weights = normal(70, 768), [normal(768, 768, seed=n) / 28 for n in range(6)]
    model = model_of(lambda p: reduce(lambda y, w: ops.tanh(ops.matmul(y, w, False, True)), weights, p), x)
    session = route.open(model, "*")
    for _ in range(2):  # the first call also narrows the weights
        route.check(session(x)[0], reduce(lambda y, w: np.tanh(y @ w.T), weights, x.astype(np.float64)))
    assert session.kernels == ["chain"]


@GPU
@SLOW
@pytest.mark.parametrize("route", [Route("resident", "nvidia", "f16")], ids=str, indirect=True)
@pytest.mark.parametrize("has_norm", [False, True])
def test_a_phase_with_more_weights_than_its_registers_hold(route, has_norm):
    x, weights = (
        normal(1, 96),
        [normal(*shape, seed=n) / shape[1] ** 0.5 for n in range(3) for shape in ((6400, 96), (96, 6400))],
    )

    def layer(y, w):
        normed = ops.mvn(y, np.array([1]), True, 1e-5, "inside_sqrt") if has_norm else y
        return ops.matmul(normed, ops.convert(ops.constant(w.astype(np.float16)), np.float32), False, True)

    def reference(y, w):
        return ((y - y.mean()) / np.sqrt(y.var() + 1e-5) if has_norm else y) @ w.astype(np.float16).T

    session = route.open(model_of(lambda p: reduce(layer, weights, p), x), "*")
    route.check(session(x)[0], reduce(reference, weights, x.astype(np.float64)))
    assert session.kernels == ["chain"]


def test_a_chain_is_cut_where_its_buffers_run_out(monkeypatch):
    monkeypatch.setattr(arenas, "MOST_BUFFERS", 6)
    parameters = [ops.parameter([1, 64], np.float32) for _ in WEIGHTS]
    y, sums = parameters[0], X.astype(np.float64)
    for n, (parameter, weights) in enumerate(zip(parameters, WEIGHTS, strict=True)):
        y, sums = ops.matmul(y, weights, False, True) + parameter, sums @ weights.T + X + n
    session = EVALUATE.open(ov.Model([y], parameters), "*")
    for _ in range(2):  # the first call also packs the weights
        EVALUATE.check(session(*(X + n for n in range(STEPS)))[0], sums)
    assert set(session.kernels) == {"chain"}
    assert 2 < len(session.kernels) < STEPS


@GPU
def test_a_profile_has_a_line_for_each_phase(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    config = ON | {"PERF_COUNT": True, "INFERENCE_PRECISION_HINT": "f32"}
    request = core().compile_model(model_of(layers, X), "GPU", config).create_infer_request()
    with launches() as seen:
        EVALUATE.check(request.infer([X])[0], expected(X))
    assert [name for _, name in seen] == ["chain"] * STEPS
    lines = request.get_profiling_info()
    assert len({line.node_name for line in lines}) == STEPS
    assert all("_contraction__" in line.exec_type for line in lines)


@pytest.fixture
def impatient(monkeypatch):
    """Each wait is given up at once."""
    monkeypatch.setattr(generic, "most_polls", lambda _: 0)
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")


def test_a_call_whose_chain_gives_up_is_repeated_singly(impatient, monkeypatch, caplog):
    monkeypatch.setattr(self_check, "require", lambda *_: None)
    monkeypatch.setattr(self_check, "_known", lambda *_: {})
    session = EVALUATE.open(model_of(layers, X), "*")
    with caplog.at_level(logging.WARNING):
        EVALUATE.check(session(X)[0], expected(X))
        assert session.kernels[-STEPS - 1 :] == ["chain", *["contraction"] * STEPS]
        EVALUATE.check(session(2 * X)[0], expected(2 * X))
        assert session.kernels == ["contraction"] * STEPS
    assert caplog.text.count("launches them singly") == 1


def test_a_device_whose_chains_fail_the_self_check_keeps_its_target(impatient, monkeypatch, caplog):
    monkeypatch.setattr(self_check, "_verdicts", {})
    with caplog.at_level(logging.WARNING):
        session = EVALUATE.open(model_of(layers, X), "*")
        EVALUATE.check(session(X)[0], expected(X))
    assert "chain" not in session.kernels[-STEPS:]
    assert "do without chains of kernels" in caplog.text


@GPU
def test_a_phase_watches_the_range_of_f16(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")
    rows = np.repeat(X, 8, 0)
    compiled = core().compile_model(model_of(layers, rows), "GPU", ON)
    assert compiled.parts[0].spec.f16_range == "watched"
    with launches() as seen:
        for scale, tolerance in ((1, 4e-3), (1e4, 3e-2)):
            EVALUATE.check(compiled([rows * scale])[0], expected(rows * scale), tolerance)
    assert compiled.parts[0].spec.f16_range == "widened"
    assert seen[-1][1] == "chain"


def test_a_chain_that_does_not_build_costs_only_itself(monkeypatch, caplog):
    monkeypatch.setattr(self_check, "require", lambda *_: None)
    monkeypatch.setattr(self_check, "_known", lambda *_: {})
    monkeypatch.setattr(ChainKernel, "source", "this is no OpenCL C")
    session = EVALUATE.open(model_of(lambda x: ops.negative(layers(x)), X), "*")
    EVALUATE.check(session(X)[0], -expected(X))
    assert session.kernels[-STEPS:] == ["contraction"] * STEPS
    assert "launches its kernels singly" in caplog.text


@GPU
def test_a_chained_model_is_exported_and_serves_several_requests(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    config = ON | {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core().import_model(core().compile_model(model_of(layers, X), "GPU", config).export_model(), "GPU", ON)
    requests = [compiled.create_infer_request() for _ in range(3)]
    with launches() as seen:
        for n, request in enumerate(requests):
            request.start_async([X + n])
        for n, request in enumerate(requests):
            request.wait()
            EVALUATE.check(request.get_output_tensor().data, expected(X + n))
    assert [name for _, name in seen] == ["chain"] * 3


@GPU
@pytest.mark.parametrize("route", [Route("resident", "cpu", "f32")], ids=str, indirect=True)
def test_each_step_of_the_device_is_a_chain(route):
    session = route.open(model_of(lambda x: layers(Twice([layers(x).output(0)])), X))
    route.check(session(X)[0], expected(2 * expected(X)))
    assert session.kernels == ["chain", "chain"]
