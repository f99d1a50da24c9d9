"""Leaves partitions, or the whole model, to stock OpenVINO if anything of ours fails, or tuning found them slower."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import openvino as ov

from ov_mlir_ext.api.execution import Execution, RunningPartition
from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import BuildError, CompileError, ConfigError, DeviceError, HarmfulModelError, gist
from ov_mlir_ext.op.builds import UnbuildableError
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.patterns.graph import Partition
from ov_mlir_ext.rewrite.transform import Rewritten

Attempt = Callable[[ov.Model], tuple[ov.CompiledModel, Sequence[RunningPartition]]]
_HOW_TO_REPORT = "Please report this, with the output of `ov-mlir doctor`. OV_MLIR_STRICT=1 raises the whole error"


class Setbacks(list[str]):
    """What went wrong in one compilation that still gave a model. The user gets them in one warning."""

    def to_stock(self, error: Exception) -> Execution:
        """Notes that the model runs with none of our kernels, which makes all earlier setbacks moot."""
        settings.log.debug("%s", error, exc_info=error)
        is_the_devices = isinstance(error, DeviceError) and type(error) is not BuildError
        reason = str(error) if is_the_devices else f"{_what_failed(error)} ({gist(error)}). {_HOW_TO_REPORT}"
        self[:] = [f"the model runs as in stock OpenVINO, with no MLIR kernel, since {reason}"]
        return Execution(reason=reason)

    def warn(self) -> None:
        if self:
            settings.log.warning("%s", "\n".join(self))


def can_fall_back(error: Exception) -> bool:
    """Whether this error may be survived.

    A setting that the user must correct can't, nor a model that would do harm in the stock plugin.
    """
    return not isinstance(error, ConfigError | HarmfulModelError) and not settings.switch("OV_MLIR_STRICT")


def with_native_fallback(
    rewrite: Callable[[Collection[Partition]], Rewritten],
    attempt: Attempt,
    faster_native: Callable[[ov.Model], Sequence[MLIROp]],
    setbacks: Setbacks,
) -> tuple[ov.CompiledModel, Execution]:
    """Calls `attempt` on the rewritten model, and again without the partitions that failed.

    `rewrite` takes the partitions to leave alone. If the model fails without ours too, that error is raised.
    """
    slower, failed = set[Partition](), dict[Partition, Exception]()
    while True:
        rewritten = rewrite({*slower, *failed})
        partitions = rewritten.partitions
        try:
            slow = [op.get_instance_id() for op in faster_native(rewritten.model)] if partitions else []
            if losers := [partitions[op] for op in slow if op in partitions]:
                settings.log.info("%d partitions stay native, since tuning found them faster so", len(losers))
                slower.update(losers)
                continue
            compiled, running = attempt(rewritten.model)
            break
        except UnbuildableError as failure:
            for op, error in failure.errors.items():
                if not can_fall_back(error) or op not in partitions:  # a stored op has no native nodes to go back to
                    raise error from None
                failed[partitions[op]] = error.with_traceback(None)
        except Exception as error:
            if not can_fall_back(error) or not partitions:
                raise
            failed |= dict.fromkeys(partitions.values(), error.with_traceback(None))
    setbacks += (f"{fault}. {_HOW_TO_REPORT}" for fault in rewritten.faults[:1])
    if running:
        setbacks += _some_stay_native(failed)
        return compiled, Execution(tuple(running))
    if failed:
        return compiled, setbacks.to_stock(next(iter(failed.values())))
    reason = "tuning found what matches faster native" if slower else rewritten.why_nothing_matches
    return compiled, Execution(reason=reason)


def _what_failed(error: Exception) -> str:
    if isinstance(error, BuildError | CompileError):
        return "its kernels failed to build"
    is_openvinos = type(error) is RuntimeError and "Exception from" in str(error)
    return "the plugin refused ours" if is_openvinos else "compiling it failed"


def _some_stay_native(failed: dict[Partition, Exception]) -> list[str]:
    names = defaultdict(list)
    for partition, error in failed.items():
        names[str(error) if isinstance(error, BuildError | CompileError) else gist(error)].append(partition.name)
    return [f"{len(alike)} x the partition {alike[0]!r} stays native, since {log}" for log, alike in names.items()]
