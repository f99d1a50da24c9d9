"""What `transform` keeps, logs and refuses."""

import logging

import numpy as np
import openvino.opset13 as ops
import pytest
from openvino._offline_transformations import apply_moc_transformations

import ov_mlir_ext
from support.models import model_of, normal, sdpa, small_attention
from support.routes import EVALUATE, mlir_ops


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
    ov_mlir_ext.transform(model_of(lambda a, b: [sdpa(a, a, a), sdpa(b, b, b)], normal(1, 2, 8), normal(1, 2, 600)))
    assert "matched 'sdpa'" in caplog.text
    assert "stays native: its head size, 600" in caplog.text


def test_a_wrong_precision_is_named():
    with pytest.raises(ov_mlir_ext.ConfigError, match="'fp8'"):
        ov_mlir_ext.transform(small_attention(dtype=np.float16)[0], precision="fp8")


@pytest.mark.parametrize("route", [EVALUATE], indirect=True)
def test_an_angle_that_an_exporter_wrote_out_is_zero_at_the_origin(route):
    def build(y, x):
        zero, half_turn, angle = np.float32(0), np.float32(np.pi), ops.atan(ops.divide(y, x))
        turned = ops.select(ops.greater(y, zero), ops.add(angle, half_turn), ops.subtract(angle, half_turn))
        return ops.select(ops.less(x, zero), turned, angle)

    y, x = np.float32([[0, 1, -2, 3, 0], [0, -1, -1, 0, 2]])
    route.check(route.run(model_of(build, y, x), y, x)[0], np.arctan2(y, x))
