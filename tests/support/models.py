"""Small models, and float64 references written from OpenVINO's specifications."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo
from openvino.utils.node_factory import NodeFactory

from ov_mlir_ext.conformance.run import tensor_of


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*values):
    return np.array(values, np.int64)


def parameter_like(array, dynamic=()):
    shape = [-1 if axis in dynamic or axis - array.ndim in dynamic else size for axis, size in enumerate(array.shape)]
    return ops.parameter(shape, tensor_of(array).get_element_type())


def model_of(build, *arrays, dynamic=()):
    parameters = [parameter_like(np.asarray(array), dynamic) for array in arrays]
    built = build(*parameters)
    return ov.Model([ops.result(node) for node in (built if isinstance(built, list) else [built])], parameters)


def sdpa(*inputs, causal=False):
    """opset13's own builder has no sink."""
    return NodeFactory("opset13").create("ScaledDotProductAttention", [x.output(0) for x in inputs], {"causal": causal})


def variable(name, shape):
    info = VariableInfo()
    info.variable_id, info.data_type, info.data_shape = name, ov.Type.f32, ov.PartialShape(shape)
    return Variable(info)


def last_positions(count):
    return lambda present: ops.slice(present, integers(-count), integers(2**63 - 1), integers(1), integers(2))


def cache_of(name, new, beams, kept=lambda present: present):
    """A KV cache with `new` appended after its rows are reordered, and the Assign that keeps it, or a part of it."""
    heads, head = (new.get_output_partial_shape(0)[axis].get_length() for axis in (1, 3))
    state, batch = variable(name, [-1, heads, -1, head]), ops.gather(ops.shape_of(new), integers(0), 0)
    empty = ops.broadcast(np.float32(0), ops.concat([batch, ops.constant(integers(heads, 0, head))], 0))
    present = ops.concat([ops.gather(ops.read_value(empty, state), beams, 0), new], 2)
    return present, ops.assign(kept(present), state)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def attention(query, key, value, mask=None, scale=None, sink=None, causal=False):
    query, key, value = (x.astype(np.float64) for x in (query, key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else float(np.asarray(scale).item()))
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    elif mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64))
    sink = np.array(-np.inf) if sink is None else sink.astype(np.float64)
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    top = np.where(np.isneginf(top), 0, top)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - top)
    return weights / np.where(total == 0, 1, total) @ value


def small_attention(dynamic=(), dtype=np.float32):
    arrays = [normal(2, 3, 20, 16, seed=n, dtype=dtype) for n in range(3)]
    return model_of(sdpa, *arrays, dynamic=dynamic), arrays, attention(*arrays)


def encoder(batch=2, length=24, width=64, heads=2, layers=2, weight_type=np.float32):
    """BERT's layers as an exporter writes them, and the same in NumPy. A size of -1 is dynamic."""
    seeds = iter(range(10**6))

    def weights(*shape):
        array = (normal(*shape, seed=next(seeds)) / shape[-1] ** 0.5).astype(weight_type)
        return array.astype(np.float64), ops.convert(ops.constant(array), np.float32)

    def linear(outputs, inputs):
        (w, w_node), (b, b_node) = weights(outputs, inputs), weights(outputs)
        return lambda x: x @ w.T + b if isinstance(x, np.ndarray) else ops.matmul(x, w_node, False, True) + b_node

    def norm():
        (g, g_node), (b, b_node) = weights(width), weights(width)

        def apply(x):
            if isinstance(x, np.ndarray):
                return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b
            return ops.mvn(x, integers(-1), True, 1e-5, "inside_sqrt") * g_node + b_node

        return apply

    def attend(q, k, v):
        if isinstance(q, np.ndarray):
            parts = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
            return attention(*parts).swapaxes(1, 2).reshape(q.shape)
        order = integers(0, 2, 1, 3)
        parts = (ops.transpose(ops.reshape(x, integers(0, 0, heads, -1), True), order) for x in (q, k, v))
        return ops.reshape(ops.transpose(sdpa(*parts), order), integers(0, 0, width), True)

    def gelu(x):
        if isinstance(x, np.ndarray):
            return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        return ops.gelu(x, "tanh")

    blocks = [
        ([linear(width, width) for _ in range(4)], linear(4 * width, width), linear(width, 4 * width), norm(), norm())
        for _ in range(layers)
    ]

    def forward(x):
        for (q, k, v, out), up, down, first, second in blocks:
            x = first(out(attend(q(x), k(x), v(x))) + x)
            x = second(down(gelu(up(x))) + x)
        return x

    parameter = ops.parameter([batch, length, width], np.float32)
    return ov.Model([forward(parameter)], [parameter]), lambda x: forward(x.astype(np.float64))
