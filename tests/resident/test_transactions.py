"""A call is all or nothing, in any order of calls, changes to the states, and failures. The CPU plugin keeps step."""

import contextlib
import threading
from functools import cache
from itertools import count

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from ov_mlir_ext.base.difference import relative_error
from support.failures import allocation_failing_at, ctrl_c_at, new_memory_full_of_nan
from support.models import cache_of, integers, last_positions, sdpa, variable
from support.routes import core, launches

# Python drops a Ctrl-C that arrives while it closes a generator.
_DROPPED = "ignore::pytest.PytestUnraisableExceptionWarning"
pytestmark = [pytest.mark.gpu, pytest.mark.cpu_plugin, pytest.mark.filterwarnings(_DROPPED)]
HEADS, HEAD = 2, 16
F16_TOLERANCE, BF16_TOLERANCE = 2e-3, 1.6e-2


@pytest.fixture(autouse=True)
def _caches_that_move_often(monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    monkeypatch.setattr("ov_mlir_ext.engine.states.values.LEAST_ROOM", 64)
    with new_memory_full_of_nan():
        yield


@cache
def model():
    """Attention over two caches, a sum of all its inputs in a state that each call replaces, and a sliding window."""
    keys, values = (ops.parameter([-1, HEADS, -1, HEAD], np.float32) for _ in range(2))
    beams, total = ops.parameter([-1], np.int32), variable("total", [HEAD])
    (all_keys, keeps_keys), (all_values, keeps_values) = (
        cache_of("keys", keys, beams),
        cache_of("values", values, beams),
    )
    summed = ops.read_value(ops.constant(np.ones(HEAD, np.float32)), total) + ops.reduce_sum(keys, integers(0, 1, 2))
    recent, keeps_recent = cache_of("recent", keys, beams, last_positions(3))
    results = [ops.result(x) for x in (sdpa(keys, all_keys, all_values), summed, recent)]
    sinks = [keeps_keys, keeps_values, ops.assign(summed, total), keeps_recent]
    return ov.Model(results, sinks, [keys, values, beams])


@cache
def blob():
    return core().compile_model(model(), "GPU", {"GPU_ENABLE_MLIR": True, "MLIR_ROUTE": "resident"}).export_model()


@cache
def stock():
    return ov.Core().compile_model(model(), "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})


def states_of(request):
    return {state.name: state for state in request.query_state()}


class Pair:
    """A request of ours, in a queue of its own, and one of the CPU plugin."""

    def __init__(self, compiled):
        self.compiled, self.queue = compiled, ov.AsyncInferQueue(compiled, 1)
        self.ours, self.theirs = self.queue[0], stock().create_infer_request()
        self.rng, self.rows, self.length = np.random.default_rng(0), 0, 0

    def feed(self, order, added, scale=1.0):
        order = [row % self.rows for row in order] if self.length else range(len(order))
        keys, values = self.rng.standard_normal((2, len(order), HEADS, added, HEAD), np.float32)
        return [keys, values * np.float32(scale), np.array(order, np.int32)]

    def check(self, actual, expected):
        is_wide = self.compiled.parts[0].spec.f16_range == "widened"
        assert relative_error(actual, expected) <= (BF16_TOLERANCE if is_wide else F16_TOLERANCE)

    def follow(self, feed, results=None):
        expected = self.theirs.infer(feed)
        self.rows, self.length = len(feed[2]), self.length + feed[0].shape[2]
        for n in range(3) if results else ():
            self.check(results[n], expected[n])

    def infer(self, feed):
        with launches() as seen:
            self.follow(feed, self.ours.infer(feed))
        assert seen

    def infer_under(self, failure, feed):
        """Whether the call failed. It may have failed only after its commit."""
        try:
            with failure:
                results = self.ours.infer(feed)
        except (KeyboardInterrupt, RuntimeError):
            if states_of(self.ours)["keys"].state.shape[2] != self.length:
                self.follow(feed)
            return True
        self.follow(feed, results)
        return False

    def reset(self):
        self.ours.reset_state(), self.theirs.reset_state()
        self.length = 0

    def check_states(self):
        theirs = states_of(self.theirs)
        for name, state in states_of(self.ours).items():
            if self.length:
                self.check(state.state.data, theirs[name].state.data)
            else:
                assert not state.state.data.any()


pairs, orders = st.integers(0, 1), st.lists(st.integers(0, 5), min_size=2, max_size=3)
lengths, scales = st.sampled_from([1, 1, 2, 9]), st.sampled_from([1.0] * 9 + [1e5])


class Requests(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        compiled = core().import_model(blob(), "GPU")
        self.pairs = [Pair(compiled), Pair(compiled)]

    @rule(n=pairs, order=orders, added=lengths, scale=scales)
    def infer(self, n, order, added, scale):
        self.pairs[n].infer(self.pairs[n].feed(order, added, scale))

    @rule(order=orders, added=lengths, scale=scales)
    def both_at_once(self, order, added, scale):
        (first, second), seen, done = self.pairs, [], threading.Event()
        feeds = [first.feed(order, added, scale), second.feed(order, added)]
        first.ours.set_callback(lambda _: done.set(), None)
        second.queue.set_callback(lambda request, _: seen.append(request.results))
        first.ours.start_async(feeds[0]), second.queue.start_async(feeds[1])
        first.ours.wait(), second.queue.wait_all()
        assert done.is_set()
        first.follow(feeds[0], first.ours.results), second.follow(feeds[1], *seen)

    @rule(n=pairs, order=orders, added=lengths, scale=scales, moment=st.integers(0, 400))
    def interrupted(self, n, order, added, scale, moment):
        self.pairs[n].infer_under(ctrl_c_at(moment), self.pairs[n].feed(order, added, scale))

    @rule(n=pairs, order=orders, added=lengths, moment=st.integers(0, 5))
    def out_of_memory(self, n, order, added, moment):
        self.pairs[n].infer_under(allocation_failing_at(moment), self.pairs[n].feed(order, added))

    @rule(n=pairs, order=orders, is_queued=st.booleans())
    def refused(self, n, order, is_queued):
        pair = self.pairs[n]
        keys, values, beams = pair.feed(order, 2)
        call = (lambda feed: (pair.queue.start_async(feed), pair.queue.wait_all())) if is_queued else pair.ours.infer
        with pytest.raises(RuntimeError, match="differ"):
            call([keys, values[:, :, :1], beams])

    @rule(n=pairs)
    def reset(self, n):
        self.pairs[n].reset()

    @precondition(lambda self: self.pairs[0].length > 1)
    @rule(n=pairs, scale=scales)
    def continue_from_the_end_of_the_first(self, n, scale):
        first, pair = self.pairs[0], self.pairs[n]
        given = {name: state.state.data.copy() for name, state in states_of(first.theirs).items()}
        given |= {"keys": given["keys"][:, :, 1:].copy(), "values": given["values"][:, :, 1:] * np.float32(scale)}
        for name, state in (*states_of(pair.ours).items(), *states_of(pair.theirs).items()):
            state.state = ov.Tensor(given[name])
        pair.rows, pair.length = first.rows, first.length - 1

    @invariant()
    def the_states_agree(self):
        for pair in self.pairs:
            pair.check_states()


@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_any_order_of_calls_and_failures(examples):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Requests, settings=settings(max_examples=examples, derandomize=True, **quiet))


@pytest.mark.parametrize("failure", [ctrl_c_at, allocation_failing_at])
@pytest.mark.parametrize("order", [[1, 2, 0], [0, 0, 1], [2, 1]], ids=str)
def test_a_beam_step_that_fails_at_any_moment(failure, order):
    compiled = core().import_model(blob(), "GPU")
    other = Pair(compiled)
    for moment in count():
        pair = Pair(compiled)
        pair.infer(pair.feed([0, 1, 2], 4))
        has_failed = pair.infer_under(failure(moment), pair.feed(order, 5))
        other.reset(), other.infer(other.feed([0], 3))
        pair.infer(pair.feed([1, 0], 1))
        pair.check_states()
        if not has_failed:
            break
    assert moment > 1


@pytest.mark.parametrize("stride", [499, pytest.param(41, marks=pytest.mark.slow)])
def test_widening_goes_on_after_ctrl_c(stride):
    for moment in count(0, stride):
        pair = Pair(core().import_model(blob(), "GPU"))
        pair.infer(pair.feed([0, 1], 4))
        has_failed = pair.infer_under(
            ctrl_c_at(moment) if moment else contextlib.nullcontext(), pair.feed([1, 0], 1, 1e5)
        )
        pair.infer(pair.feed([1, 0], 1, 1e5))
        pair.check_states()
        if moment and not has_failed:
            break
