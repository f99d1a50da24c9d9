import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ov_mlir_ext import transform
from ov_mlir_ext.cli import main
from ov_mlir_ext.compiler.targets import TARGETS
from ov_mlir_ext.conformance import run
from ov_mlir_ext.conformance.cases import CASES
from ov_mlir_ext.conformance.coverage import coverage_page
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.op.mlir_op import mlir_ops
from support.programs import program_of_op
from support.routes import RESIDENT, core, launches, needs_cpu_plugin, skip_if_the_plugin_cannot_hold_the_ports

QUICK = list(run.variants(quick=True))


def rows(variants):
    """It is the CPU plugin that registers the internal RMS op."""
    return [pytest.param(v, id=str(v), marks=[needs_cpu_plugin] * (v.case.op == "RMS")) for v in variants]


def passes_through_evaluate(variant):
    with launches() as seen:
        assert run.failure_of(variant) is None
    assert seen


@pytest.mark.parametrize("variant", rows(QUICK))
def test_each_case(variant):
    passes_through_evaluate(variant)


@pytest.mark.slow
@pytest.mark.parametrize("variant", rows(run.variants()))
def test_each_case_in_each_type(variant):
    passes_through_evaluate(variant)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("variant", rows(v for v in QUICK if v.type in ("f32", "i8", "u8", "i32", "i64", "boolean")))
def test_each_case_inside_the_plugin(variant):
    def inside_the_plugin(model, inputs):
        skip_if_the_plugin_cannot_hold_the_ports(model)
        config = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*", "INFERENCE_PRECISION_HINT": "f32", "PERF_COUNT": True}
        request = core().compile_model(model, "GPU", config).create_infer_request()
        request.infer(list(inputs))
        assert any(info.exec_type.startswith("mlir_") for info in request.get_profiling_info())
        return request.output_tensors

    assert run.failure_of(variant, inside_the_plugin) is None


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("variant", rows(QUICK))
def test_each_case_as_a_resident_model(variant):
    def resident(model, inputs):
        request = core().compile_model(model, "GPU", RESIDENT.config).create_infer_request()
        with launches() as seen:
            request.infer(list(inputs))
        assert seen
        return request.output_tensors

    assert run.failure_of(variant, resident) is None


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_each_case_compiles_for_each_target(target):
    def compile_and_evaluate(model, inputs):
        for op in mlir_ops(transform(model, "*")):
            assert program_of_op(op, target).launches
        return run.evaluate(model, inputs)

    cases = (variant for variant in QUICK if variant.case.op != "RMS")
    assert not {str(v): failure for v in cases if (failure := run.failure_of(v, compile_and_evaluate))}


@needs_cpu_plugin
def test_the_command_in_a_process_of_its_own():
    """There, no other Core keeps the internal op's code loaded."""
    command = [
        sys.executable,
        "-c",
        "from ov_mlir_ext.cli import main; main()",
        "conformance",
        "--op",
        "RMS",
        "--quick",
    ]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == "2 of 2 cases pass\n"


def test_every_registered_op_has_a_case():
    assert {case.op for case in CASES} == {name for name, entry in REGISTRY.items() if not entry.has_pools}


def test_the_coverage_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "coverage.md").read_text() == coverage_page()


def test_the_command_writes_json_and_fails_on_a_wrong_result(tmp_path, monkeypatch):
    arguments = ["conformance", "--op", "abs", "--quick", "--json", str(tmp_path / "result.json")]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert [row["passed"] for row in json.loads((tmp_path / "result.json").read_text())["results"]] == [True, True]
    monkeypatch.setattr(run, "CASES", [dataclasses.replace(CASES[0], reference=lambda x: x)])
    assert CliRunner().invoke(main, arguments).exit_code == 1
    assert "relative error" in json.loads((tmp_path / "result.json").read_text())["results"][0]["failure"]
