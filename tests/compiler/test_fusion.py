import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.memory_plan import assign_slots
from support.models import encoder, integers, model_of, normal
from support.programs import program_of, weight_bytes
from support.routes import EVALUATE


@pytest.mark.parametrize("sizes", [(2, 24), pytest.param((-1, -1), marks=pytest.mark.slow)])
def test_an_encoder_layer_is_seven_kernels(route, sizes):
    (model, reference), x = encoder(*sizes, weight_type=np.float16), normal(2, 24, 64)
    session = route.open(model)
    for _ in range(2):  # the first call also prepares the weights
        route.check(session(x)[0], reference(x))
    # With f16 operands, one more kernel may narrow the model's input.
    assert (
        sorted(kind for kind in session.kernels if kind != "map")
        == ["attention"] * 2 + ["contraction"] * 8 + ["rows"] * 4
    )
    assert len(session.kernels) <= 15


def test_depth_adds_neither_distinct_kernels_nor_activations():
    def cost(layers):
        program = program_of(encoder(8, 128, layers=layers)[0])
        sizes = {launch.output: program.byte_size(launch.output, SizeValues({})) for launch in program.launches}
        return len({launch.kernel for launch in program.launches}), sum(
            assign_slots(program.launches, sizes, program.outputs)[1]
        )

    assert cost(3) == cost(12)


@pytest.mark.parametrize("precision", ["f16", "f32"])
def test_narrow_weights_are_never_widened_on_the_device(precision):
    model = encoder(weight_type=np.float16)[0]
    program = program_of(model, precision)
    stored = sum(
        node.get_byte_size()
        for node in model.get_ops()
        if isinstance(node, ov.op.Constant) and node.get_element_type() == ov.Type.f16
    )
    assert weight_bytes(program) == stored


def quantised(values, type_):
    nibbles = (values.ravel() & 15).astype(np.uint8)
    data = nibbles[::2] | nibbles[1::2] << 4 if type_.bitwidth == 4 else values.astype(type_.to_dtype())
    tensor = ov.Tensor(type_, ov.Shape(values.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = data.ravel().view(np.uint8)
    return ops.convert(ov.op.Constant(tensor), np.float32)


@pytest.mark.parametrize(("name", "low", "high"), [("u8", 0, 256), ("i8", -128, 128), ("u4", 0, 16), ("i4", -8, 8)])
def test_compressed_weights_are_unpacked_inside_the_kernels(route, name, low, high):
    rng, type_ = np.random.default_rng(0), getattr(ov.Type, name)
    codes, zeros, scales = (
        rng.integers(low, high, (40, 3, 32)),
        rng.integers(low, high, (40, 3, 1)),
        normal(40, 3, 1) / high,
    )
    ids, table = integers(3, 39, 0, 7, 7), ((codes - zeros) * scales.astype(np.float64)).reshape(40, 96)

    def build(p):
        weights = ops.reshape((quantised(codes, type_) - quantised(zeros, type_)) * scales, integers(40, 96), False)
        return ops.matmul(ops.gather(weights, p, 0), weights, False, True)

    model = model_of(build, ids)
    route.check(route.run(model, ids)[0], table[ids] @ table.T)
    assert not program_of(model).setup


def test_long_chains_and_wide_concatenations_are_cut_into_kernels():
    def build(p):
        parts = [p]
        for _ in range(300):
            parts.append(ops.negative(parts[-1]) + p)
        return ops.concat(parts[::7], 0)

    x = normal(1, 4)
    EVALUATE.check(EVALUATE.run(model_of(build, x), x)[0], np.concatenate([x * (n % 2 == 0) for n in range(0, 301, 7)]))


@pytest.mark.parametrize("shape", [(130, 200), (67, 33)])
def test_a_transpose_takes_its_arithmetic_along(route, shape):
    x, bias = normal(*shape), normal(shape[0])
    session = route.open(model_of(lambda p, b: ops.transpose(p, integers(1, 0)) + b, x, bias))
    route.check(session(x, bias)[0], x.T + bias.astype(np.float64))
    assert session.kernels == ["map"]


@pytest.mark.parametrize("dynamic", [(), pytest.param((1,), marks=pytest.mark.slow)])
def test_a_gate_on_half_of_a_projection_is_its_epilogue(route, dynamic):
    x, weights, bias = normal(2, 21, 32), normal(32, 144, seed=1) / 6, normal(144, seed=2)

    def build(p):
        values, gates = ops.split(ops.matmul(p, weights, False, False) + bias, -1, 2).outputs()
        return ops.multiply(values, ops.tanh(gates))

    model, (values, gates) = model_of(build, x, dynamic=dynamic), np.split(x @ weights.astype(float) + bias, 2, -1)
    route.check(route.run(model, x)[0], values * np.tanh(gates))
    program = program_of(model, "f32")
    sizes = program.bind([x.shape, *(tuple(n.constant for n in port.shape) for port in program.interface.inputs[1:])])
    assert [launch.kernel.kind for launch in program.launches if sizes(launch.groups)] == ["contraction"]
