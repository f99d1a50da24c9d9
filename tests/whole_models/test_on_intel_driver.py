"""Kernels build and launch on Intel's real driver, as each product. It checks all but what they compute."""

import intel_driver
import pytest
from intel_driver import PRODUCTS

from ov_mlir_ext.compiler.targets import choose_target
from support import on_intel_driver
from support.routes import needs_intel_driver, slow

pytestmark = needs_intel_driver
TARGETS = dict.fromkeys(["arc-b", "lunar-lake", "panther-lake"], "xe2")
TARGETS |= dict.fromkeys(["arc-a", "arrow-lake-h"], "xe-hpg") | dict.fromkeys(["meteor-lake", "tiger-lake"], "xe-lp")
each_product = pytest.mark.parametrize("product", PRODUCTS)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("intel")


@pytest.fixture
def run(caches):
    def on_the_driver(product, function, *arguments, **variables):
        own = {"OV_MLIR_STRICT": "1", "OV_MLIR_CACHE_DIR": str(caches), "NEO_CACHE_DIR": str(caches)}
        return intel_driver.call(PRODUCTS[product], function, *arguments, variables=own | variables)

    return on_the_driver


@pytest.mark.parametrize(
    ("product", "cores", "kilobytes"),
    [("arc-b", 20, 128), slow("lunar-lake", 8, 128), slow("arc-a", 32, 64), slow("tiger-lake", 6, 64)],
)
def test_a_product_has_its_cores_and_local_memory(product, cores, kilobytes):
    target = choose_target(intel_driver.device_info(PRODUCTS[product]))
    assert (target.name, target.compute_units, target.local_memory) == (TARGETS[product], cores, kilobytes * 1024)


def test_a_gemm_and_a_random_graph_by_both_routes(run):
    counts = run("arc-b", on_intel_driver.samples, ["GEMM, int4 weights"], 4)
    counts |= run("arc-b", on_intel_driver.random_graphs, [1])
    assert len(counts) == 2 * 4 + 2
    assert all(counts.values())


@pytest.mark.parametrize("name", ["attention, 1 query", slow("an int4 Llama, a token")])
def test_kernels_share_programs_and_come_back_from_either_cache(run, name, tmp_path):
    def built(ours, users):
        folders = {"OV_MLIR_CACHE_DIR": str(tmp_path / ours)}
        return run("arc-b", on_intel_driver.programs_and_kernels, name, tmp_path / users, **folders)

    programs, kernels = built("ours", "users")
    assert 0 < programs < kernels
    assert built("ours", "another") == (0, 0)
    assert 0 < built("new", "users")[1] < kernels  # only the self-check's


@pytest.mark.slow
@each_product
def test_the_self_check_of_each_fallback(run, product):
    names, setbacks = run(product, on_intel_driver.self_check_of_each_fallback)
    assert names == [*dict.fromkeys([TARGETS[product], "xe-lp", "portable"])]
    assert not setbacks


@pytest.mark.slow
@each_product
def test_the_reports_models(run, product):
    counts = run(product, on_intel_driver.samples, [*on_intel_driver.SAMPLES], 4)
    assert {name for name, _, _ in counts} == on_intel_driver.SAMPLES.keys()
    assert all(counts.values())


@pytest.mark.slow
@each_product
def test_random_graphs(run, product):
    first = 12 * [*PRODUCTS].index(product)
    counts = run(product, on_intel_driver.random_graphs, range(first, first + 12))
    assert sum(map(bool, counts.values())) >= 12
