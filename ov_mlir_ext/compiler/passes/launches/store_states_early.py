"""Writes a state's new value as soon as it can be computed.

    %1 = layer(%0); %2 = layer(%1); %state = the end of %1    becomes    %1 = …; %state = …; %2 = …

Results are otherwise written last, and until then each layer of a hybrid would hold a tensor as long as the prompt.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.options import Options


def store_states_early(function: Function, options: Options) -> None:
    replaced = {function.outputs[x.result] for x in options.states if x.result is not None and x.axis is None}
    made_at, places = dict[Tensor, int](), {}
    for number, job in enumerate(function.jobs):
        ready = max((made_at.get(source, -1) for source in job.sources), default=-1)
        places[id(job)] = ready if job.result in replaced and ready >= 0 else number
        made_at |= {result: max(places[id(job)], made_at.get(result, -1)) for result in job.results}
    function.jobs = sorted(function.jobs, key=lambda job: places[id(job)])
