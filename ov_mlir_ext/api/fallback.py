"""Leaves partitions native if their kernels fail to build, the plugin refuses them, or tuning found them slower."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import openvino as ov

from ov_mlir_ext.api.execution import Execution, RunningPartition
from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import BuildError, CompileError, DeviceError, InputError, UnusableDeviceError, gist
from ov_mlir_ext.op.builds import UnbuildableError
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.patterns.graph import Partition
from ov_mlir_ext.rewrite.transform import Rewritten

Attempt = Callable[[ov.Model], tuple[ov.CompiledModel, Sequence[RunningPartition]]]
_HOW_TO_REPORT = "Please report this, with the output of `ov-mlir doctor`. OV_MLIR_STRICT=1 raises the whole error"


def with_native_fallback(
    rewrite: Callable[[Collection[Partition]], Rewritten], attempt: Attempt, is_faster_native: Callable[[MLIROp], bool]
) -> tuple[ov.CompiledModel, Execution]:
    """Calls `attempt` on the rewritten model, and again without the partitions that failed.

    `rewrite` takes the partitions to leave alone. If the model fails without ours too, that error is raised.
    """
    is_strict, slower = settings.switch("OV_MLIR_STRICT"), set[Partition]()
    failed: dict[Partition, Exception] = {}
    while True:
        rewritten = rewrite({*slower, *failed})
        partitions = rewritten.partitions
        try:
            ops = (op for op in mlir_ops(rewritten.model) if op.get_instance_id() in partitions)
            if losers := [partitions[op.get_instance_id()] for op in ops if is_faster_native(op)]:
                settings.log.info("%d partitions stay native, since tuning found them faster so", len(losers))
                slower.update(losers)
                continue
            compiled, running = attempt(rewritten.model)
            break
        except UnbuildableError as failure:
            for op, error in failure.errors.items():
                if is_strict or op not in partitions:  # a stored op has no native nodes to go back to
                    raise error from None
                failed[partitions[op]] = error.with_traceback(None)
        except (RuntimeError, CompileError, InputError) as error:  # OpenVINO reports everything as a RuntimeError
            stock_fails_too = isinstance(error, DeviceError) and not isinstance(error, BuildError)
            if is_strict or not partitions or stock_fails_too:
                raise
            failed |= dict.fromkeys(partitions.values(), error.with_traceback(None))
    if running:
        _warn_of_some(failed)
        return compiled, Execution(tuple(running))
    if failed:
        reason = _cause_and_cure(next(iter(failed.values())))
        settings.log.warning("the model runs as in stock OpenVINO, with no MLIR kernel, since %s", reason)
    else:
        reason = "tuning found what matches faster native" if slower else rewritten.why_nothing_matches
    return compiled, Execution(reason=reason)


def _cause_and_cure(error: Exception) -> str:
    settings.log.debug("%s", error)
    if isinstance(error, UnusableDeviceError):
        return str(error)
    what = "its kernels failed to build" if isinstance(error, BuildError | CompileError) else "the plugin refused ours"
    return f"{what} ({gist(error)}). {_HOW_TO_REPORT}"


def _warn_of_some(failed: dict[Partition, Exception]) -> None:
    names = defaultdict(list)
    for partition, error in failed.items():
        names[str(error)].append(partition.name)
    for log, alike in names.items():
        settings.log.warning("%d × the partition %r stays native, since %s", len(alike), alike[0], log)
