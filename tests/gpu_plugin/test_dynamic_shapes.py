"""What a new shape costs inside the GPU plugin."""

import gc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.gpu_plugin.capacity import Capacity
from ov_mlir_ext.gpu_plugin.custom_op import CustomOp
from ov_mlir_ext.program.symbolic import size
from support.models import model_of, normal, softmax
from support.routes import PLUGIN, builds, core

pytestmark = [pytest.mark.gpu, pytest.mark.plugin_route]


def softmaxes(length, count=6):
    """Equal kernels, so one build should serve them all."""

    def build(x):
        for n in range(count):
            x = ops.softmax(x + normal(24, seed=n), -1)
        return x

    def reference(x):
        for n in range(count):
            x = softmax(x.astype(np.float64) + normal(24, seed=n))
        return x

    model = model_of(build, normal(2, 1, 24))
    model.reshape(ov.PartialShape([ov.Dimension(1), length, ov.Dimension(24)]))
    return PLUGIN.open(model, "one=Add,Softmax"), reference


def waits(session, reference, lengths, folder):
    """The number of builds in each call that has any."""
    counts = []
    for x in (normal(1, length, 24) for length in lengths):
        with builds(folder) as built:
            PLUGIN.check(session(x)[0], reference(x))
        counts += [len(built)] * bool(built)
    return counts


def test_few_lengths_wait_and_equal_layers_share_a_build(tmp_path):
    lengths = [1, 64, 65, 129, 300, *np.random.default_rng(0).integers(1, 513, 200)]
    counts = waits(*softmaxes(ov.Dimension()), lengths, tmp_path)
    assert len(counts) == 4
    assert max(counts) <= 2  # the first layer reads a padded input, whose shape differs from the others'


def test_bounds_let_all_be_built_at_compile_time(tmp_path):
    assert waits(*softmaxes(ov.Dimension(1, 300)), [1, 300, 64, 65, 7], tmp_path) == []


def test_new_shapes_leave_no_ops_behind():
    session, _ = softmaxes(ov.Dimension(), count=1)

    def ops_after(lengths):
        for length in lengths:
            session(normal(1, length, 24))
        return sum(isinstance(item, CustomOp) for item in gc.get_objects())

    assert ops_after([1, 2]) == ops_after(range(3, 60))


@pytest.mark.parametrize("dynamic", [(1,), (0, 1)])
def test_a_remote_tensor_as_a_dynamic_output(dynamic):
    model = model_of(ops.negative, normal(2, 3, 4), dynamic=dynamic)
    model.output().get_tensor().set_names({"y"})
    request, context = PLUGIN.open(model).request, core().get_default_context("GPU")
    for x in (normal(2, 3, 4), normal(2, 50, 4), normal(2, 1, 4)):
        remote, result = context.create_tensor(ov.Type.f32, ov.Shape(x.shape), {}), ov.Tensor(np.zeros_like(x))
        request.set_tensor("y", remote)
        request.start_async([x])
        request.wait()
        remote.copy_to(result)
        np.testing.assert_array_equal(result.data, -x)


@pytest.mark.parametrize(
    ("is_padded", "rooms"), [(True, [64, 128, 4096, 128, 128]), (False, [64, 128, 4096, 4096, 4096])]
)
def test_a_capacity_is_at_most_twice_the_need_and_only_a_large_padded_one_shrinks(is_padded, rooms):
    positions = size("positions")
    capacity, found = Capacity(positions, is_padded, "own", 2**40), []
    capacity.hold(768, element_bytes=4)
    for needed in (0, 65, 2049, 100, 3):
        sizes = {positions.symbol: needed}
        assert capacity.define(sizes, is_needed=True) is None
        found.append(sizes[capacity.room.symbol])
    assert found == rooms
    assert "at most 2**30 elements" in capacity.define({positions.symbol: 2**22}, is_needed=True)


@pytest.mark.parametrize("dynamic", [(), (1,)])
@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_nonzero_runs_though_the_plugin_has_no_kernel_for_it(dtype, dynamic):
    x = (np.maximum(normal(2, 7, 3), 0) / 10).astype(dtype)
    session = PLUGIN.open(model_of(lambda p: ops.negative(ops.non_zero(p)), x, dynamic=dynamic))
    for given in [x, np.ones_like(x), *[x[:, :4].copy()] * bool(dynamic), np.zeros_like(x)]:
        PLUGIN.check(session(given)[0], -np.array(np.nonzero(given)))
