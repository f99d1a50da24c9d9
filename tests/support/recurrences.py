"""Loops as exporters write them, and their references in float64."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from support.models import integers


def loop_over(sequences, axis, initial, step, goes_on=lambda *_: ops.constant([True])):
    """`step` takes a slice of each sequence and the states, and gives outputs and new states. So does the Loop."""
    shapes = [[1 if n == axis else size for n, size in enumerate(x.get_output_partial_shape(0))] for x in sequences]
    slices = [ops.parameter(ov.PartialShape([*map(ov.Dimension, map(str, shape))]), np.float32) for shape in shapes]
    states = [ops.parameter(x.get_output_partial_shape(0), np.float32) for x in initial]
    outputs, new = ([node.output(0) for node in nodes] for nodes in step(*slices, *states))
    loop = ops.loop(ops.gather(ops.shape_of(sequences[0]), integers(axis), 0), ops.constant([True]))
    loop.set_function(ov.Model([goes_on(*new).output(0), *outputs, *new], [*slices, *states]))
    loop.set_special_body_ports([-1, 0])
    for part, whole in zip(slices, sequences, strict=True):
        loop.set_sliced_input(part, whole.output(0), 0, 1, 1, -1, axis)
    for state, start, value in zip(states, initial, new, strict=True):
        loop.set_merged_input(state, start.output(0), value)
    every = [loop.get_concatenated_slices(value, 0, 1, 1, -1, axis) for value in outputs]
    return every + [loop.get_iter_value(value, -1) for value in new]


def _column(x):
    return ops.transpose(x, integers(0, 1, 3, 2))


def delta_rule(*given):
    def step(query, key, value, decay, beta, state):
        state = state * ops.exp(ops.unsqueeze(decay, 3))
        delta = (value - ops.reduce_sum(state * _column(key), [2], True)) * ops.unsqueeze(beta, 3)
        state = state + _column(key) * delta
        return [ops.reduce_sum(state * _column(query), [2], True)], [state]

    return loop_over(given[:5], 2, given[5:], step)


def delta_rule_reference(*given):
    *sequences, state = (x.astype(np.float64) for x in given)
    outputs = []
    for query, key, value, decay, beta in zip(*(np.moveaxis(x, 2, 0) for x in sequences), strict=True):
        state = state * np.exp(decay)[..., None, None]
        delta = (value - np.einsum("bhkv,bhk->bhv", state, key)) * beta[..., None]
        state = state + np.einsum("bhk,bhv->bhkv", key, delta)
        outputs.append(np.einsum("bhkv,bhk->bhv", state, query))
    return np.stack(outputs, 2), state


def selective_scan(x, interval, into, out_of, rates, start):
    def step(x, interval, into, out_of, rates, state):
        x, interval = (ops.transpose(row, integers(0, 2, 1)) for row in (x, interval))
        state = state * ops.exp(interval * rates) + interval * x * into
        return [ops.matmul(out_of, state, False, True)], [rates, state]

    every, _, last = loop_over([x, interval, into, out_of], 1, [rates, start], step)
    return [every, last]


def selective_scan_reference(*given):
    *sequences, rates, state = (x.astype(np.float64) for x in given)
    outputs = []
    for x, interval, into, out_of in zip(*(np.moveaxis(x, 1, 0) for x in sequences), strict=True):
        state = state * np.exp(interval[..., None] * rates) + (interval * x)[..., None] * into[:, None]
        outputs.append(np.einsum("bdn,bn->bd", state, out_of))
    return np.stack(outputs, 1), state
