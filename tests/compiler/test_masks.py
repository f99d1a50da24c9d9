"""Attention that skips the keys which its mask hides."""

from functools import cache

import numpy as np
import pytest

from support.models import attention, model_of, normal, sdpa
from support.routes import QUICK_RESIDENT, Route

pytestmark = pytest.mark.gpu
QUERIES, KEYS, LEAST = 150, 400, np.finfo(np.float32).min
ROUTES = [
    QUICK_RESIDENT,
    Route("resident", "nvidia", "f16"),
    *(pytest.param(Route("resident", name, "f16"), marks=pytest.mark.slow) for name in ("hopper", "portable")),
    pytest.param(Route("resident", "xe2", "f16"), marks=[pytest.mark.slow, pytest.mark.sub_groups]),
]
INPUTS = [normal(2, 4, length, 16, seed=n) for n, length in enumerate((QUERIES, KEYS, KEYS))]
_QUERY, _KEY = np.arange(KEYS - QUERIES, KEYS)[:, None], np.arange(KEYS)
CAUSAL = _KEY <= _QUERY
VISIBLE = {
    "causal": [CAUSAL, CAUSAL],
    "padded on the left, with rows that see nothing": [CAUSAL & (_KEY >= 300), CAUSAL & (_KEY >= 70)],
    "windows": [CAUSAL & (_KEY > _QUERY - 40), abs(_KEY - _QUERY) < 100],
    "holes": [CAUSAL & (_KEY != 130), normal(QUERIES, KEYS) > 2],
}


@cache
def opened(route, dtype, rows):
    mask = np.zeros((2, 1, rows, KEYS), dtype)
    return route.open(model_of(sdpa, *INPUTS, mask))


def as_f32_adds_it(mask):
    """A row that is hidden entirely keeps only those bits of its scores that f32 has left beside the mask."""
    query, key, value = (x.astype(np.float64) for x in INPUTS)
    scores = (query @ key.mT / 4 + mask).astype(np.float32).astype(np.float64)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


@pytest.mark.parametrize("route", ROUTES, ids=str, indirect=True)
def test_masks_of_numbers(route):
    session = opened(route, np.float32, QUERIES)
    for name, visible in VISIBLE.items():
        for hidden, bias in [(-65504, 0), (LEAST, 0), (-65504, normal(QUERIES, KEYS)), (-3, 0)]:
            mask = np.where(np.array(visible)[:, None], bias, hidden).astype(np.float32)
            (actual,), expected = session(*INPUTS, mask), as_f32_adds_it(mask)
            sees = np.broadcast_to(np.array(visible).any(-1)[:, None], actual.shape[:-1])
            route.check(actual[sees], expected[sees])
            route.check(actual[~sees], expected[~sees], tolerance=2e-3)  # f32 steps by 1/256 near 65504
            assert session.kernels == ["rows", "rows", *session.kernels[2:-1], "attention"], name


@pytest.mark.parametrize("route", ROUTES, ids=str, indirect=True)
def test_hidden_tiles_are_not_read(route):
    mask = np.array([_KEY < 100, (_KEY >= 256) & (_KEY < 300)])[:, None, None]
    query, key, value = INPUTS[0], INPUTS[1], INPUTS[2].copy()
    value[0, :, 256:], value[1, :, :256] = np.nan, np.nan
    session = opened(route, np.bool_, 1)
    route.check(session(query, key, value, mask)[0], attention(*INPUTS, mask))
    route.check(session(*INPUTS, mask & False)[0], np.zeros(query.shape))


@pytest.mark.parametrize("route", ROUTES, ids=str, indirect=True)
def test_tiles_behind_a_sliding_window_are_not_read(route):
    """The last queries skip keys that the first ones need."""
    mask = np.where(CAUSAL & (_KEY > _QUERY - 40), 0, LEAST).astype(np.float32) * np.ones((2, 1, 1, 1), np.float32)
    value = INPUTS[2].copy()
    value[:, :, :256] = np.nan
    (actual,) = opened(route, np.float32, QUERIES)(*INPUTS[:2], value, mask)
    route.check(actual[:, :, 128:], attention(*INPUTS, mask)[:, :, 128:])
