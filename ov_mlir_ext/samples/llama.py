"""A stateful Llama, node for node as optimum-intel exports one, from weights of any size. It needs no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

Weights = Mapping[str, Any]  # by their names in transformers. Gains are arrays, and matrices what `Store` takes.
Store = Callable[[Any], ov.Node]


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    head_size: int | None = None

    @property
    def head(self) -> int:
        return self.head_size or self.width // self.heads


def weight_sizes(shape: Sizes) -> dict[str, tuple[int, ...]]:
    width, queries, keys = shape.width, shape.heads * shape.head, shape.key_heads * shape.head
    sizes = {"embed_tokens": (shape.vocabulary, width), "norm": (width,)}
    a_layer: dict[str, tuple[int, ...]] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    a_layer |= {f"self_attn.{n}_proj": (keys if n in "kv" else queries, width) for n in "qkv"}
    a_layer |= {"self_attn.o_proj": (width, queries)}
    a_layer |= {"mlp.gate_proj": (shape.hidden, width), "mlp.up_proj": (shape.hidden, width)}
    a_layer |= {"mlp.down_proj": (width, shape.hidden)}
    sizes |= {f"layers.{n}.{name}": size for n in range(shape.layers) for name, size in a_layer.items()}
    return {f"model.{name}.weight": size for name, size in sizes.items()}


def random_weights(shape: Sizes, seed: int = 0) -> dict[str, np.ndarray]:
    rng, sizes = np.random.default_rng(seed), weight_sizes(shape).items()
    return {name: rng.standard_normal(size, np.float32) * size[-1] ** -0.5 + (len(size) == 1) for name, size in sizes}


def in_f16(weight: np.ndarray) -> ov.Node:
    return ops.convert(ops.constant(weight.astype(np.float16)), np.float32)


def quantise(weight: np.ndarray, kind: str, group: int | None) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Integers, zero points (the signed kinds have none) and scales, each of shape [rows, groups, …]."""
    groups, top = weight.reshape(len(weight), -1, group or weight.shape[1]), 2 ** int(kind[1]) - 1
    if kind[0] == "i":
        scale = (np.abs(groups).max(-1, keepdims=True) / (top // 2)).astype(np.float16)
        return np.round(groups / scale).clip(-top // 2, top // 2).astype(np.int8), None, scale
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    scale = ((high - low) / top).astype(np.float16)
    zero = np.round(-low / scale).clip(0, top)
    return (np.round(groups / scale) + zero).clip(0, top).astype(np.uint8), zero.astype(np.uint8), scale


def dequantised(weight: np.ndarray, kind: str, group: int | None) -> np.ndarray:
    integers, zero, scale = quantise(weight, kind, group)
    return np.reshape((integers.astype(np.float32) - (0 if zero is None else zero)) * scale, weight.shape)


def compressed(weight: np.ndarray, kind: str, group: int | None = None) -> ov.Node:
    """The weight, compressed as NNCF writes it. `kind` is u8, i8, u4 or i4."""

    def widened(integers: np.ndarray) -> ov.Node:
        shape = integers.shape if group else integers.shape[::2]
        tensor = ov.Tensor(getattr(ov.Type, kind), shape)
        flat: np.ndarray = integers.reshape(-1).view(np.uint8)
        if kind[1] == "4":
            flat = np.append(flat, flat[: flat.size % 2]) & 15
            flat = flat[::2] | flat[1::2] << 4
        tensor.data.reshape(-1).view(np.uint8)[:] = flat
        return ops.convert(ov.op.Constant(tensor), np.float16)

    integers, zero, scale = quantise(weight, kind, group)
    value = widened(integers) if zero is None else ops.subtract(widened(integers), widened(zero))
    value = ops.multiply(value, scale if group else scale[:, 0])
    return ops.convert(ops.reshape(value, _list(*weight.shape), False) if group else value, np.float32)


def _list(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def _number(value: float, rank: int = 0) -> ov.Node:
    return ops.constant(np.full([1] * rank, value, np.float32))


def _size(x: ov.Node, axis: int) -> ov.Node:
    return ops.gather(ops.shape_of(x), np.int64(axis), 0)


def _count(start: ov.Node | int, stop: ov.Node) -> ov.Node:
    return ops.range(np.int64(start) if isinstance(start, int) else start, stop, np.int64(1), "i64")


def _joined(*sizes: ov.Node | int) -> ov.Node:
    return ops.concat([_list(n) if isinstance(n, int) else ops.reshape(n, _list(1), False) for n in sizes], 0)


def _mask(padding: ov.Node, batch: ov.Node, past: ov.Node, length: ov.Node) -> ov.Node:
    keys = ops.unsqueeze(_count(0, past + length), _list(0, 1, 2))
    queries = _count(0, length) + ops.gather(_count(past, past + length), np.int64(0), 0)
    is_earlier = ops.less_equal(keys, ops.unsqueeze(queries, _list(0, 1, 3)))
    is_token = ops.convert(padding, "boolean")
    places = keys + ops.unsqueeze(_count(0, batch), _list(1, 2, 3)) * _size(is_token, 1)
    visible = ops.bitwise_and(is_earlier, ops.gather(ops.reshape(is_token, _list(-1), False), places, 0))
    visible = ops.broadcast(visible, _joined(batch, 1, length, past + length), broadcast_spec="bidirectional")
    return ops.select(visible, _number(0), _number(-65504))


class LlamaBuilder:
    def __init__(self, shape: Sizes, weights: Weights, store: Store) -> None:
        self.shape, self.weights, self.store, self.sinks = shape, weights, store, list[ov.Node]()
        names = ("input_ids", "attention_mask", "position_ids")
        self.inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in names]
        self.inputs.append(ops.parameter([-1], np.int32, name="beam_idx"))
        rates = 10000 ** -(np.arange(0, shape.head, 2, dtype=np.float32) / shape.head).reshape(1, -1, 1)
        places = ops.convert(ops.unsqueeze(self.inputs[2], np.int64(1)), np.float32)
        angles = ops.transpose(ops.matmul(rates, places, False, False), _list(0, 2, 1))
        self.cos, self.sin = (ops.unsqueeze(f(ops.concat([angles] * 2, -1)), np.int64(1)) for f in (ops.cos, ops.sin))
        self.mask = self.repeated_shape = None

    def norm(self, x: ov.Node, name: str) -> ov.Node:
        mean = ops.reduce_mean(ops.power(x, _number(2, 3)), _list(-1), True)
        gain = self.weights[f"model.{name}.weight"].astype(np.float32).reshape(1, 1, -1)
        return ops.multiply(gain, x * (_number(1, 3) / ops.sqrt(mean + _number(1e-5, 3))))

    def linear(self, x: ov.Node, name: str) -> ov.Node:
        return ops.matmul(
            x, self.store(self.weights[f"model.{name}_proj.weight"]), False, True, name=f"model.{name}_proj"
        )

    def heads(self, x: ov.Node, name: str, count: int) -> ov.Node:
        split = ops.reshape(self.linear(x, name), _list(0, 0, count, self.shape.head), True)
        return ops.transpose(split, _list(0, 2, 1, 3))

    def rotated(self, x: ov.Node) -> ov.Node:
        half = self.shape.head // 2
        low, high = (ops.slice(x, _list(a), _list(b), _list(1), _list(3)) for a, b in ((0, half), (half, 2**63 - 1)))
        return x * self.cos + ops.concat([high * _number(-1), low], -1) * self.sin

    def past(self, name: str) -> tuple[ov.Node, Variable]:
        info, shape = VariableInfo(), self.shape
        info.variable_id, info.data_type = f"past_key_values.{name}present.{name}", ov.Type.f32
        info.data_shape = ov.PartialShape([-1, shape.key_heads, -1, shape.head])
        variable = Variable(info)
        nothing = ops.broadcast(_number(0), _joined(_size(self.inputs[0], 0), shape.key_heads, 0, shape.head))
        return ops.gather(ops.read_value(nothing, variable), self.inputs[3], 0), variable

    def cached(self, new: ov.Node, name: str, x: ov.Node) -> ov.Node:
        """All keys or values so far, once for each query head."""
        shape, (past, variable) = self.shape, self.past(name)
        present = ops.concat([past, new], -2)
        self.sinks.append(ops.assign(present, variable))
        if self.mask is None:
            length, repeats = _size(past, 2) + _size(x, 1), shape.heads // shape.key_heads
            self.mask = _mask(self.inputs[1], _size(x, 0), _size(past, 2), _size(x, 1))
            self.repeated_shape = _joined(_size(present, 0), shape.key_heads, repeats, length, shape.head)
        spread = ops.broadcast(ops.unsqueeze(present, np.int64(2)), self.repeated_shape, broadcast_spec="bidirectional")
        return ops.reshape(spread, _list(0, shape.heads, -1, shape.head), True)

    def layer(self, x: ov.Node, n: int) -> ov.Node:
        shape, own = self.shape, f"layers.{n}"
        y = self.norm(x, f"{own}.input_layernorm")
        query = self.rotated(self.heads(y, f"{own}.self_attn.q", shape.heads))
        key = self.cached(self.rotated(self.heads(y, f"{own}.self_attn.k", shape.key_heads)), f"{n}.key", y)
        value = self.cached(self.heads(y, f"{own}.self_attn.v", shape.key_heads), f"{n}.value", y)
        mixed = ops.scaled_dot_product_attention(query, key, value, self.mask, _number(shape.head**-0.5))
        mixed = ops.reshape(ops.transpose(mixed, _list(0, 2, 1, 3)), _list(0, 0, shape.heads * shape.head), True)
        x = x + self.linear(mixed, f"{own}.self_attn.o")
        return x + self.feed_forward(self.norm(x, f"{own}.post_attention_layernorm"), f"{own}.mlp")

    def feed_forward(self, x: ov.Node, name: str) -> ov.Node:
        return self.linear(ops.swish(self.linear(x, f"{name}.gate")) * self.linear(x, f"{name}.up"), f"{name}.down")

    def model(self, last_only: bool) -> ov.Model:
        embedding = self.store(self.weights["model.embed_tokens.weight"])
        x = ops.gather(embedding, ops.convert(self.inputs[0], np.int32), 0)
        for n in range(self.shape.layers):
            x = self.layer(x, n)
        x = self.norm(x, "norm")
        x = ops.slice(x, _list(-1), _list(2**63 - 1), _list(1), _list(1)) if last_only else x
        logits = ops.matmul(x, embedding, False, True)
        logits.output(0).set_names({"logits"})
        return ov.Model([ops.result(logits)], self.sinks, self.inputs)


def stateful_llama(shape: Sizes, weights: Weights, store: Store = in_f16, last_only: bool = False) -> ov.Model:
    """A Llama as optimum-intel exports it.

    With `last_only`, the logits are those of the last position, as openvino-genai has them.
    """
    return LlamaBuilder(shape, weights, store).model(last_only)


def inputs_for(text: np.ndarray, start: int, end: int) -> list[np.ndarray]:
    """The inputs of the call that reads these positions of one row of tokens."""
    return [text[:, start:end].copy(), np.ones((1, end), np.int64), np.arange(start, end)[None], np.zeros(1, np.int32)]
