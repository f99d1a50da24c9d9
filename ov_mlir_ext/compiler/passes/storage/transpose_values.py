"""Copies attention's values so that the keys lie innermost, which is how Intel's matrix unit takes them.

    attention(value = %2[position, column])    becomes    %4[column, position] = %2[position, column]
                                                          attention(value = %4[column, position])

Otherwise every work-group would transpose them again. Lines are padded with zeros to whole cache lines. A 2D block load
limits their length, so a dynamic or huge number of keys is cut into panels of one cache line.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Attention, Choice, Job, plain_map
from ov_mlir_ext.compiler.ir.runs import shared_by
from ov_mlir_ext.compiler.ir.scalar import choose, constant
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import axes, binding
from ov_mlir_ext.program.symbolic import ceil_divide, expr, less

_CACHE_LINE, _LONGEST_LINE = 32, 2**23  # elements
_FEWEST_QUERIES = 128  # with fewer, a single work-group reads each value


def transpose_values(function: Function, options: Options) -> None:
    target = options.target
    if target.takes_values_transposed and target.matrix_tilings.attention and options.precision != "f32":
        function.jobs = [new for job in function.jobs for new in _with_copy(job, function, options)]


def _with_copy(job: Job, function: Function, options: Options) -> list[Job]:
    whole = job.computation
    kernel = whole.then if isinstance(whole, Choice) else whole
    if not isinstance(kernel, Attention) or kernel.split or kernel.sequences:
        return [job]
    if kernel.row.extent.bounds[1] < _FEWEST_QUERIES:
        return [job]
    value, keys = kernel.value.unwidened, kernel.position.extent
    stored = value.dtype if value.dtype in options.target.matrix_types else options.narrow_type
    if stored is None or keys.constant == 0:
        return [job]
    sharers, padded = shared_by(kernel.batch, [value]), ceil_divide(keys, _CACHE_LINE) * _CACHE_LINE
    length = padded if padded.constant and padded.constant <= _LONGEST_LINE else expr(_CACHE_LINE)
    shape = (kernel.batch.extent // sharers, padded // length, kernel.column.extent, length)
    batch, panel, column, within = axes(shape)
    position = panel * length + within
    place = binding([kernel.batch, kernel.column, kernel.position], [batch * sharers, column, position])
    body = choose(less(position, keys), value.substitute(place), constant(0, value.dtype))
    copy = Tensor(shape, value.dtype, body, job.origins[0])
    function.storage[copy] = stored
    load = copy.load([kernel.batch // sharers, kernel.position // length, kernel.column, kernel.position % length])
    kernel = dataclasses.replace(kernel, value=load, value_padding=_CACHE_LINE)
    only_if = job.only_if * whole.condition if isinstance(whole, Choice) else job.only_if
    computation = dataclasses.replace(whole, then=kernel) if isinstance(whole, Choice) else kernel
    return [Job(plain_map(copy), copy, job.origins[:1], only_if), dataclasses.replace(job, computation=computation)]
