"""Decoding attention over a short cache, with norms on its query and its new keys, against NumPy."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.compiler.passes.kernels import split_kv
from support.failures import new_memory_full_of_nan
from support.models import attention, cache_of, integers, last_positions, normal, sdpa
from support.routes import Route, slow

pytestmark = pytest.mark.gpu
KEY_HEADS = 2


def decoder(head, sharers, window):
    """Its inputs are the heads of the query and of the new keys and values, the mask, and the beams."""
    heads = ops.parameter([-1, KEY_HEADS * (sharers + 2), -1, head], np.float32)
    new = ops.variadic_split(heads, np.int64(1), KEY_HEADS * integers(sharers, 1, 1)).outputs()
    new = [ops.add(x, x) for x in new]
    mask, beams = ops.parameter([-1, 1, -1, -1], np.float32), ops.parameter([-1], np.int32)
    query, key = (x / ops.sqrt(ops.reduce_mean(x * x, integers(3), True)) * normal(head) for x in new[:2])
    kept = last_positions(window) if window else lambda present: present
    caches, sinks = zip(*(cache_of(name, x, beams, kept) for name, x in (("k", key), ("v", new[2]))), strict=True)
    spread = (ops.broadcast(ops.unsqueeze(x, 2), integers(1, 1, sharers, 1, 1), None, "bidirectional") for x in caches)
    repeated = (ops.reshape(x, integers(0, KEY_HEADS * sharers, -1, head), True) for x in spread)
    return ov.Model([ops.result(sdpa(query, *repeated, mask))], list(sinks), [heads, mask, beams])


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True, dtype=float)) * normal(x.shape[-1])


@pytest.mark.parametrize(
    "route", [Route("resident", "nvidia", "f32"), slow(Route("resident", "nvidia", "f16"))], ids=str, indirect=True
)
@pytest.mark.parametrize(("head", "sharers", "window"), [(80, 2, 0), slow(256, 3, 0), slow(32, 1, 40)])
def test_a_growing_cache(route, head, sharers, window, monkeypatch):
    monkeypatch.setattr(split_kv, "_SHORT_PARTS_A_UNIT", 256)  # the stand-in for a GPU has few compute units
    rng, kept, seen = np.random.default_rng(0), np.zeros((2, 2, KEY_HEADS, 0, head)), set()
    with new_memory_full_of_nan():
        session = route.open(decoder(head, sharers, window))
        for count in (1, 8, 23, 1, 3, 28, 1, 70, 5, 1):
            query, key, value = (
                rng.standard_normal((2, KEY_HEADS * n, count, head), np.float32) for n in (sharers, 1, 1)
            )
            present = np.concatenate([kept[:, ::-1], np.stack([normed(key), value])], 3)
            mask = np.where(rng.random((2, 1, count, present.shape[3])) < 0.2, -np.inf, 0).astype(np.float32)
            mask[0, ..., :64], mask[..., -1] = -np.inf, 0  # a whole part is hidden
            (result,) = session(np.concatenate([query, key, value], 1) / 2, mask, np.array([1, 0], np.int32))
            route.check(result, attention(normed(query), *present.repeat(sharers, 2), mask))
            kept = present[..., -window:, :]
            if count <= 8:
                seen.add(tuple(session.kernels[-3:]))
    assert seen == {("map", "attention", "rows")}  # the values' copy, and the keys' norm beside the sum of the parts
    states = {state.name: state.state.data for state in session.request.query_state()}
    route.check(states["k"], kept[0])
