"""A model answers at once from a draft, and gets its other kernels from the background without a call waiting."""

import io
import logging
import threading

import numpy as np
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.base.child import Child, ChildError
from ov_mlir_ext.engine import drafts
from ov_mlir_ext.runtime.device import Device
from support.language import Conversation, tiny_llama
from support.models import model_of, normal
from support.routes import Route, core

pytestmark = pytest.mark.gpu
PORTABLE, WEIGHTS = Route("resident", "portable", "f32"), normal(512, 2048)


@pytest.fixture(autouse=True)
def _in_the_background(monkeypatch, tmp_path):
    monkeypatch.delenv("OV_MLIR_BACKGROUND")
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def release(monkeypatch):
    """The child starts only once this is set."""
    event, call = threading.Event(), Child.call
    monkeypatch.setattr(drafts, "Child", type("Held", (Child,), {"call": lambda *x: event.wait() and call(*x)}))
    yield event
    event.set()


def compiled_gemm(**config):
    model = model_of(lambda p: ops.matmul(p, WEIGHTS, False, True), normal(2, 16, 2048), dynamic=[0])
    return core().compile_model(model, "GPU", PORTABLE.config | {"MLIR_PATTERNS": "*"} | config)


def check(compiled):
    for x in (normal(1, 16, 2048), normal(9, 16, 2048)):
        PORTABLE.check(compiled(x)[0], x.astype(np.float64) @ WEIGHTS.T)
    return len(compiled.parts[0].runners[0].launches)


@pytest.mark.parametrize("route", [PORTABLE], indirect=True)
def test_the_other_tilings_come_later_and_at_once_the_next_time(route, release, monkeypatch, tmp_path):
    compiled = compiled_gemm(CACHE_DIR=str(tmp_path / "users"))
    with monkeypatch.context() as patch:
        patch.setattr(Device, "_built", lambda *_: pytest.fail("a call has built a kernel"))
        assert check(compiled) == 1
    release.set()
    blob = compiled.export_model()
    assert (count := check(compiled)) > 1
    again = compiled_gemm(CACHE_DIR=str(tmp_path / "users"))
    assert again.completion is None
    assert again.get_property("LOADED_FROM_CACHE")
    assert check(again) == check(core().import_model(io.BytesIO(blob.getvalue()), "GPU")) == count


@pytest.mark.parametrize("route", [PORTABLE], indirect=True)
@pytest.mark.parametrize("setting", ["OV_MLIR_BACKGROUND", "OV_MLIR_CACHE_SIZE", "MLIR_BACKGROUND"])
def test_all_is_built_at_once_if_asked_or_with_no_cache(route, setting, monkeypatch):
    monkeypatch.setenv(setting, "0")
    compiled = compiled_gemm(**{setting: False} if setting.startswith("MLIR") else {})
    assert compiled.completion is None
    assert check(compiled) > 1


@pytest.mark.parametrize("route", [PORTABLE], indirect=True)
def test_a_model_whose_child_fails_keeps_its_draft(route, monkeypatch, caplog):
    def crash(*_):
        raise ChildError("exit status -11")

    monkeypatch.setattr(drafts, "Child", type("Crashing", (Child,), {"call": crash}))
    with caplog.at_level(logging.WARNING):
        (compiled := compiled_gemm()).completion.result()
    assert "keeps its first, slower kernels" in caplog.text
    assert check(compiled) == 1


@pytest.mark.slow
@pytest.mark.parametrize("route", [Route("resident", "cpu", "f32")], indirect=True)
def test_a_conversation_goes_on_while_its_chain_comes_in(route, release, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CHAINS", "1")
    model, exact = tiny_llama()
    conversation = Conversation(session := route.open(model, "*"), exact, [0])
    for count in (9, 1, 1):
        conversation.add(count)
    assert "chain" not in session.kernels
    release.set()
    session.request.get_compiled_model().completion.result()
    conversation.add(1)
    assert session.kernels == ["chain"]
