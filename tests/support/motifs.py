"""Random chains of the motifs that passes look for, and of near misses, with channels enough for a matrix unit.

Each motif maps [batch, length, WIDTH] to the same. Its result grows with its input, and whatever steers it is computed
from a normalised copy. So the chain stays well conditioned when its input is scaled far beyond f16's range.
"""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from support.models import integers, sdpa

WIDTH, HEADS, HEAD, EXPERTS, CHOSEN = 64, 2, 32, 4, 2
SCALES = (1.0, 3e4, 1e-7)
_END = 2**31 - 1


def _part(x, start, end, axis=-1, step=1):
    return ops.slice(x, integers(start), integers(end), integers(step), integers(axis))


def _reshaped(x, *shape):
    return ops.reshape(x, integers(0, 0, *shape), True)


def _swapped(x, *order):
    return ops.transpose(x, integers(*order))


class _Chain:
    """`preferences` is an input that keeps the experts' scores well apart, so rounding can't change the choice."""

    def __init__(self, rng, preferences):
        self.rng, self.preferences, self.story = rng, preferences, []

    def pick(self, *choices):
        self.story.append(choice := choices[self.rng.integers(len(choices))])
        return choice

    def weights(self, *shape, depth=1):
        values = self.rng.standard_normal(shape, np.float32) / np.float32(depth**0.5)
        return ops.convert(ops.constant(values.astype(np.float16)), np.float32) if self.rng.random() < 0.5 else values

    def linear(self, x, columns=WIDTH, depth=WIDTH):
        return ops.matmul(x, self.weights(columns, depth, depth=depth), False, True)

    def unit(self, x):
        return ops.normalize_l2(x, integers(-1), 1e-30, "add") * np.float32([WIDTH**0.5])

    def heads(self, x):
        return _swapped(_reshaped(self.linear(x), HEADS, HEAD), 0, 2, 1, 3)

    def attention(self, x):
        steering = self.unit(x)
        query, key, value = self.rotary(self.heads(steering)), self.heads(steering), self.heads(x)
        form = self.pick("one op", "plain", "capped", "down columns", "shared", "sink", "gathered", "padded", "squared")
        scores = ops.matmul(query, key, False, True) * np.float32([1 / HEAD])
        if form == "capped":
            scores = ops.tanh(scores) * np.float32([3])
        elif form == "sink":
            scores = ops.concat([scores, _part(scores, 0, 1)], 3)
        elif form == "gathered":
            scores = ops.gather(
                scores, ops.convert(ops.reduce_max(self.preferences, integers(0, 2)) * np.float32([0]), "i32"), 3
            )
        elif form == "padded":
            scores = ops.pad(_part(scores, 1, _END), integers(0, 0, 0, 0), integers(0, 0, 0, 1), "constant")
        weights = ops.softmax(scores, 2 if form == "down columns" else 3)
        weights = _part(weights, 0, -1) if form == "sink" else weights * weights if form == "squared" else weights
        mixed = sdpa(query, key, value, causal=True) if form == "one op" else ops.matmul(weights, value, False, False)
        mixed = mixed * ops.reduce_max(weights, integers(3), True) if form == "shared" else mixed
        return self.linear(_reshaped(_swapped(mixed, 0, 2, 1, 3), WIDTH))

    def rotary(self, x):
        form = self.pick("none", "halves", "neighbours", "partial", "thirds")
        if form == "none":
            return x
        places = ops.cum_sum(
            ops.reduce_max(self.preferences, integers(2), True) * np.float32([0]) + np.float32([700]), 1
        )
        angles = ops.unsqueeze(places * self.rng.random(HEAD, np.float32), 1)
        if form == "neighbours":
            pairs = [ops.unsqueeze(y, 4) for y in (ops.negative(_part(x, 1, _END, step=2)), _part(x, 0, _END, step=2))]
            turned = ops.reshape(ops.concat(pairs, 4), integers(0, 0, 0, HEAD), True)
        else:
            middle, end = {"halves": (16, HEAD), "partial": (8, 16), "thirds": (11, HEAD)}[form]
            rest = [_part(x, end, HEAD)] * (end < HEAD)
            turned = ops.concat([ops.negative(_part(x, middle, end)), _part(x, 0, middle), *rest], 3)
        return x * ops.cos(angles) + turned * ops.sin(angles)

    def norm(self, x):
        form, tiny = self.pick("rms", "layer", "over heads", "over all", "by a mean"), np.float32([1e-30])
        given = _reshaped(x, HEADS, HEAD) if form == "over heads" else x
        axes = integers(1, 2) if form == "over all" else integers(-1)
        if form == "layer":
            normalised = ops.mvn(given, axes, True, 1e-30, "inside_sqrt")
        elif form == "by a mean":
            normalised = given / (ops.reduce_mean(ops.abs(given), axes, True) + tiny)
        else:
            normalised = given / ops.sqrt(ops.reduce_mean(given * given, axes, True) + tiny)
        return ops.sigmoid(self.linear(_reshaped(normalised, WIDTH) * self.weights(WIDTH))) * x

    def mlp(self, x):
        form = self.pick("gated", "halved", "plain", "two gates")
        if form == "halved":
            both = self.linear(x, 2 * WIDTH)
            return self.linear(ops.maximum(_part(both, 0, WIDTH), _part(both, WIDTH, _END)))
        first = ops.relu(self.linear(x))
        if form == "plain":
            return self.linear(first) + x
        gated = ops.maximum(first, self.linear(x))
        return self.linear(gated) + first if form == "two gates" else self.linear(gated)

    def routing(self, x):
        form = self.pick("softmax after", "softmax before", "picked rows")
        scores = self.linear(self.unit(x), EXPERTS) * np.float32([0.05]) + self.preferences
        best = ops.topk(ops.softmax(scores, 2) if form == "softmax before" else scores, CHOSEN, 2, "max", "value")
        shares = best.output(0) if form == "softmax before" else ops.softmax(best.output(0), 2)
        outputs = _reshaped(ops.relu(self.linear(x, EXPERTS * WIDTH)), EXPERTS, WIDTH)
        if form == "picked rows":
            outputs = ops.gather(outputs, best.output(1), 2, batch_dims=2)
        else:
            shares = ops.scatter_elements_update(scores * np.float32([0]), best.output(1), shares, 2)
        return ops.reduce_sum(outputs * ops.unsqueeze(shares, 3), 2)

    def convolutions(self, x):
        def convolved(y, size):
            weights, padding = self.weights(16, 16, size, size, depth=16 * size * size), [size // 2] * 2
            return ops.convolution(y, weights, [1, 1], padding, padding, [1, 1])

        image = _swapped(_reshaped(x, 4, 16), 0, 3, 1, 2)
        inner, form = (
            ops.relu(convolved(image, 3)),
            self.pick("residual", "depthwise", "pooled", "summed", "transposed"),
        )
        if form == "depthwise":
            inner = ops.group_convolution(inner, self.weights(16, 1, 1, 3, 3, depth=9), *[[1, 1]] * 4)
        elif form == "pooled":
            inner = ops.avg_pool(inner, [1, 1], [1, 1], [1, 1], [3, 3], True)
        elif form == "summed":
            inner = ops.cum_sum(inner, 3)
        elif form == "transposed":
            larger = ops.convolution_backprop_data(inner, self.weights(16, 16, 1, 3, depth=24), [1, 2])
            inner = _part(larger, 2, 6)
        result = convolved(inner, 1) + image if form == "residual" else convolved(inner, 1)
        return _reshaped(_swapped(result, 0, 2, 3, 1), WIDTH)


MOTIFS = ("attention", "norm", "mlp", "routing", "convolutions")


@dataclass
class Graph:
    model: ov.Model
    story: str
    shapes: list

    def feeds(self, scale):
        rng = np.random.default_rng(0)
        for shape in self.shapes:
            preferences = rng.permuted(np.tile(np.arange(EXPERTS, dtype=np.float32), (*shape, 1)), axis=2)
            yield [rng.standard_normal((*shape, WIDTH), np.float32) * np.float32(scale), preferences]


def motif_graph(seed, length=2, is_dynamic=None):
    """The seed picks the first motif in turn, so few seeds reach them all."""
    rng = np.random.default_rng(seed)
    shapes = [(int(rng.integers(1, 3)), int(rng.choice([9, 16, 37])))]
    if rng.random() < 0.5 if is_dynamic is None else is_dynamic:
        shapes += [(1, 2), (2, 3)]
    sizes = [-1, -1] if len(shapes) > 1 else shapes[0]
    x, preferences = (ops.parameter([*sizes, last], np.float32) for last in (WIDTH, EXPERTS))
    chain, y = _Chain(rng, preferences), x
    for n in range(length):
        y = getattr(chain, chain.pick(*MOTIFS) if n else chain.pick(MOTIFS[seed % len(MOTIFS)]))(y)
    return Graph(ov.Model([y], [x, preferences]), f"{', '.join(chain.story)}; {shapes}", shapes)
