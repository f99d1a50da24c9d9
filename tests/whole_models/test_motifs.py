"""Chains of motifs and their near misses are right at the default precision, within f16's range and outside it."""

from dataclasses import replace

import openvino as ov
import pytest

from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.compiler.pipeline import compile_text
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.resident.compile import describe_as_configured
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.route import choose_route
from support.motifs import SCALES, motif_graph
from support.routes import core, launches, needs_cpu_plugin

F16_TOLERANCE, BF16_TOLERANCE = 4e-3, 3.2e-2  # of two motifs: twice that of one op


def seeds(quick, slow, fuzz):
    marks = [[]] * quick + [[pytest.mark.slow]] * (slow - quick) + [[pytest.mark.fuzz]] * (fuzz - slow)
    return [pytest.param(seed, marks=own) for seed, own in enumerate(marks)]


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setenv("OV_MLIR_STRICT", "1")


def check(graph, scale):
    """Returns the compiled model."""
    ours = core().compile_model(graph.model, "GPU", {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"})
    stock = ov.Core().compile_model(graph.model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for own_scale, tolerance in ((1, F16_TOLERANCE), (scale, BF16_TOLERANCE)):
        assert ours.parts[0].spec.f16_range is F16Range.WATCHED, graph.story
        for feed in graph.feeds(own_scale):
            with launches() as seen:
                assert relative_error(ours(feed)[0], stock(feed)[0]) < tolerance, (graph.story, own_scale)
            assert seen
    return ours


@pytest.mark.gpu
@needs_cpu_plugin
@pytest.mark.parametrize("seed", seeds(2, 20, 500))
def test_on_a_matrix_unit(seed, monkeypatch):
    """Its twin builds slowly, so the first graphs are short and static."""
    monkeypatch.setenv("OV_MLIR_TARGET", "nvidia")
    graph = motif_graph(seed, 1, is_dynamic=False) if seed < 5 else motif_graph(seed)
    ours = check(graph, SCALES[1 + seed % 2])
    assert any(launch.kernel.is_narrow for launch in ours.parts[0].runners[0].launches)


@pytest.mark.gpu
@needs_cpu_plugin
@pytest.mark.parametrize("seed", seeds(3, 100, 2000))
def test_on_the_target_that_builds_quickest(seed, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    check(motif_graph(1000 + seed), SCALES[1 + seed % 2])


@pytest.mark.parametrize("seed", seeds(12, 90, 2000))
def test_both_forms_compile_with_the_same_buffers(seed):
    model, target = motif_graph(5000 + seed).model, offline_target(("nvidia", "xe2", "hopper")[seed % 3])
    whole = choose_route(model, read_patterns("*"), "resident").whole
    (spec,) = describe_as_configured(model, whole, {})[1].specs
    forms = (replace(spec, f16_range=form) for form in (F16Range.WATCHED, F16Range.WIDENED))
    watched, widened = (compile_text(form.step.stored.text, step_options(form, target)) for form in forms)
    assert watched.weights == widened.weights
    assert [(x.dtype.bits, x.elements) for x in watched.buffers] == [
        (x.dtype.bits, x.elements) for x in widened.buffers
    ]
    assert any(launch.kernel.notes for launch in watched.launches)
    assert not any(launch.kernel.notes for launch in widened.launches)
