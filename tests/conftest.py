import os

import pytest
from intel_driver import OCLOC

from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.runtime.device import Device
from support.routes import ROUTES, has_cpu_plugin, has_gpu


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="N/M runs the Nth of M equal parts of the selected tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("--part").split("/"))
    items[:] = items[part - 1 :: parts]


def pytest_runtest_setup(item):
    """Not at import: some OpenCL loaders cut up their variables, and the workers would inherit that."""
    if item.get_closest_marker("cpu_plugin") and not has_cpu_plugin():
        pytest.skip("there is no CPU plugin")
    if item.get_closest_marker("sub_groups") and "(Intel" not in default_device().label:
        pytest.skip("the device has no Intel sub-groups")
    if item.get_closest_marker("intel_driver") and not OCLOC.exists():
        pytest.skip("`tests/support/get-intel-driver .venv/intel` fetches Intel's driver")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("there is no GPU; tests/run presents a CPU as one")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(request, monkeypatch, tmp_path_factory, worker_id):
    for name in list(os.environ):
        if name.startswith(("OV_MLIR_", "OV_GPU_")) and name != "OV_MLIR_DEVICE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("OV_MLIR_CHAINS", "0")  # many tests count launches, on any device
    monkeypatch.setenv("OV_MLIR_BACKGROUND", "0")
    if request.node.get_closest_marker("plugin_route"):
        monkeypatch.setenv("OV_MLIR_ROUTE", "plugin")
    own = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(own if worker_id == "master" else own.parent))


@pytest.fixture(autouse=True)
def _memory_of_its_own(request, monkeypatch):
    """The CPU that stands in for a GPU shares the host's memory, which would leave a card's copies untested."""
    is_shared = bool(request.node.get_closest_marker("shared_memory"))
    monkeypatch.setattr(Device, "shares_host_memory", property(lambda _: is_shared))


@pytest.fixture
def few_converters(monkeypatch):
    """Leaves some ops native, for the tests of what happens around a native node."""
    for op in ("CumSum", "Elu", "GroupConvolution", "Sign"):
        monkeypatch.delitem(REGISTRY, op)


@pytest.fixture(params=["resident", "plugin"])
def gpu_route(request, monkeypatch):
    """Where a model that converts whole runs on a GPU."""
    monkeypatch.setenv("OV_MLIR_ROUTE", "plugin" if request.param == "plugin" else "auto")
    return request.param


@pytest.fixture(params=ROUTES, ids=str)
def route(request, monkeypatch):
    """A way to run a model on MLIR: a launcher, a target and a precision."""
    if request.param.target:
        monkeypatch.setenv("OV_MLIR_TARGET", request.param.target)
    return request.param
