"""Each architecture agrees with the CPU plugin, in f32 and at the default precision. This needs the group `optimum`."""

import numpy as np
import openvino as ov
import pytest

import ov_mlir_ext
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.compiler.pipeline import compile_text
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.programs import step_options
from support import architectures
from support.routes import core, launches

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
ALL = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}


@pytest.fixture(autouse=True)
def _strict_on_the_target_that_builds_quickest(monkeypatch):
    pytest.importorskip("optimum.intel")
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")


def results_of(compiled, calls):
    request = compiled.create_infer_request()
    return [request.infer(inputs)[0] for inputs in calls]


@pytest.mark.parametrize("name", architectures.NAMES)
def test_an_architecture(request, name):
    model = core().read_model(architectures.exported(request, name) / "openvino_model.xml")
    calls = architectures.calls(model, name)
    expected = results_of(ov.Core().compile_model(model, "CPU", EXACT), calls)
    for config, tolerance in [(EXACT, 1e-4), ({}, 1e-2)]:
        compiled = core().compile_model(model, "GPU", ALL | config)
        assert ov_mlir_ext.what_runs(compiled).partitions[0].route == "resident"
        with launches() as seen:
            assert max(map(relative_error, results_of(compiled, calls), expected)) < tolerance
        assert seen
    description = compiled.parts[0].spec
    assert description.f16_range == "watched"
    assert compile_text(description.step.stored.text, step_options(description, offline_target("nvidia"))).launches


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe"])
def test_a_mixture_gives_stocks_tokens(request, name):
    import torch
    from optimum.intel import OVModelForCausalLM
    from optimum.intel.openvino import modeling_base

    modeling_base.core.add_extension(ov_mlir_ext.MLIROp)
    folder, prompts, tokens = (
        architectures.exported(request, name),
        torch.from_numpy(np.arange(5, 29).reshape(2, 12)),
        [],
    )
    for device, config in (("CPU", EXACT), ("GPU", EXACT | ALL)):
        model = OVModelForCausalLM.from_pretrained(folder, device=device, ov_config=config)
        options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
        tokens.append([model.generate(prompts, num_beams=beams, **options).tolist() for beams in (1, 3)])
    assert tokens[0] == tokens[1]
    assert ov_mlir_ext.what_runs(model.request.get_compiled_model()).partitions[0].route == "resident"
