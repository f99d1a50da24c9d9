import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

from ov_mlir_ext import CompileError, InputError, compile_mlir
from ov_mlir_ext.op.devices import default_device
from support.models import normal, softmax
from support.routes import EVALUATE, launches

NAMED_OPS = """
func.func @layer(%a: tensor<?x24xf32>, %b: tensor<24x40xf32>) -> (tensor<?x40xf32>, tensor<40xf32>) {
  %c0 = arith.constant 0 : index
  %one = arith.constant 1.0 : f32
  %rows = tensor.dim %a, %c0 : tensor<?x24xf32>
  %blank = tensor.empty(%rows) : tensor<?x40xf32>
  %ones = linalg.fill ins(%one : f32) outs(%blank : tensor<?x40xf32>) -> tensor<?x40xf32>
  %product = linalg.matmul ins(%a, %b : tensor<?x24xf32>, tensor<24x40xf32>) outs(%ones : tensor<?x40xf32>) -> tensor<?x40xf32>
  %weights = linalg.softmax dimension(1) ins(%product : tensor<?x40xf32>) outs(%blank : tensor<?x40xf32>) -> tensor<?x40xf32>
  %start = arith.constant dense<0.5> : tensor<40xf32>
  %sums = linalg.reduce { arith.addf } ins(%product : tensor<?x40xf32>) outs(%start : tensor<40xf32>) dimensions = [0]
  return %weights, %sums : tensor<?x40xf32>, tensor<40xf32>
}"""

GENERIC = """
#each = affine_map<(i, j) -> (i, j)>
func.func @mix(%x: tensor<3x4xi32>) -> tensor<2x7xi32> {
  %table = arith.constant dense<[5, -7, 11, 2]> : tensor<4xi32>
  %blank = tensor.empty() : tensor<3x4xi32>
  %mixed = linalg.generic {indexing_maps = [#each, affine_map<(i, j) -> (3 - j)>, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %table : tensor<3x4xi32>, tensor<4xi32>) outs(%blank : tensor<3x4xi32>) {
  ^bb0(%a: i32, %b: i32, %out: i32):
    %i = linalg.index 0 : index
    %row = arith.index_cast %i : index to i32
    %quotient = arith.floordivsi %a, %b : i32
    %sum = arith.addi %quotient, %row : i32
    linalg.yield %sum : i32
  } -> tensor<3x4xi32>
  %flat = tensor.collapse_shape %mixed [[0, 1]] : tensor<3x4xi32> into tensor<12xi32>
  %halves = tensor.expand_shape %flat [[0, 1]] output_shape [2, 6] : tensor<12xi32> into tensor<2x6xi32>
  %part = tensor.extract_slice %halves[1, 0] [1, 3] [1, 2] : tensor<2x6xi32> to tensor<3xi32>
  %nines = arith.constant dense<9> : tensor<2x7xi32>
  %result = tensor.insert_slice %part into %nines[0, 1] [1, 3] [1, 2] : tensor<3xi32> into tensor<2x7xi32>
  return %result : tensor<2x7xi32>
}"""


def test_named_ops_with_a_dynamic_size():
    function, b = compile_mlir(NAMED_OPS), normal(24, 40)
    for rows in (1, 70):
        product = normal(rows, 24).astype(np.float64) @ b + 1
        with launches() as seen:
            weights, sums = function(normal(rows, 24), b)
        EVALUATE.check(weights, softmax(product))
        EVALUATE.check(sums, product.sum(0) + 0.5)
        assert [name for _, name in seen].count("contraction") == 1


def test_a_generic_with_constants_and_slices_on_a_users_queue():
    queue = cl.CommandQueue(default_device().context)
    x = np.arange(-30, 30, 5, dtype=np.int32).reshape(3, 4)
    expected = np.full((2, 7), 9)
    expected[0, 1::2] = (x // [2, 11, -7, 5] + np.arange(3)[:, None]).reshape(2, 6)[1, ::2]
    with launches() as seen:
        result = compile_mlir(GENERIC, queue)(cl_array.to_device(queue, x))
    assert {own.int_ptr for own, _ in seen} == {queue.int_ptr}
    np.testing.assert_array_equal(result.get(), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GENERIC.replace("arith.addi %quotient, %row", "math.ipowi %quotient, %row"),
            r"at line 12, column \d+: math.ipowi",
        ),
        (NAMED_OPS.replace("arith.addf", "arith.subf"), "at line 11.* a reduction must combine"),
        (NAMED_OPS.replace("f32", "f64"), "the type f64 isn't supported"),
        (NAMED_OPS.replace("return", "retrn"), "not valid"),
        (NAMED_OPS + GENERIC, "exactly one public function"),
        (
            "func.func private @outside(tensor<1xf32>) -> tensor<1xf32>\n"
            "func.func @f(%x: tensor<1xf32>) -> tensor<1xf32> {\n"
            "%y = call @outside(%x) : (tensor<1xf32>) -> tensor<1xf32>\nreturn %y : tensor<1xf32> }",
            "at line 3.*func.call",
        ),
    ],
    ids=["op", "reduction", "type", "syntax", "two functions", "call"],
)
def test_unsupported_ir_is_refused_at_its_location(text, message):
    with pytest.raises(CompileError, match=message):
        compile_mlir(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([normal(2, 24)], "takes 2 inputs"),
        ([normal(2, 25), normal(24, 40)], r"input 0 must have shape \[\?,24\]"),
        ([normal(2, 24), normal(24, 40, dtype=np.float64)], "argument 1 must have the type float32"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        compile_mlir(NAMED_OPS)(*arguments)


@pytest.mark.parametrize("count", [7, 64])
@pytest.mark.parametrize(
    ("op", "source", "dtype"), [("sitofp", "i32", np.int32), ("uitofp", "i8", np.uint8), ("uitofp", "i1", bool)]
)
@pytest.mark.parametrize("narrow", ["f16", "bf16"])
def test_integers_that_are_stored_as_16_bit_floats(narrow, op, source, dtype, count):
    given, result = (f"tensor<{count}x{type_}>" for type_ in (source, narrow))
    body = f"%y = arith.{op} %x : {given} to {result} return %y : {result}"
    x = (np.arange(count) - 3).astype(dtype)
    actual = compile_mlir(f"func.func @f(%x: {given}) -> {result} {{ {body} }}")(x)
    np.testing.assert_array_equal(actual.astype(np.float64), x.astype(np.float64))
