"""Finds out whether a resident model is faster with its kernels in chains, or launched singly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ov_mlir_ext.base import settings
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.self_check import runs_chains
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import CHAINS, Key, Verdict
from ov_mlir_ext.runtime.device import Device


@dataclass(frozen=True)
class TimedChains:
    """The whole model's times. `note` says why there are none, or why they don't decide."""

    chained_ms: float | None
    single_ms: float | None
    are_used: bool
    note: str


def may_chain(device: Device, function: StoredFunction, options: Options) -> bool:
    """Whether there is a choice to make."""
    chained = replace(options, target=options.target.with_chains(True))
    is_open = settings.chains() is None and bool(function.compile_with(chained).chains)
    return is_open and runs_chains(device, options.target)


def time_chains(
    device: Device, function: StoredFunction, options: Options, decide: Callable[[Key], Verdict | None], afresh: bool
) -> TimedChains:
    """`decide` times the model as it is by default, and as it is under the other verdict for this key."""
    verdict = None if afresh else tuning_records.verdict_on(device, CHAINS, function, options)
    if verdict is None and (verdict := decide(tuning_records.partition_key(device, CHAINS, function))):
        tuning_records.keep_verdict(device, CHAINS, function, options, verdict)
    verdict = verdict or Verdict(note="the time ran out")
    by_default, times = bool(function.compile_with(options).chains), (verdict.default_ms, verdict.other_ms)
    chained, single = times if by_default else times[::-1]
    return TimedChains(chained, single, by_default != verdict.prefers_the_other, verdict.note)
