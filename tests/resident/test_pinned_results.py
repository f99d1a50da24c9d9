"""A result's tensor is pinned once calls repeat, and never stays so when its memory moves."""

import gc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.runtime import pinned_in_place
from support.models import model_of, normal
from support.routes import QUICK_RESIDENT as ROUTE

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("route", [ROUTE], ids=str, indirect=True)]
COLUMNS = 2**15


@pytest.fixture
def unpinned(monkeypatch):
    """The sizes of the blocks that were let go."""
    sizes, unpin = [], pinned_in_place._unpin
    monkeypatch.setattr(pinned_in_place, "_unpin", lambda *given: (sizes.append(given[-1].nbytes), unpin(*given)))
    return sizes


def call(session, rows, times):
    for seed in range(times):
        x = normal(rows, COLUMNS, seed=seed)
        ROUTE.check(session(x)[0], -x)


def test_a_held_tensor_follows_every_call(route, unpinned):
    session = route.open(model_of(ops.negative, normal(1, COLUMNS), dynamic=[0]))
    call(session, 3, 1)
    held = session.request.get_output_tensor()
    for rows in (2, 3, 1, 2):
        call(session, rows, 6)
        route.check(held.data, -normal(rows, COLUMNS, seed=5))
    assert unpinned == [2 * 4 * COLUMNS]  # for the larger block that took its place
    call(session, 40, 6)
    assert unpinned[1:] == [3 * 4 * COLUMNS]
    held.shape = ov.Shape([100, COLUMNS])
    call(session, 40, 1)
    assert unpinned[2:] == [40 * 4 * COLUMNS]


def test_a_request_that_is_dropped_lets_go(route, unpinned):
    session = route.open(model_of(ops.negative, normal(1, COLUMNS)))
    call(session, 1, 6)
    held = session.request.get_output_tensor()
    del session
    gc.collect()
    assert unpinned == [4 * COLUMNS]
    np.testing.assert_array_equal(held.data, -normal(1, COLUMNS, seed=5))
