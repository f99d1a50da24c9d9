"""Each pass on a small input, with no device. `passes/NAME.ir` holds the IR that goes in, and the IR that comes out.

After an intended change, `UPDATE_IR=1 pytest tests/compiler/test_passes.py` writes those files again, for review.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler.ir.printer import Printer
from ov_mlir_ext.compiler.ir.verifier import verify
from ov_mlir_ext.compiler.passes import PASSES
from ov_mlir_ext.compiler.pipeline import run_passes
from ov_mlir_ext.compiler.read import read, simplify
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.op.mlir_op import mlir_ops
from ov_mlir_ext.op.spec import constant_inputs
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.tensor_type import TensorType
from ov_mlir_ext.samples.llama import compressed
from support.models import integers, normal, sdpa

FOLDER = Path(__file__).with_name("passes")
NAMES = [run.__name__ for run in PASSES]


@dataclass
class Case:
    build: object
    shapes: list
    target: str = "nvidia"
    options: dict = field(default_factory=dict)

    def function_and_options(self):
        parameters = [ops.parameter(shape, np.float32) for shape in self.shapes]
        (op,) = mlir_ops(ov_mlir_ext.transform(ov.Model(self.build(*parameters), parameters), "*"))
        options = op.function.options(offline_target(self.target), frozenset(constant_inputs(op)))
        return read(simplify(op.function.text)), replace(options, **self.options)


def linear(x, columns=64, seed=0):
    return ops.matmul(x, normal(columns, 64, seed=seed), False, True)


def plain_attention(q, k, v):
    scores = ops.multiply(ops.matmul(q, k, False, True), np.float32(0.25))
    return [ops.matmul(ops.softmax(scores, -1), v, False, False)]


def normalised_projection(x):
    return [linear(ops.mvn(linear(x), integers(1), False, 1e-5, "inside_sqrt"), seed=1)]


def no_limit(x):
    return [ops.select(ops.greater(x, np.float32(0)), np.int64(2**63 - 1), np.int64(0))]


def appended(past, x):
    present = ops.concat([past, linear(x)], 1)
    return [ops.reduce_max(present, 1), present]


def keys_beside_a_query(past, x):
    both = linear(x) + normal(64)
    query, key = (ops.slice(both, *map(integers, (start, start + 32, 1, 2))) for start in (0, 32))
    present = ops.concat([past, key], 1)
    return [sdpa(query, present, present), present]


def two_projections(x):
    x = linear(x)
    return [linear(x, seed=1), linear(x, 32)]


def normalised(x):
    return x / ops.sqrt(ops.reduce_mean(x * x, integers(1), True))


def normalised_heads(past, query, key, values):
    query, key = (x / ops.sqrt(ops.reduce_mean(x * x, integers(2), True)) for x in (query, key))
    present = ops.concat([past, key], 1)
    return [sdpa(query, present, values), present]


def quantised_linear(x):
    levels = ops.fake_quantize(x, *(ops.constant(np.float32(limit)) for limit in (-1, 3, -1, 3)), 256)
    weights = ops.convert(ops.constant(np.ones((16, 64), np.int8)), np.float32) * normal(16, 1)
    return [ops.matmul(levels, weights, False, True)]


def convolved(x):
    return ops.convolution(x, normal(8, 8, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1])


def cache(argument):
    return (State("", TensorType(DType.F32, False, ()), axis=1, argument=argument, result=0),)


F16, PLUGIN = {"precision": "f16"}, {"inside_plugin": True}
QUANTISED = Case(quantised_linear, [[32, 64]], options=F16)
CACHE = Case(appended, [[2, -1, 64], [2, 1, 64]], options={"states": cache(1)})
CASES = {
    "add_pitches": Case(lambda x: [ops.negative(x)], [[2, -1, 64]], options={"pitched": ((0, 1),)}),
    "append_in_place": CACHE,
    "quantise_caches": Case(
        lambda past, x: [sdpa(x, present := ops.concat([past, x], 1), present), present],
        [[2, -1, 8], [2, 1, 8]],
        options={"states": cache(0), "cache_type": DType.I8},
    ),
    "split_projections": Case(keys_beside_a_query, [[2, -1, 32], [2, 1, 64]], options={"states": cache(1)}),
    "factor_scales": QUANTISED,
    "integer_operands": QUANTISED,
    "saturate_outputs": Case(no_limit, [[8]], options={"output_types": (DType.I32,)}),
    "recognise_attention": Case(plain_attention, [[32, 16], [48, 16], [48, 16]]),
    "scale_activations": Case(lambda x: [linear(x)], [[32, 64]], options=F16 | {"activation_scale": 8.0}),
    "fuse": Case(lambda x: [ops.softmax(ops.relu(linear(x) + normal(64)), -1)], [[32, 64]]),
    "fuse_column_pairs": Case(lambda x: [ops.relu(linear(x)) * linear(x, seed=1)], [[32, 64]]),
    "place_appends": CACHE,
    "merge_projections": Case(lambda x: [sdpa(*(linear(x, seed=n) for n in range(3)))], [[1, 32, 64]]),
    "split_kv": Case(lambda *qkv: [sdpa(*qkv)], [[2, 1, 64], [2, 1024, 64], [2, 1024, 64]]),
    "specialise": Case(lambda x: [linear(x)], [[-1, 64]]),
    "fuse_head_norms": Case(
        normalised_heads, [[2, -1, 64], [2, 1, 64], [2, 1, 64], [2, -1, 64]], options={"states": cache(1)}
    ),
    "fuse_prologues": Case(lambda x: [linear(normalised(x))], [[1, 64]]),
    "find_visible_keys": Case(lambda *x: [sdpa(*x)], [[4, 32, 16], *[[4, 256, 16]] * 2, [32, 256]]),
    "keep_digits": Case(lambda x: [ops.sin(ops.softmax(linear(x), -1))], [[32, 64]], options=F16),
    "widen_range": Case(
        lambda x: [linear(ops.relu(linear(x)))], [[32, 64]], options=F16 | {"f16_range": F16Range.WIDENED}
    ),
    "assign_storage": Case(lambda x: [ops.negative(x)], [[8]], options={"output_types": (DType.F16,)}),
    "narrow_operands": Case(lambda x: [linear(ops.relu(linear(x, 64)), 4096)], [[512, 64]], options=F16),
    "join_kv_copies": Case(
        lambda *qkv: [sdpa(*qkv)], [[2, -1, 64], [2, 1024, 64], [2, 1024, 64]], options=F16 | PLUGIN
    ),
    "narrow_projections": Case(normalised_projection, [[32, 64]], options=F16),
    "pack_weights": Case(lambda x: [linear(x)], [[32, 64]], target="cpu"),
    "channels_last": Case(lambda x: [convolved(x)], [[1, 8, 16, 16]]),
    "narrow_images": Case(
        lambda x: [convolved(ops.avg_pool(ops.relu(convolved(x)), [2, 2], [0, 0], [0, 0], [2, 2], True))],
        [[1, 8, 16, 16]],
        options=F16,
    ),
    "split_reductions": Case(lambda x: [ops.mvn(x, integers(1), True, 1e-5, "inside_sqrt")], [[2, 65536]]),
    "split_heads": Case(lambda *qkv: [sdpa(*qkv)], [[1, 64, 512]] * 3),
    "transpose_values": Case(lambda *qkv: [sdpa(*qkv)], [[2, 150, 64]] * 3, target="xe2", options=F16),
    "pad_operands": Case(lambda x: [ops.matmul(x, normal(256, 101), False, True)], [[32, 101]]),
    "expand_weights": Case(
        lambda x: [ops.matmul(x, compressed(normal(16, 64), "i8"), False, True)], [[-1, 64]], options=F16
    ),
    "split_depth": Case(lambda x: [ops.relu(ops.matmul(x, normal(16, 3072), False, True))], [[32, 3072]], options=F16),
    "store_states_early": Case(
        lambda x: [ops.gather(y := linear(x), integers(-1), 0), linear(y, seed=1)],
        [[32, 64]],
        options={"states": (State("", TensorType(DType.F32, False, ()), result=1),)},
    ),
    "launch_together": Case(two_projections, [[1, 64]]),
}
RETURNED_TWICE = """
func.func @f(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) {
  %y = arith.negf %x : tensor<8xf32> loc("negate")
  return %x, %y, %y : tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
}"""
WRITTEN_POOL = """
func.func @f(%pool: tensor<?x2x8xf32>, %rows: tensor<?x2x8xf32>, %slots: tensor<?xi32>) -> tensor<?x2x8xf32> {
  %0 = "ov_mlir_ext.write_rows"(%pool, %rows, %slots)
      : (tensor<?x2x8xf32>, tensor<?x2x8xf32>, tensor<?xi32>) -> tensor<?x2x8xf32> loc("write")
  return %0 : tensor<?x2x8xf32>
}"""
NOTHING_TO_DO = Case(lambda x: [ops.transpose(x, integers(1, 0))], [[4, 8]], options=F16)


def before_and_after(name, function, options):
    printer, texts = Printer(), []
    for stage in run_passes(function, options):
        verify(function, stage)
        texts.append(printer.text(function))
        if stage == name:
            return texts[-2:]
    raise AssertionError(f"there is no pass {name}")


@pytest.mark.parametrize("name", NAMES)
def test_a_pass(name):
    if name == "separate_outputs":  # OpenVINO's models never reach us in this form
        function, options = read(simplify(RETURNED_TWICE)), NOTHING_TO_DO.function_and_options()[1]
    elif name == "write_pools":
        function, options = (
            read(simplify(WRITTEN_POOL)),
            replace(NOTHING_TO_DO.function_and_options()[1], states=cache(0)),
        )
    else:
        function, options = CASES[name].function_and_options()
    before, after = before_and_after(name, function, options)
    assert before != after
    text, path = f"// In\n{before}\n// Out\n{after}", FOLDER / f"{name}.ir"
    if os.environ.get("UPDATE_IR"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize("name", [name for name in NAMES if name != "fuse"])
def test_a_pass_leaves_other_work_alone(name):
    before, after = before_and_after(name, *NOTHING_TO_DO.function_and_options())
    assert before == after
