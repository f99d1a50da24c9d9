"""The one way in which the package runs a child process."""

import os
import sys
import time

import pytest

from ov_mlir_ext.base.child import Child, ChildError, ChildStartError, ChildTimeoutError


@pytest.fixture
def child():
    yield (process := Child({"GREETING": "héllo"}))
    process.stop()


def test_one_process_serves_many_calls_and_may_print(child):
    process = child.call(os.getpid)
    assert child.call(os.write, 1, b"ready\n") == 6
    assert child.call(bytes, 1 << 20) == bytes(1 << 20)
    assert child.call(os.getenv, "GREETING") == "héllo"
    assert child.call(os.getpid) == process != os.getpid()


@pytest.mark.parametrize(
    ("call", "message"), [((os.abort,), "exit status"), ((int, "x"), "ValueError: invalid literal")]
)
def test_a_failure_is_named_and_the_next_call_works(child, call, message):
    with pytest.raises(ChildError, match=message):
        child.call(*call)
    assert child.call(abs, -3) == 3


def test_a_late_answer_never_reaches_the_next_call(child):
    with pytest.raises(ChildTimeoutError):
        child.call(time.sleep, 600, seconds=0.2)
    assert child.call(abs, -3) == 3


def test_python_cannot_be_started(child, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(ChildStartError, match=r"missing|not found"):
        child.call(abs, -3)
