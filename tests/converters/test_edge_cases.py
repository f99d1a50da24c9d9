import pytest

from support.routes import EDGE_CASES, both_launchers, slow

WITH_NATIVE_NODES = [name for name in EDGE_CASES if "grouped" in name or "split" in name or "kv_cache" in name]


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case(route, name):
    route.check_edge_case(name)


@both_launchers
@pytest.mark.parametrize(
    "name", [name if "grouped" in name or "stateful" in name else slow(name) for name in WITH_NATIVE_NODES]
)
def test_attention_between_native_nodes(route, name):
    kernels = set(route.check_edge_case(name, "sdpa=ScaledDotProductAttention").kernels)
    assert kernels - {"rows"} == {"attention"}  # a row kernel adds up the parts of split keys
