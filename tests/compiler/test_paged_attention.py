"""Paged attention, on every kind of unit, against a reference that knows no blocks."""

import numpy as np
import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

import ov_mlir_ext
from ov_mlir_ext.op.devices import default_device
from support.language import TINY, reference_logits, tiny_llama
from support.paged import BLOCK, BLOCKS, Paged, attend, paged_node
from support.routes import EVALUATE, INTEL_TARGETS, Route, core, needs_cpu_plugin, needs_sub_groups, slow

CALLS = [
    {"a": 70},  # one prompt
    {"a": 1},
    {"b": 3, "a": 1, "c": 150},  # prompts and a token
    {"c": 1, "a": 1, "b": 1},
    {"b": 4, "c": 2},  # speculation
    {"a": 66, "c": 1},  # the next chunk of a prompt
    {**dict.fromkeys(range(18), 1), "d": 9, "b": 20},  # more sequences than one round of the search covers
]
FEATURES = {
    "plain": {},
    "window": {"window": 40},
    "all": {"window": 7, "slopes": [0.5, 0.1, 0.02, 0.01], "sinks": [1.0, -1.0, 3.0, 0.0]},
}
GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
UNITS = [
    EVALUATE,
    pytest.param(Route("evaluate", "portable", "f32"), marks=SLOW),
    pytest.param(Route("evaluate", "nvidia", "f16"), marks=[GPU, SLOW]),
    pytest.param(Route("evaluate", "hopper", "f16"), marks=[GPU, SLOW]),
    *(pytest.param(Route("evaluate", name, "f16"), marks=[GPU, SLOW, needs_sub_groups]) for name in INTEL_TARGETS),
]


def converse(run, sizes, features, calls=CALLS, offsets=None):
    """Each call's result, and what it should be."""
    heads, key_heads, head, value_head = sizes
    rng, kept = np.random.default_rng(0), {}
    for counts in calls:
        shapes = {"query": (heads, head), "key": (key_heads, head), "value": (key_heads, value_head)}
        rows = {name: rng.standard_normal((sum(counts.values()), *x), np.float32) for name, x in shapes.items()}
        if offsets is not None:  # Near 100, f16 operands alone would add an error of 0.0025, with any cache.
            rows["key"] = (rows["key"] + offsets).astype(np.float16).astype(np.float32)
        parts, expected = (np.split(x, np.cumsum([*counts.values()])[:-1]) for x in rows.values()), []
        for name, query, *new in zip(counts, *parts, strict=True):
            kept[name] = [np.concatenate(pair) for pair in zip(kept[name], new, strict=True)] if name in kept else new
            expected.append(attend(query, *kept[name], **features))
        yield run(counts, **{name: x.reshape(len(x), -1) for name, x in rows.items()}), np.concatenate(expected)


def check(route, sizes, features):
    for actual, expected in converse(Paged(paged_node(*sizes, **features), route.precision), sizes, features):
        route.check(actual, expected)


@pytest.mark.parametrize("route", UNITS, ids=str, indirect=True)
@pytest.mark.parametrize("features", FEATURES)
def test_prompts_and_tokens_in_one_call(route, features):
    check(route, (4, 2, 32, 32), FEATURES[features])


@GPU
@pytest.mark.parametrize("route", [Route("evaluate", "nvidia", "f16")], ids=str, indirect=True)
def test_on_tensor_cores(route):
    check(route, (4, 1, 16, 16), {"window": 40})


@pytest.mark.parametrize("route", UNITS[:3], ids=str, indirect=True)
@pytest.mark.parametrize("sizes", [(3, 3, 10, 6), slow((24, 1, 16, 16)), slow((2, 1, 320, 320))], ids=str)
def test_odd_heads(route, sizes):
    check(route, sizes, {})


@needs_cpu_plugin
@pytest.mark.parametrize("features", ["window", "slopes", "sinks"])
def test_the_reference_agrees_with_the_cpu_plugin(features):
    """The op has no written specification, so the plugin is the one."""
    features, sizes = {features: FEATURES["all"][features]}, (4, 2, 32, 32)
    model, ours = paged_node(*sizes, **features), Paged(paged_node(*sizes))
    compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})
    caches = {f"{name}_cache.0": ov.Tensor(np.zeros((BLOCKS, 2, BLOCK, 32), np.float32)) for name in ("key", "value")}

    def run(counts, **rows):
        given = rows | ours.tables(counts) | caches | {"max_context_len": np.int32(max(ours.lengths.values()))}
        return compiled([given[parameter.get_friendly_name()] for parameter in model.get_parameters()])[0]

    for actual, expected in converse(run, sizes, features):
        EVALUATE.check(actual, expected)


