"""A tiny model of the structure that optimum-intel exports. test_optimum.py has a real one."""

from collections import Counter
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import openvino as ov
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.gpu_plugin.options import plugin_options
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.evaluate import Evaluator
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.samples import llama
from support.language import TINY, Conversation, reference_logits, tiny_llama
from support.routes import (
    EVALUATE,
    PLUGIN,
    QUICK_RESIDENT,
    QUICK_TARGET,
    RESIDENT,
    Route,
    builds,
    mlir_ops,
    plugin_has_f16,
    runtime_nodes,
)

ATTENTION = "sdpa=ScaledDotProductAttention"
QUICK_PLUGIN = Route("plugin", QUICK_TARGET, "f32")


def case(route, patterns, kind="f16", group=None, is_slow=True):
    marks = [pytest.mark.gpu] * (route is not EVALUATE) + [pytest.mark.slow] * is_slow
    return pytest.param(route, patterns, kind, group, marks=marks, id=f"{route}-{patterns[:4]}-{kind}-{group}")


@cache
def opened(route, patterns, kind, group):
    model, weights = tiny_llama(kind, group)
    return route.open(model, patterns), weights


CASES = [
    case(EVALUATE, "*", "u4", 16, is_slow=False),
    case(EVALUATE, ATTENTION, is_slow=False),
    case(QUICK_RESIDENT, "*", is_slow=False),
    case(RESIDENT, "*", "u8"),
    *(case(Route("resident", target, "f16"), "*") for target in ("nvidia", "hopper")),
    case(Route("resident", "nvidia", "f16"), "*", "i4", 32),
    case(QUICK_PLUGIN, "*"),
    case(PLUGIN, "*", "u8"),
    case(PLUGIN, ATTENTION, "u8"),
    case(Route("plugin", "nvidia", "f16"), "*"),
    case(Route("plugin", "nvidia", "f16"), "*", "i4", 32),
    case(Route("evaluate", "nvidia", "f16"), "*", "i8"),
]


@pytest.mark.parametrize(("route", "patterns", "kind", "group"), CASES, indirect=["route"])
def test_a_conversation(route, patterns, kind, group):
    if patterns == ATTENTION and route.launcher == "plugin" and not plugin_has_f16():
        pytest.skip("on this device the plugin can't read f16 scales, with or without us")
    session, weights = opened(route, patterns, kind, group)
    for _ in range(2):  # the second time after reset_state
        talk = Conversation(session, weights, padding=[0, 4, 1])
        for count, beams in [(9, None), (1, None), (1, [2, 0, 0]), (3, [1, 1, 2]), (1, None)]:
            talk.add(count, beams)
    assert "attention" in session.kernels
    states = {state.name: state.state.data for state in session.request.query_state()}
    assert len(states) == 2 * TINY.layers
    keys = reference_logits(TINY, weights, talk.tokens, talk.is_token)[1]
    route.check(states["past_key_values.1.keypresent.1.key"][:, :, 4:], keys[1][:, :, 4:])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", [QUICK_PLUGIN], indirect=True)
def test_the_plugin_waits_for_few_of_a_thousand_tokens(route, tmp_path):
    model, weights = tiny_llama()
    talk, waits = Conversation(route.open(model), weights, padding=[0]), 0
    for step, count in enumerate([10] + [1] * 1000):
        with builds(tmp_path) as built:
            talk.add(count, is_checked=step % 250 == 0)
        waits += bool(built)
    assert 1 <= waits <= 6


@pytest.mark.gpu
@pytest.mark.parametrize("route", [QUICK_RESIDENT], indirect=True)
def test_the_resident_route_builds_nothing_and_takes_six_launches_a_layer(route):
    session, weights = opened(route, "*", "f16", None)
    with mock.patch.object(Device, "program", side_effect=AssertionError("a kernel was built")):
        talk = Conversation(session, weights, padding=[3])
        for count, beams in [(300, None), (1, [0, 0]), (40, [1, 0]), (1, [1])]:
            talk.add(count, beams)
    # Query, key and value; attention in parts, and their sum; its output; gate and up; down. Then come the logits.
    a_layer = ["contraction", "attention", "rows", "contraction", "contraction", "contraction"]
    assert [kind for kind in session.kernels if kind != "map"] == a_layer * TINY.layers + ["contraction"]
    assert session.kernels.count("map") == 1  # the embedding, cosines, sines and the mask, side by side


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", [QUICK_PLUGIN], indirect=True)
def test_the_plugin_appends_to_the_cache_in_place(route):
    session, weights = opened(route, "*", "f16", None)
    Conversation(session, weights, padding=[0, 0, 0]).add(2)
    nodes = runtime_nodes(session.request.get_compiled_model(), "kv_cache")
    caches = [node.get_rt_info()["primitiveType"].astype(str) for node in nodes]
    assert len(caches) == 2 * TINY.layers
    assert all("gpu" in kernel for kernel in caches)


