"""A model that ends in data-dependent work is resident up to there."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import model_of, normal
from support.routes import QUICK_RESIDENT, core, launches, needs_cpu_plugin

CORNERS = np.array([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]]], np.float32)
LOGITS = np.array([[[1, 2, 0.5, -3]]], np.float32)
on_the_gpu = pytest.mark.parametrize("route", [pytest.param(QUICK_RESIDENT, marks=[pytest.mark.gpu])], indirect=True)
pytestmark = needs_cpu_plugin


def detector(after=lambda kept: kept):
    corners, logits = (
        ops.parameter(x.shape, np.float32, name=n) for n, x in (("corners", CORNERS), ("logits", LOGITS))
    )
    boxes, scores = corners * np.array(10, np.float32), ops.sigmoid(logits, name="scores")
    limits = [ops.constant(np.array([x])) for x in (np.int64(9), np.float32(0.5), np.float32(0.3))]
    chosen = ops.gather(ops.non_max_suppression(boxes, scores, *limits).output(0), 2, 1, name="chosen")
    model = ov.Model([after(ops.gather(boxes, chosen, 1)), scores, chosen], [corners, logits])
    for port, name in zip(model.outputs, ("boxes", "scores", "chosen"), strict=True):
        port.set_names({name})
    return model


def check(results, logits, chosen):
    np.testing.assert_array_equal(results["chosen"], chosen)
    np.testing.assert_allclose(results["boxes"], 10 * CORNERS[:, chosen], rtol=1e-6)
    np.testing.assert_allclose(results["scores"], 1 / (1 + np.exp(-logits)), rtol=1e-5)


@on_the_gpu
def test_each_way_to_call_a_detector(route):
    compiled = core().compile_model(detector(), "GPU", route.config)
    assert "up to its NonMaxSuppression" in ov_mlir_ext.what_runs(compiled).route_reason
    cases = [(LOGITS, [1, 2]), (LOGITS - 9, []), (-LOGITS, [3, 2])]
    for model in (compiled, core().import_model(compiled.export_model(), "GPU")):
        for logits, chosen in cases:
            with launches() as seen:
                check(model([CORNERS, logits]), logits, chosen)
            assert seen

    queue, found = ov.AsyncInferQueue(compiled, 2), {}
    queue.set_callback(lambda request, n: found.update({n: request.results}))
    for n, (logits, _) in enumerate(cases):
        queue.start_async([CORNERS, logits], n)
    queue.wait_all()
    for n, case in enumerate(cases):
        check(found[n], *case)

    request, boxes = compiled.create_infer_request(), ov.Tensor(ov.Type.f32, [1, 1, 4])
    remote = compiled.get_context().create_tensor(ov.Type.i64, ov.Shape([2]), {})
    request.set_tensor("boxes", boxes)
    request.set_tensor("chosen", remote)
    request.start_async([CORNERS, LOGITS])
    request.wait()
    remote.copy_to(chosen := ov.Tensor(ov.Type.i64, [2]))
    check({"boxes": boxes.data, "chosen": chosen.data, "scores": request.get_tensor("scores").data}, LOGITS, [1, 2])


@on_the_gpu
def test_a_branch_at_the_end(route):
    def build(p):
        branch, doubled = ops.if_op(ops.greater(ops.reduce_sum(p, [0]), np.array(0, np.float32)).output(0)), p + p
        bodies = [model_of(op, x) for op in (ops.abs, ops.negative)]
        branch.set_then_body(bodies[0])
        branch.set_else_body(bodies[1])
        branch.set_input(doubled.output(0), *(body.get_parameters()[0] for body in bodies))
        return branch.set_output(*(body.get_results()[0] for body in bodies))

    x = np.array([3, -1], np.float32)
    session = route.open(model_of(build, x))
    assert [session(y)[0].tolist() for y in (x, -x)] == [[6, 2], [6, -2]]


def test_explain_names_the_tail():
    explanation = ov_mlir_ext.explain(detector(), "*")
    reasons = {node.name: node.reason for node in explanation.nodes}
    assert (explanation.route, reasons["scores"]) == ("resident", None)
    assert reasons["chosen"] == "it is in the model's tail, which starts at a NonMaxSuppression"


def test_a_second_stage_keeps_the_model_inside_the_plugin():
    model = detector(lambda kept: ops.matmul(kept, normal(4, 4), False, False))
    assert ov_mlir_ext.explain(model, "*").route == "plugin"
