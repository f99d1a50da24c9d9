import pytest

from support import edge_cases
from support.routes import both_launchers

NAMES = [name for name in dir(edge_cases) if name.startswith("case_")]


@pytest.mark.parametrize("name", NAMES)
def test_edge_case(route, name):
    model, feeds, expectations = getattr(edge_cases, name)()
    session = route.open(model)
    for feed, expected in zip(feeds, expectations, strict=True):
        for actual, wanted in zip(session(*feed.values()), expected, strict=True):
            route.check(actual, wanted)


@pytest.mark.parametrize("name", [name for name in NAMES if "grouped" in name or "split" in name or "kv_cache" in name])
@both_launchers
def test_attention_between_native_nodes(route, name):
    model, feeds, expectations = getattr(edge_cases, name)()
    session = route.open(model, "sdpa=ScaledDotProductAttention")
    for feed, expected in zip(feeds, expectations, strict=True):
        for actual, wanted in zip(session(*feed.values()), expected, strict=True):
            route.check(actual, wanted)
        assert set(session.kernels) == {"attention"}
