import os

import pytest

from support.routes import ROUTES, has_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("there is no GPU; tests/run presents a CPU as one")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OV_MLIR_", "OV_GPU_")) and name != "OV_MLIR_DEVICE":
            monkeypatch.delenv(name)


@pytest.fixture(params=ROUTES, ids=str)
def route(request, monkeypatch):
    """A way to run a model on MLIR: a launcher, a target and a precision."""
    if request.param.target:
        monkeypatch.setenv("OV_MLIR_TARGET", request.param.target)
    return request.param
