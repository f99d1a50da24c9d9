"""Prepares several measurements at once, each in a process of its own, and then times them one at a time."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ov_mlir_ext.runtime import builders

T = TypeVar("T")


def _serve(prepare: Callable[[Any], Callable[[], Any]], case: Any, cores: int, pipe: Connection) -> None:
    helpers, builders._MOST_HELPERS = builders._MOST_HELPERS, cores  # the other cases need theirs
    measure = prepare(case)
    builders._MOST_HELPERS = helpers
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())


def measure_in_turn(prepare: Callable[[Any], Callable[[], T]], cases: Sequence[Any]) -> list[T]:
    """Prepares the cases in parallel, and then times one at a time.

    `prepare` does the compiling, and returns what does the timing.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    try:
        for case in cases:
            ours, theirs = context.Pipe()
            processes.append(
                context.Process(target=_serve, args=(prepare, case, builders.thread_count() // len(cases), theirs))
            )
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        results = []
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.send("go")
            results.append(pipe.recv())
            process.kill()
            process.join()
        return results
    finally:
        for process in processes:
            process.kill()
