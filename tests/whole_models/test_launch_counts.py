"""How many kernels a step of decoding takes in real exports, so that a lost fusion fails a test. It needs no device."""

import re
import sys
from pathlib import Path

import pytest

from ov_mlir_ext.compiler.ir.kernels import Attention
from ov_mlir_ext.compiler.pipeline import compile_text, run_passes
from ov_mlir_ext.compiler.read import read, simplify
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.program.states import dropped_of
from ov_mlir_ext.resident.describe import describe
from ov_mlir_ext.rewrite.route import RoutedModel
from support import architectures
from support.routes import core, slow

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import skeleton

MORE_THAN_SIX = {"xglm": 7, "persimmon": 7}  # the others have six kernels a layer or fewer
MIXTURES = dict.fromkeys(["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "gpt_oss"], 9) | {"phimoe": 15}


def spec_and_options(model):
    routed = RoutedModel(model, "*", "resident")
    (spec,) = describe(routed.source, routed.route.whole, "f16", None)[1].specs
    return spec, step_options(spec, offline_target("hopper"))


def sizes_of_a_step(spec, interface, rows, past=300):
    """The sizes for one token in each of so many rows."""
    inputs, states = dict(spec.step.inputs), dict(spec.step.states)

    def size(source):
        if source.input in states:
            return past if source.axis == spec.states[states[source.input]].axis else rows
        return rows if source.axis == 0 else 1 + past * ("attention_mask" in spec.inputs[inputs[source.input]].names)

    return SizeValues({x.symbol: size(x) for x in interface.sizes} | {dropped_of(n).symbol: 0 for n in states})


def kernels_a_layer(model, *counts_of_rows):
    """The kernels from the first attention up to the second, for each number of rows.

    Masks and rotary tables are computed once a call, and so count only if they share a launch with a layer's work.
    """
    spec, options = spec_and_options(model)
    function = read(simplify(spec.step.stored.text))
    list(run_passes(function, options))
    counts, of_layers = [], set()
    for job in function.jobs:
        if isinstance(job.computation, Attention) or not of_layers.isdisjoint(job.sources):
            of_layers.update(job.results)
    for rows in counts_of_rows:
        value = sizes_of_a_step(spec, function.interface, rows)
        jobs = (job for job in function.jobs if job.result in of_layers and value(job.only_if))
        running = (job for job in jobs if any(value(result.elements) for result in job.results))
        letters = "".join("A" if isinstance(job.computation, Attention) else "k" for job in running)
        counts.append(len(re.search("Ak*", letters)[0]))
    return counts


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gpt2", [6, 6]),
        slow("llama-1b", [6, 6]),
        ("qwen3-0.6b-int4", [6, 6]),
        slow("qwen3-0.6b", [6, 6]),
        slow("gemma3-1b", [6, 6]),
        slow("llama-8b-int4", [6, 6]),
    ],
)
def test_a_full_size_export(name, counts):
    assert kernels_a_layer(skeleton.model_of(name, has_weights=False), 1, 8) == counts


@pytest.mark.slow
def test_a_full_size_hybrid():
    """Three layers of the gated delta rule lie between two of attention."""
    assert max(kernels_a_layer(skeleton.model_of("qwen3.5-0.8b", has_weights=False), 1, 8)) <= 6 + 3 * 9


@pytest.mark.slow
def test_a_full_size_mixture():
    assert kernels_a_layer(skeleton.model_of("qwen3-moe-int4", has_weights=False), 1, 4) == [9, 9]


@pytest.mark.slow
def test_a_head_with_other_rows_than_the_layers_changes_nothing():
    model = skeleton.with_last_logits(skeleton.model_of("gemma3-1b", has_weights=False), 1)
    assert kernels_a_layer(model, 1, 8) == [6, 6]


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.DECODERS)
def test_an_architecture(request, name):
    pytest.importorskip("optimum.intel")
    model = core().read_model(architectures.exported(request, name) / "openvino_model.xml")
    rows = [1] if name in MIXTURES else [1, 8]  # with so few experts, 8 rows would be sorted by expert
    assert max(kernels_a_layer(model, *rows)) <= (MORE_THAN_SIX | MIXTURES).get(name, 6)


@pytest.mark.parametrize(("name", "is_chained"), [("gpt2", True), slow("llama-1b", True), slow("llama-8b-int4", False)])
def test_the_cost_model_chains_short_kernels(name, is_chained):
    spec, options = spec_and_options(skeleton.model_of(name, has_weights=False))
    program = compile_text(spec.step.stored.text, options)
    assert len(program.chains) == 2 * is_chained
    for rows, chain in zip((1, 8), program.chains, strict=False):
        for past, share in ((100, 0.95), (100_000, 0.66)):  # a long cache's attention is launched by itself
            value = sizes_of_a_step(spec, program.interface, rows, past)
            phases, launches = (
                [x for x in own if value(x.groups)] for own in ([x.plain for x in chain.phases], program.launches)
            )
            assert value(chain.pays)
            assert len(phases) >= share * len(launches)
