"""Times the variants of one kernel on generated data, and checks each against the default."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.base.errors import MLIRError
from ov_mlir_ext.engine.launching.single import SingleLaunch
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.program import Launch, Program
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.device import Device

_PERIOD = 1_000_003  # of the generated data: a prime, so that no two rows are equal
_MOST_COMPARED = 2**20
_MILLISECONDS_A_TIMING = 2
_REPEATS = (3, 20)


def _generated(dtype: DType, size: int, seed: int) -> np.ndarray:
    """Random data of `size` bytes. Any integers will do, since kernels clamp their indices."""
    rng, type_ = np.random.default_rng(seed), numpy_type(dtype)
    count = min(size // type_.itemsize, _PERIOD)
    values = rng.standard_normal(count, np.float32) / 2 if dtype.is_float else rng.integers(0, 100, count)
    return np.resize(values.astype(type_).view(np.uint8), size)


class Trial:
    """Runs the variants of one launch on the same buffers. `device` must have profiling."""

    def __init__(self, device: Device, program: Program, default: Launch, values: SizeValues) -> None:
        self._device, self._values, self._default = device, values, default
        self._program, self._is_wide = program, program.needs_wide_index(values)
        self._buffers: dict[int, cl.Buffer] = {}
        self._fill_inputs(default)
        # Another tiling sums in another order and rounds softmax weights differently, so results differ a little.
        is_narrow = {default.kernel.output, *default.kernel.inputs} & {
            DType.F16,
            DType.BF16,
        } or default.kernel.is_narrow
        self._tolerance = (1e-2 if "_bf16" in default.kernel.body else 2e-3) if is_narrow else 2e-5
        self._expected: np.ndarray | None = None

    def _fill_inputs(self, launch: Launch) -> None:
        """Gives the launch's buffers their data.

        What steers attention is computed by its own kernels, since the ranges of visible keys must fit the mask.
        """
        program, device, values = self._program, self._device, self._values
        producers = {
            n: other for other in (*program.setup, *program.launches) if values(other.groups) for n in other.outputs
        }
        for n in launch.inputs:
            dtype, steers = program.buffers[n].dtype, self._default.kernel.kind == "attention" and n in producers
            if n not in self._buffers and steers and dtype is DType.I32:
                self._fill_inputs(producers[n])
                self._run(producers[n], 1)
            elif n not in self._buffers:
                self._buffers[n] = device.upload(_generated(dtype, program.byte_size(n, values), n))
        self._buffers |= {n: device.allocate(program.byte_size(n, values)) for n in launch.outputs}

    def prebuild(self, launches: Iterable[Launch]) -> None:
        self._device.try_to_build((launch.kernel for launch in launches), self._is_wide)

    def milliseconds(self, launch: Launch) -> float:
        (once,) = self._run(launch, 1)
        least, most = _REPEATS
        repeats = min(max(int(_MILLISECONDS_A_TIMING / max(once, 1e-6)), least), most)
        return statistics.median(self._run(launch, repeats))

    def ratio(self, launch: Launch) -> tuple[float, str | None]:
        """A variant's time over the default's, or infinity and the reason why it is rejected."""
        self._expected = self._result(self._default) if self._expected is None else self._expected
        try:
            error = relative_error(self._result(launch), self._expected)
        except (MLIRError, cl.Error) as failure:
            return math.inf, f"it doesn't run: {failure}"
        if error > (self._tolerance if launch.kernel.output.is_float else 0):
            return math.inf, f"its result differs by {error:.1e}"
        # In turns, since the device's clock drifts.
        times = [self.milliseconds(each) for each in (launch, self._default, self._default, launch)]
        return (times[0] + times[3]) / max(times[1] + times[2], 1e-9), None

    def _run(self, launch: Launch, repeats: int) -> list[float]:
        single = SingleLaunch(self._device, launch, self._values, self._is_wide)
        events = [single.enqueue(self._buffers) for _ in range(repeats if self._values(launch.groups) else 0)]
        self._device.queue.finish()
        return [(event.profile.end - event.profile.start) / 1e6 for event in events] or [0.0]

    def _result(self, launch: Launch) -> np.ndarray:
        for n in launch.outputs:
            cl.enqueue_fill_buffer(
                self._device.queue, self._buffers[n], np.uint8(0xFF), 0, self._buffers[n].size
            )  # NaN
        self._run(launch, 1)
        return np.concatenate([*map(self._sample, launch.outputs, (launch.kernel.output, *launch.kernel.more_outputs))])

    def _sample(self, number: int, dtype: DType) -> np.ndarray:
        """A buffer's values, or of a large one evenly spread elements and the end."""
        data = np.empty(self._program.byte_size(number, self._values), np.uint8)
        if data.size:
            cl.enqueue_copy(self._device.queue, data, self._buffers[number])
        values = data.view(numpy_type(dtype))
        stride = values.size // _MOST_COMPARED | 1
        return np.concatenate([values[::stride], values[-1024:]]).astype(np.float32 if dtype.is_float else np.int64)