@pytest.mark.parametrize("route", UNITS, ids=str, indirect=True)
def test_8_bit_keys_stay_accurate_when_a_few_channels_lie_far_from_zero(route):
    """The CPU plugin's by-channel mode reaches 0.007, and one range for a whole head 0.2."""
    sizes, offsets = (4, 2, 64, 64), np.zeros(64, np.float32)
    offsets[[3, 40]] = 100, -100
    run = Paged(paged_node(*sizes), route.precision, KV_CACHE_PRECISION="u8")
    for actual, expected in converse(run, sizes, {}, CALLS[:5], offsets):
        route.check(actual, expected, tolerance=0.007)
    assert run.kernels.count("rows") == 4, "the slots, one kernel for each pool, and the sum of the parts"
    assert run.pools.block_bytes == BLOCK * 2 * (88 + 72)


@pytest.mark.parametrize("route", [pytest.param(Route("evaluate", "nvidia", "f16"), marks=[GPU, SLOW])], indirect=True)
def test_the_pools_follow_when_values_leave_the_range_of_f16(route):
    run, rng = Paged(paged_node(), precision=None), np.random.default_rng(0)
    query, key, value = (rng.standard_normal((41, n, 32), np.float32) for n in (4, 2, 2))
    value[40, 0] *= 1e6
    for span in (slice(0, 40), slice(40, 41)):
        rows = {
            name: x[span].reshape(len(x[span]), -1) for name, x in {"query": query, "key": key, "value": value}.items()
        }
        actual = run({"a": span.stop - span.start}, **rows)
    for half in np.split(np.stack([actual, attend(query[40:], key, value)]), 2, -1):
        route.check(*half, tolerance=1e-2)
    assert {value.state.dtype.value for value in run.instance.states.values} == {"bf16"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("block_size = 32", "block_size = 0", "the integer attribute `block_size`"),
        ("extras = []", 'extras = ["sinks"]', "the slopes and sinks that `extras` lists"),
        ("", "", "write_rows needs a state"),
    ],
)
def test_text_that_makes_no_sense(old, new, message):
    text = Paged(paged_node()).instance._loaded.spec.step.stored.text.replace(old, new)
    with pytest.raises(ov_mlir_ext.CompileError, match=message):
        ov_mlir_ext.compile_mlir(text, default_device().queue)


def test_a_copied_block_is_a_fork():
    run, rng = Paged(paged_node()), np.random.default_rng(0)
    query, key, value = (rng.standard_normal((21, n, 32), np.float32) for n in (4, 2, 2))

    def add(name, span):
        given = {"query": query, "key": key, "value": value}
        return run({name: len(key[span])}, **{n: x[span].reshape(len(x[span]), -1) for n, x in given.items()})

    add("a", slice(0, 20)), add("b", slice(5, 9))
    (a,), (b,) = run.blocks["a"], run.blocks["b"]
    run.pools.copy_blocks({a: b, b: a})
    run.lengths["b"] = 20
    EVALUATE.check(add("b", slice(20, 21)), attend(query[20:], key, value))


@pytest.mark.parametrize(
    ("route", "chains"),
    [(EVALUATE, "0"), (EVALUATE, "1"), pytest.param(Route("evaluate", "hopper", "f16"), "1", marks=[GPU, SLOW])],
    ids=str,
    indirect=["route"],
)
def test_a_llama_writes_its_keys_in_the_projection_and_decodes_in_six_kernels(route, chains, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", chains)
    model, weights = tiny_llama()
    paged_attention_transformation(model)
    model.validate_nodes_and_infer_types()
    run, rng, texts = Paged(model, route.precision), np.random.default_rng(0), {}
    for counts in [{"a": 40, "b": 3}, {"b": 1, "c": 12}, {"a": 1, "b": 1, "c": 1}, {"b": 3, "c": 1}, {"a": 1}]:
        new = {name: rng.integers(0, TINY.vocabulary, count) for name, count in counts.items()}
        texts |= {name: np.append(texts.get(name, tokens[:0]), tokens) for name, tokens in new.items()}
        places = np.concatenate([np.arange(len(texts[name]))[-count:] for name, count in counts.items()])
        logits = run(counts, input_ids=np.concatenate([*new.values()]), position_ids=places)
        whole = (reference_logits(TINY, weights, texts[n][None], np.ones((1, len(texts[n])), int))[0] for n in counts)
        route.check(logits[:, 0], np.concatenate([x[0, -n:] for x, n in zip(whole, counts.values(), strict=True)]))
    a_layer = ["contraction", "attention", "rows", "contraction", "contraction", "contraction"]
    assert run.kernels[-13:] == (["chain"] if chains == "1" else [*a_layer * TINY.layers, "contraction"])


def test_caches_that_the_caller_holds_stay_native():
    assert "its caches belong to the caller" in str(ov_mlir_ext.explain(paged_node(), "*"))
