"""States on the resident route, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest

from ov_mlir_ext.conformance.run import tensor_of
from ov_mlir_ext.runtime.device import Device
from support.models import attention, cache_of, integers, normal, sdpa, variable
from support.routes import RESIDENT, Route, core, launches

pytestmark = pytest.mark.gpu
HEADS, HEAD = 2, 16
check = RESIDENT.check


def compile_resident(model, route=RESIDENT, **more):
    return core().compile_model(model, "GPU", route.config | more)


def with_cache(result):
    """Appends `new` to the state "cache", after reordering its rows."""
    new, beams = ops.parameter([-1, HEADS, -1, HEAD], np.float32), ops.parameter([-1], np.int32, name="beams")
    present, keeps = cache_of("cache", new, beams)
    return ov.Model([ops.result(result(new, present))], [keeps], [new, beams])


@cache
def history():
    """It returns the whole cache."""
    return compile_resident(with_cache(lambda _, present: present))


class Beams:
    def __init__(self, rows, compiled=None, seed=0):
        self.request, self.rng = (compiled or history()).create_infer_request(), np.random.default_rng(seed)
        self.kept = np.zeros((rows, HEADS, 0, HEAD), np.float32)

    def feed(self, count, order=None):
        order = np.arange(len(self.kept)) if order is None else np.array(order)
        new = self.rng.standard_normal((len(order), HEADS, count, HEAD), np.float32)
        self.kept = np.concatenate([self.kept[order], new], 2)
        return [new, order.astype(np.int32)]

    def add(self, count, order=None):
        with launches() as seen:
            np.testing.assert_array_equal(self.request.infer(self.feed(count, order))[0], self.kept)
        assert seen

    @property
    def state(self):
        return self.request.query_state()[0]

    @property
    def room(self):
        return self.request._instance.states.now.rooms[0]


def test_any_order_of_beams_while_the_cache_grows():
    beams = Beams(4)
    beams.add(50)
    for step in range(150):
        rows = len(beams.kept) if step % 20 else beams.rng.integers(1, 6)
        order = beams.rng.integers(-len(beams.kept), len(beams.kept), rows) if step % 3 or not step % 20 else None
        beams.add(beams.rng.integers(0, 8), order)
    np.testing.assert_array_equal(beams.state.state.data, beams.kept)


def test_beams_copy_only_the_positions_since_they_parted():
    beams, copy = Beams(3), cl.enqueue_copy
    beams.add(1000)
    beams.add(1, [0, 0, 0])
    beams.add(1)
    with mock.patch.object(cl, "enqueue_copy", side_effect=copy) as spy:
        beams.add(1, [1, 0, 0])
    assert [call.kwargs["region"] for call in spy.mock_calls if "region" in call.kwargs] == [(HEADS * HEAD * 4, 2)] * 3


def test_a_cache_grows_with_no_build_and_within_twice_its_size():
    beams, moves = Beams(8), 0
    with mock.patch.object(Device, "program", side_effect=AssertionError("a kernel was built")):
        beams.add(64)
        for _ in range(200):
            before = beams.room
            beams.add(7)
            moves += beams.room != before
            assert beams.room <= 2 * beams.kept.nbytes
        assert 1 <= moves <= 8
        beams.request.reset_state()
        beams.kept = beams.kept[:, :, :0]
        beams.add(64)
    assert beams.room <= 2 * beams.kept.nbytes


def test_reading_trimming_copying_and_resetting_a_state():
    first, second = Beams(2), Beams(2, seed=1)
    assert (first.state.name, first.state.state.size) == ("cache", 0)
    first.add(9)
    first.add(1, [1, 1])
    second.kept = first.kept[:, :, :4]
    second.state.state = ov.Tensor(np.ascontiguousarray(first.state.state.data[:, :, :4]))
    for beams in (second, first, second):
        beams.add(2, [1, 0])
    first.state.reset()
    first.kept = np.zeros((3, HEADS, 0, HEAD), np.float32)
    assert first.state.state.size == 0
    first.add(2)
    second.add(1)


def test_a_refused_call_leaves_the_state_as_it_was():
    beams = Beams(2)
    with pytest.raises(RuntimeError, match="differ"):
        beams.request.infer([normal(5, HEADS, 1, HEAD), np.zeros(2, np.int32)])
    beams.add(3)
    with pytest.raises(RuntimeError, match=r"differ.*\[3, 2, 1, 16\]"):
        beams.request.infer([normal(3, HEADS, 1, HEAD), np.array([1, 0], np.int32)])
    with pytest.raises(RuntimeError, match="'beams' is \\[0, 2\\], but the cache has only 2 rows"):
        beams.request.infer([normal(2, HEADS, 1, HEAD), np.array([0, 2], np.int32)])
    with pytest.raises(RuntimeError, match=r"the state 'cache' has the shape \[\?,2,\?,16\]"):
        beams.state.state = ov.Tensor(normal(2, HEADS, 3, HEAD + 1))
    beams.add(1)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, ml_dtypes.bfloat16])
def test_setting_a_state_converts_its_type(dtype):
    beams, given = Beams(2), (normal(2, HEADS, 3, HEAD) * 9).astype(dtype)
    beams.state.state, beams.kept = tensor_of(given), given.astype(np.float32)
    beams.add(1, [1, 0])


def test_a_cache_with_no_rows_has_none_to_give():
    beams = Beams(2)
    beams.add(3)
    assert beams.request.infer(beams.feed(1, np.zeros(0, int)))[0].shape == (0, HEADS, 4, HEAD)
    with pytest.raises(RuntimeError, match="the cache has only 0 rows"):
        beams.request.infer([normal(2, HEADS, 1, HEAD), np.arange(2, dtype=np.int32)])


def test_requests_on_several_threads_keep_their_states_apart():
    def talk(seed):
        beams = Beams(2, seed=seed)
        for step in range(40):
            result = beams.request.infer(beams.feed(1 + step % 3, beams.rng.integers(0, 2, 2)))[0]
            np.testing.assert_array_equal(result, beams.kept)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(talk, range(4)))


def test_a_queues_request_keeps_its_state():
    beams, queue = Beams(2), ov.AsyncInferQueue(history(), 1)
    for order in ([0, 1], [1, 1], [1, 0]):
        queue.start_async(beams.feed(2, order))
    queue.wait_all()
    np.testing.assert_array_equal(queue[0].results[0], beams.kept)


def test_an_exported_model_has_its_states():
    beams = Beams(2, core().import_model(history().export_model(), "GPU"))
    beams.add(3)
    beams.add(1, [1, 0])


@pytest.mark.parametrize(("config", "dtype"), [({}, np.float16), ({"KV_CACHE_PRECISION": "f32"}, np.float32)])
def test_attentions_cache_is_f16_at_f16_precision(config, dtype, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    route = Route("resident", "cpu", "f16")
    beams = Beams(2, compile_resident(with_cache(lambda new, present: sdpa(new, present, present)), route, **config))
    for count, order in [(300, None), (1, [1, 1]), (2, [1, 0])]:
        new, order = beams.feed(count, order)  # noqa: PLW2901
        route.check(beams.request.infer([new, order])[0], attention(new, beams.kept, beams.kept))
    np.testing.assert_array_equal(beams.state.state.data, beams.kept.astype(dtype).astype(np.float32))
    assert beams.room <= 2 * beams.kept.astype(dtype).nbytes


@pytest.mark.parametrize("target", ["cpu", pytest.param("nvidia", marks=pytest.mark.slow)])
def test_a_cache_of_8_bits(target, monkeypatch):
    def rounded(x):
        """The four values of the largest magnitude are kept, and the others share 252 levels."""
        others = np.where(abs(x) < np.sort(abs(x))[..., -4:-3], x, np.nan)
        least, most = np.nanmin(others, -1, keepdims=True), np.nanmax(others, -1, keepdims=True)
        return np.where(np.isnan(others), x, np.rint((x - least) / (most - least) * 251) / 251 * (most - least) + least)

    monkeypatch.setenv("OV_MLIR_TARGET", target)
    route, model = Route("resident", target, "f16"), with_cache(lambda new, present: sdpa(new, present, present))
    beams = Beams(2, compile_resident(model, route, KV_CACHE_PRECISION="u8"))
    for count, order in [(300, None), (1, [1, 1]), (2, [1, 0]), (1, None)]:
        new, order = beams.feed(count, order)  # noqa: PLW2901
        route.check(beams.request.infer([new, order])[0], attention(new, *[rounded(beams.kept)] * 2))
        route.check(beams.state.state.data, rounded(beams.kept), tolerance=1e-4)
        if count == 2:
            beams.state.state = ov.Tensor(beams.kept)
    assert beams.request._instance.states.values[0].size == beams.kept[..., 0].size * (beams.kept.shape[-1] + 24)


@pytest.mark.parametrize("start", [None, np.full((2, 3), 5, np.float32)], ids=["zeros", "a constant"])
def test_a_running_sum(start):
    x, total = ops.parameter([2, 3], np.float32), variable("total", [2, 3])
    before = ops.read_value(total) if start is None else ops.read_value(ops.constant(start), total)
    after = before + x
    compiled = compile_resident(ov.Model([ops.result(before), ops.result(after)], [ops.assign(after, total)], [x]))
    for _ in range(2):
        expected = np.zeros((2, 3)) if start is None else start
        for seed in range(6):  # from the third on, the buffers only swap
            old, new = compiled(normal(2, 3, seed=seed)).values()
            check(old, expected)
            check(new, expected := expected + normal(2, 3, seed=seed))
        check(compiled.query_state()[0].state.data, expected)
        compiled.reset_state()
    compiled.query_state()[0].state = ov.Tensor(normal(2, 3))
    check(compiled(normal(2, 3))[1], 2 * normal(2, 3))


def test_a_sliding_window():
    x, window = ops.parameter([-1, 4], np.float32), variable("window", [-1, 4])
    joined = ops.concat([ops.read_value(ops.constant(np.ones((1, 4), np.float32)), window), x], 0)
    last = ops.slice(joined, integers(-5), integers(2**62), integers(1), integers(0))
    request = compile_resident(ov.Model([ops.result(joined)], [ops.assign(last, window)], [x])).create_infer_request()
    kept = np.ones((1, 4), np.float32)
    for count in (1, 2, 7, 0, 1):
        kept = np.concatenate([kept[-5:], normal(count, 4)])
        np.testing.assert_array_equal(request.infer(normal(count, 4))[0], kept)


def test_states_that_are_computed_once_from_an_input_and_from_each_other():
    """As in an encoder-decoder model, whose cross-attention keeps the encoder's projections."""
    source, query, weights = ops.parameter([1, -1, HEAD], np.float32), ops.parameter([1, 1, HEAD]), normal(HEAD, HEAD)
    memory, keys = variable("memory", [1, -1, HEAD]), variable("keys", [1, -1, HEAD])
    kept = ops.read_value(source, memory)
    projected = ops.read_value(ops.matmul(kept, weights, False, False), keys)
    sinks = [ops.assign(kept, memory), ops.assign(projected, keys)]
    model = ov.Model([ops.result(sdpa(query, projected, kept))], sinks, [source, query])
    request, question = compile_resident(model).create_infer_request(), normal(1, 1, HEAD)

    def kinds_of_a_call(given, keys_from, values):
        with launches() as seen:
            check(request.infer([given, question])[0], attention(question, keys_from.astype(float) @ weights, values))
        return [kind for _, kind in seen]

    first, second = normal(1, 20, HEAD), normal(1, 20, HEAD, seed=1)
    assert "contraction" in kinds_of_a_call(first, first, first)
    assert "contraction" not in kinds_of_a_call(second, first, first)
    states = {state.name: state for state in request.query_state()}
    states["memory"].reset()
    kinds_of_a_call(second, first, second)
    states["keys"].reset()
    kinds_of_a_call(first, second, second)
