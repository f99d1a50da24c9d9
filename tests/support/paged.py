"""One paged attention node, calls that mix prompts and tokens, and a float64 reference that keeps plain lists."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op import _PagedAttentionExtension

from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.loaded import CompiledSpec
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.states.pools import Pools
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.resident.compile import describe_as_configured
from ov_mlir_ext.rewrite.matching import read_patterns
from ov_mlir_ext.rewrite.pools import with_pools
from ov_mlir_ext.rewrite.route import choose_route
from support.routes import launches

BLOCK, BLOCKS = 32, 64
TABLES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


def paged_node(heads=4, key_heads=2, head=32, value_head=None, window=0, slopes=(), sinks=()):
    value_head = value_head or head
    widths = {"query": heads * head, "key": key_heads * head, "value": key_heads * value_head}
    rows = [ops.parameter([-1, width], np.float32, name=name) for name, width in widths.items()]
    caches = [ops.parameter([-1] * 4, ov.Type.dynamic, name=f"{name}_cache.0") for name in ("key", "value")]
    tables = [ops.parameter([-1], np.int32, name=name) for name in TABLES]
    longest = ops.parameter([], np.int32, name="max_context_len")
    zero, none, no_floats = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    sinks = np.array(sinks, np.float32).reshape((1, -1, 1, 1) if len(sinks) else (0,) * 4)
    early = [np.float32(head**-0.5), np.int32(window), np.array(slopes, np.float32)]
    late = [none, none, none, no_floats, no_floats, zero, zero, sinks, zero, *[none] * 4, np.zeros(0, np.uint8), none]
    inputs = [*rows, *caches, *tables, *map(constant, early), longest, *map(constant, late)]
    node = _PagedAttentionExtension([x.output(0) for x in inputs])
    sizes = {"num_k_heads": key_heads, "k_head_size": head, "num_v_heads": key_heads, "v_head_size": value_head}
    for name, size in sizes.items():
        node.get_rt_info()[name] = size
    return ov.Model([node.output(0)], [*rows, *caches, *tables, longest])


def constant(array):
    return ov.op.Constant(ov.Tensor(np.array(array)))


class Paged:
    """A paged model on the engine. Sequences get their blocks in a shuffled order."""

    def __init__(self, model, precision="f32", **config):
        model, device = with_pools(model), default_device()
        whole = choose_route(model, read_patterns("*"), "resident").whole
        config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
        _, description = describe_as_configured(model, whole, config)
        (spec,), (weights,) = description.specs, description.weights
        self.instance = Instance(CompiledSpec(spec, device, target_for(device)).load(weights))
        self.pools, self.names = Pools([self.instance.states], BLOCKS), [port.node_name for port in spec.inputs]
        self.pools.make_room(BLOCKS)
        self.free, self.blocks, self.lengths = np.random.default_rng(0).permutation(BLOCKS).tolist(), {}, {}

    def tables(self, counts):
        """The tables for a call that adds so many tokens to each of these sequences."""
        pasts = [self.lengths.get(name, 0) for name in counts]
        for past, (name, count) in zip(pasts, counts.items(), strict=True):
            self.lengths[name], own = past + count, self.blocks.setdefault(name, [])
            own += [self.free.pop() for _ in range(-(-self.lengths[name] // BLOCK) - len(own))]
        blocks = [self.blocks[name] for name in counts]
        arrays = pasts, np.cumsum([0, *counts.values()]), np.concatenate(blocks), np.cumsum([0, *map(len, blocks)])
        return {name: np.array(array, np.int32) for name, array in zip(TABLES, arrays, strict=True)}

    def __call__(self, counts, **arrays):
        arrays |= self.tables(counts)
        for slot, name in zip(self.instance.inputs, self.names, strict=True):
            slot.give(arrays[name], is_shared=False)
        with launches() as seen:
            (result,) = self.instance.run(is_shared=False)
        self.kernels = [name for _, name in seen]
        assert {"attention", "chain"} & set(self.kernels)
        return result


def attend(query, keys, values, window=0, slopes=(), sinks=()):
    """The last tokens of one sequence. All are [token, head, channel]."""
    keys, values = (x.astype(np.float64).repeat(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = np.einsum("qhc,khc->hqk", query, keys) * query.shape[2] ** -0.5
    behind = np.arange(len(keys) - len(query), len(keys))[:, None] - np.arange(len(keys))
    scores -= np.reshape(slopes, (-1, 1, 1)) * behind if len(slopes) else 0
    weights = np.where((behind >= 0) & (behind < (window or len(keys))), np.exp(scores - (top := scores.max())), 0)
    totals = weights.sum(-1, keepdims=True) + (np.exp(np.reshape(sinks, (-1, 1, 1)) - top) if len(sinks) else 0)
    return np.einsum("hqk,khc->qhc", weights / totals, values).reshape(len(query), -1)
