"""Each way to pad a MaxPool and round its size, against OpenVINO's reference implementation."""

import numpy as np
import openvino as ov
import openvino.opset14 as ops
import pytest

import ov_mlir_ext
from support.models import model_of, normal
from support.routes import EVALUATE

POOLS = {
    "ceil": lambda x: ops.max_pool(x, [3], [1], [1], [0], [4], "ceil"),
    "ceil_torch": lambda x: ops.max_pool(x, [2], [1], [1], [1], [2], "ceil_torch"),
    "same_upper": lambda x: ops.max_pool(x, [2], [1], [0], [0], [4], auto_pad="same_upper"),
    "same_lower": lambda x: ops.max_pool(x, [3], [2], [0], [0], [2], auto_pad="same_lower"),
    "valid": lambda x: ops.max_pool(x, [2], [1], [1], [1], [3], auto_pad="valid"),
    "first version": lambda x: ov.opset1.max_pool(x, [2], [1], [0], [3]),
}


@pytest.mark.parametrize("name", POOLS)
def test_every_length(name):
    def model_for(x, **options):
        return model_of(lambda node: POOLS[name](node).output(0), x, **options)

    session = EVALUATE.open(model_for(normal(2, 3, 9), dynamic=[2]))
    for length in range(4, 11):
        x, expected = normal(2, 3, length) - 5, ov.TensorVector([ov.Tensor(ov.Type.f32, [0])])
        model_for(x).evaluate(expected, [ov.Tensor(x)])
        np.testing.assert_array_equal(session(x)[0], expected[0].data, strict=True)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: POOLS["ceil"](x).output(1), "another node reads its indices"),
        (lambda x: ops.max_pool(x, [2], [1], [0], [0], [1], "ceil", "valid").output(0), "its padding is automatic"),
    ],
)
def test_what_stays_native(build, reason):
    (node,) = ov_mlir_ext.explain(model_of(build, normal(2, 3, 8)), "*").nodes
    assert reason in node.reason
