"""A tiny Llama, a float64 reference that keeps no cache, and a conversation that checks one against the other."""

import numpy as np

from ov_mlir_ext.samples import llama
from support.models import attention

TINY = llama.Sizes(layers=2, width=64, heads=4, key_heads=2, hidden=96, vocabulary=50)


def reference_logits(shape, weights, tokens, is_token):
    """Also gives each layer's keys."""

    def weight(name):
        return weights[f"model.{name}.weight"].astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def heads(x, name):
        return (x @ weight(name).T).reshape(*tokens.shape, -1, shape.head).swapaxes(1, 2)

    def rotated(x):
        turn = np.exp(1j * positions(is_token)[:, None, :, None] * 10000 ** -(np.arange(0, shape.head, 2) / shape.head))
        turned = (x[..., : shape.head // 2] + 1j * x[..., shape.head // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    x, keys = weight("embed_tokens")[tokens], []
    mask = np.where(np.tri(tokens.shape[1], dtype=bool) & is_token[:, None, None].astype(bool), 0, -65504.0)
    for own in (f"layers.{n}" for n in range(shape.layers)):
        y = norm(x, f"{own}.input_layernorm")
        query, key, value = (heads(y, f"{own}.self_attn.{name}_proj") for name in "qkv")
        keys.append(rotated(key))
        mixed = attention(
            rotated(query), *(a.repeat(shape.heads // shape.key_heads, 1) for a in (keys[-1], value)), mask
        )
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ weight(f"{own}.self_attn.o_proj").T
        y = norm(x, f"{own}.post_attention_layernorm")
        gate, up = (y @ weight(f"{own}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{own}.mlp.down_proj").T
    return norm(x, "norm") @ weight("embed_tokens").T, keys


def positions(is_token):
    return np.maximum(is_token.cumsum(1) - 1, 0)


def tiny_llama(kind="f16", group=None, shape=TINY):
    """The model, and the weights that its stored ones stand for."""
    weights = llama.random_weights(shape)
    if kind == "f16":
        store, exact = llama.in_f16, lambda w: w.astype(np.float16)
    else:
        store, exact = lambda w: llama.compressed(w, kind, group), lambda w: llama.dequantised(w, kind, group)
    return llama.stateful_llama(shape, weights, store), {k: exact(w) if w.ndim > 1 else w for k, w in weights.items()}


class Conversation:
    """`padding` is the number of pad tokens before each sequence."""

    def __init__(self, session, weights, padding):
        self.session, self.weights, self.padding = session, weights, np.array(padding)
        self.tokens, self.rng = np.zeros((len(padding), 0), np.int64), np.random.default_rng(0)
        session.request.reset_state()

    @property
    def is_token(self):
        return (np.arange(self.tokens.shape[1]) >= self.padding[:, None]).astype(np.int64)

    def add(self, count, beams=None, is_checked=True):
        beams = np.arange(len(self.padding)) if beams is None else np.array(beams)
        new = self.rng.integers(0, TINY.vocabulary, (len(beams), count))
        self.tokens, self.padding = np.concatenate([self.tokens[beams], new], 1), self.padding[beams]
        (logits,) = self.session(new, self.is_token, positions(self.is_token)[:, -count:], beams.astype(np.int32))
        if is_checked:
            counts = self.is_token[:, -count:].astype(bool)
            expected = reference_logits(TINY, self.weights, self.tokens, self.is_token)[0][:, -count:]
            self.session.route.check(logits[counts], expected[counts])