@pytest.mark.cpu_plugin
def test_evaluate_builds_nothing_for_a_new_shape():
    session, weights = opened(EVALUATE, "*", "u4", 16)
    Conversation(session, weights, padding=[0]).add(1)
    with mock.patch.object(Device, "program", side_effect=AssertionError("a kernel was built")):
        talk = Conversation(session, weights, padding=[0, 2])
        for count in (300, 1, 2, 40):
            talk.add(count)


def programs(patterns, *stored, shape=TINY):
    model = ov_mlir_ext.transform(tiny_llama(*stored, shape=shape)[0], patterns, "f16")
    options = plugin_options(model, offline_target("nvidia"), runs_in_f16=False)
    return [op.function.compile_with(replace(options[op.get_instance_id()], pitched=())) for op in mlir_ops(model)]


def test_grouped_heads_are_never_expanded():
    model = ov_mlir_ext.transform(tiny_llama()[0])
    for op in mlir_ops(model):
        assert Counter(value.get_node().get_type_name() for value in op.input_values())["Concat"] == 2
    for program in programs(None):
        keys = SizeValues({s.symbol: 1000 if (s.input < 2 and s.axis == 2) else 1 for s in program.interface.sizes})
        growing = [n for n in range(len(program.buffers)) if keys(program.buffers[n].elements) % 1000 == 0]
        assert max(keys(program.buffers[n].elements) for n in growing) <= 2 * 1000 * TINY.key_heads * TINY.head


def test_rotary_embedding_and_the_gate_have_no_kernels_of_their_own():
    shape = llama.Sizes(3, 64, 4, 2, 96, 50)
    middle = programs("*", shape=shape)[-2]
    one_token = SizeValues({source.symbol: 1 for source in middle.interface.sizes})
    kinds = [launch.kernel.kind for launch in middle.launches if one_token(launch.groups)]
    # The attention's output, gate and up as one, down, and the next layer's query, key and value.
    assert Counter(kinds) == {"attention": 2, "rows": 2, "contraction": 6}


@pytest.mark.cpu_plugin
@pytest.mark.parametrize("stored", [("f16",), pytest.param(("u8",), marks=pytest.mark.slow), ("i4", 32)])
def test_weights_take_no_more_device_memory_than_their_file(stored, tmp_path):
    """The embedding is most of this model, and two ops read it."""
    model = tiny_llama(*stored, shape=llama.Sizes(1, 64, 4, 2, 96, 4000))[0]
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    rewritten = ov_mlir_ext.transform(model, "*", "f16")
    buffers = {}
    for op in mlir_ops(rewritten):
        evaluator = Evaluator(op, op.function, default_device())
        types = [port.get_element_type() for port in (*op.inputs(), *op.outputs())]
        (runner,) = evaluator._load(types, is_misaligned=False).loaded.runners
        buffers |= {buffer.int_ptr: (buffer, evaluator) for buffer, _ in runner.weights.places.values()}
    assert sum(buffer.size for buffer, _ in buffers.values()) <= 1.15 * (tmp_path / "model.bin").stat().st_size


@pytest.mark.gpu
@pytest.mark.parametrize("route", [pytest.param(QUICK_PLUGIN, marks=pytest.mark.slow), QUICK_RESIDENT], indirect=True)
def test_caches_of_unequal_length_are_an_error(route):
    if route.launcher == "plugin" and not plugin_has_f16():
        pytest.skip("on this device the plugin can't read f16 weights, with or without us")
    session, weights = opened(route, ATTENTION if route.launcher == "plugin" else "*", "f16", None)
    talk = Conversation(session, weights, padding=[0])
    talk.add(5)
    state = next(state for state in talk.session.request.query_state() if "1.value" in state.name)
    state.state = ov.Tensor(np.ascontiguousarray(state.state.data[:, :, :3]))
    with pytest.raises(RuntimeError, match="incompatible"):
        talk.add(1)
