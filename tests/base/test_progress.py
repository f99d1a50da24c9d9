"""A long compilation says what it is doing: always on a terminal, and under our commands also when piped."""

import io
import threading
from contextlib import nullcontext

import pytest

from ov_mlir_ext.base import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.has_the_stage = lambda: is_terminal, threading.Event()

    def flush(self):
        if "building" in self.getvalue():
            self.has_the_stage.set()


def printed(monkeypatch, is_terminal, is_long):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0 if is_long else 3600)
    monkeypatch.setattr(progress, "_PIPED_SECONDS", 0.01)
    monkeypatch.setattr("sys.stderr", stream := Stream(is_terminal))
    with progress.shown():
        progress.now("building kernels, 3 of 7")
        if is_long:
            assert stream.has_the_stage.wait(60)
    return stream.getvalue()


def test_a_terminal_gets_one_line_that_is_wiped(monkeypatch):
    *_, last, wiped, end = (text := printed(monkeypatch, True, True)).split("\r")
    assert last.startswith("ov-mlir-ext: building kernels, 3 of 7 (")
    assert (wiped, end) == (" " * len(last), "")
    assert "\n" not in text


def test_a_command_prints_lines_into_a_pipe(monkeypatch):
    with progress.also_when_piped():
        assert printed(monkeypatch, False, True).splitlines()[-1].startswith("ov-mlir-ext: building kernels")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_short_compilation_prints_nothing(monkeypatch, is_terminal):
    with nullcontext() if is_terminal else progress.also_when_piped():
        assert printed(monkeypatch, is_terminal, False) == ""


def test_a_programs_pipe_gets_no_printer(monkeypatch):
    monkeypatch.setattr("sys.stderr", Stream(False))
    monkeypatch.setattr(progress, "_show", lambda *_: pytest.fail("it prints"))
    with progress.shown():
        assert progress._doing.get() is None


@pytest.mark.parametrize("stream", [None, object()])
def test_a_programs_own_standard_error_needs_no_isatty(monkeypatch, stream):
    monkeypatch.setattr("sys.stderr", stream)
    with progress.shown():
        assert progress._doing.get() is None
