import os

import pytest

from ov_mlir_ext.api.genai.pipelines import serve_genai
from support.genai_models import save_llama


@pytest.fixture
def genai(monkeypatch):
    """The package as `install` leaves it, without that function's changes to all other tests' Cores."""
    module = pytest.importorskip("openvino_genai")
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", "1")
    if "OPENCL_LAYERS" in os.environ:  # on the stand-in GPU, the target that builds quickest
        monkeypatch.setenv("OV_MLIR_TARGET", "cpu")
    serve_genai()
    return module


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny llama é"))
