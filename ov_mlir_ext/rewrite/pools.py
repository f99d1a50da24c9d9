"""Turns the caches of a paged model, which are inputs that its attention changes in place, into states.

    Parameter ─ PagedAttentionExtension    becomes    ReadValue ─┬─ PagedAttentionExtension
                                                                 └─ Assign

Each is a pool of [slot, head, channel], and a block is `BLOCK_SIZE` slots in a row.
"""

from __future__ import annotations

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.converters.states import PAGED_ATTENTION, POOL_PORTS

_SIZE_KEYS = (("num_k_heads", "k_head_size"), ("num_v_heads", "v_head_size"))  # in the node's rt_info
_HINTS = (12, 13)  # inputs that only help a plugin's kernels, or say which scores to add up


def with_pools(model: ov.Model) -> ov.Model:
    result, assigns = model.clone(), list[ov.Node]()
    for node in (node for node in result.get_ordered_ops() if node.get_type_name() == PAGED_ATTENTION):
        for port, keys in zip(POOL_PORTS, _SIZE_KEYS, strict=True):
            shape = ov.PartialShape([-1, *(int(node.get_rt_info()[key].astype(str)) for key in keys)])
            pool = ops.read_value(name := f"pool.{len(assigns)}", node.get_input_element_type(0), shape)
            node.input(port).replace_source_output(pool.output(0))
            assigns.append(ops.assign(pool, name))
        for port in _HINTS:
            node.input(port).replace_source_output(ops.constant(np.int32(0)).output(0))
    inputs = [parameter for parameter in result.get_parameters() if parameter.output(0).get_target_inputs()]
    return ov.Model(result.get_results(), [*result.get_sinks(), *assigns], inputs, model.get_friendly_name())
