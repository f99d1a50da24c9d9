"""Caches that are sliced before their Assign, against NumPy."""

from unittest import mock

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl
import pytest

from ov_mlir_ext.program.states import Update
from support.failures import new_memory_full_of_nan
from support.models import attention, cache_of, integers, last_positions, sdpa
from support.routes import RESIDENT, Route, core, launches

pytestmark = pytest.mark.gpu
HEADS, HEAD, WINDOW = 2, 16, 24


def from_a_computed_start(present):
    start = ops.maximum(ops.gather(ops.shape_of(present), integers(2), 0) - integers(WINDOW), integers(0))
    return ops.slice(present, start, integers(2**31 - 1), integers(1), integers(2))


def strided(present):
    return ops.strided_slice(present, integers(0, 0, -WINDOW), integers(0, 0, 0), integers(1, 1, 1), [1, 1, 0], [1] * 3)


def between(start, stop, step=1):
    return lambda present: ops.slice(present, integers(start), integers(stop), integers(step), integers(2))


LAST = slice(-WINDOW, None)
SLICES = {
    "a negative start": (last_positions(WINDOW), LAST, Update.WINDOW),
    "a computed start": (from_a_computed_start, LAST, Update.WINDOW),
    "StridedSlice": (strided, LAST, Update.WINDOW),
    "without the newest": (between(-WINDOW, -2), slice(-WINDOW, -2), Update.WINDOW),
    "the first": (between(0, WINDOW), slice(0, WINDOW), Update.WINDOW),
    "every second": (between(0, 2**31 - 1, 2), slice(0, None, 2), Update.REPLACE),
}


class Window:
    def __init__(self, kept, part, result=lambda _, present: present, config=RESIDENT.config):
        new, beams = ops.parameter([-1, HEADS, -1, HEAD], np.float32), ops.parameter([-1], np.int32)
        present, keeps = cache_of("cache", new, beams, kept)
        compiled = core().compile_model(
            ov.Model([ops.result(result(new, present))], [keeps], [new, beams]), "GPU", config
        )
        self.request, (self.record,) = compiled.create_infer_request(), compiled.parts[0].compiled.states
        self.part, self.rng = part, np.random.default_rng(0)
        self.kept = np.zeros((3, HEADS, 0, HEAD), np.float32)

    def add(self, count, order=None):
        """The result, the new positions, and all that the model saw."""
        order = np.arange(len(self.kept)) if order is None else np.array(order)
        new = self.rng.standard_normal((len(order), HEADS, count, HEAD), np.float32)
        seen = np.concatenate([self.kept[order], new], 2)
        self.kept = seen[:, :, self.part]
        with launches() as self.launches:
            result = self.request.infer([new, order.astype(np.int32)])[0]
        assert self.launches
        return result, new, seen

    @property
    def state(self):
        return self.request.query_state()[0]


@pytest.mark.parametrize("spelling", SLICES)
def test_any_order_of_beams_while_the_window_slides(spelling, monkeypatch):
    monkeypatch.setattr("ov_mlir_ext.engine.states.values.LEAST_ROOM", 64)
    *slices, update = SLICES[spelling]
    with new_memory_full_of_nan():
        window = Window(*slices)
        assert window.record.update is update
        for step in range(150):
            rows, rng = len(window.kept), window.rng
            order = rng.integers(0, rows, rows if step % 20 else rng.integers(1, 5)) if step % 5 < 2 else None
            result, _, seen = window.add(200 if step == 70 else rng.integers(1, 6), order)
            np.testing.assert_array_equal(result, seen)
            if step % 7 == 0:
                np.testing.assert_array_equal(window.state.state.data, window.kept)
            if step % 50 == 49:
                window.state.state = ov.Tensor(window.kept.copy())


def test_a_window_is_seldom_copied_and_gives_back_a_long_prompts_room(monkeypatch):
    monkeypatch.setattr("ov_mlir_ext.engine.states.values.LEAST_ROOM", 64)
    window = Window(last_positions(WINDOW), LAST, lambda new, present: ops.reduce_sum(present, integers(2)))
    window.add(5000)
    with mock.patch.object(cl, "enqueue_copy", side_effect=cl.enqueue_copy) as spy:
        for _ in range(120):
            result, _, seen = window.add(1)
            RESIDENT.check(result, seen.sum(2, np.float64))
    assert sum("byte_count" in call.kwargs for call in spy.mock_calls) <= 120 / (WINDOW / 2) + 1
    assert window.request._instance.states.now.rooms[0] <= 2 * seen.nbytes
    assert len(window.launches) == 2  # the append and the sum: nothing copies the kept positions


@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 2e-3), ("u8", 2e-2)])
def test_attention_reads_a_narrow_window(cache, tolerance, monkeypatch):
    monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    config = Route("resident", None, "f16").config | {"KV_CACHE_PRECISION": cache}
    window = Window(last_positions(WINDOW), LAST, lambda new, present: sdpa(new, present, present), config)
    assert (window.record.update, window.record.is_quantised) == (Update.WINDOW, cache == "u8")
    for count in (30, 1, 1, 12, 1):
        result, new, seen = window.add(count, [2, 0, 0])
        RESIDENT.check(result, attention(new, seen, seen), tolerance)
    RESIDENT.check(window.state.state.data, window.kept, tolerance)
