"""The verifier names each kind of damage, and the printer keeps users' names and shared work in bounds."""

from dataclasses import replace

import pytest

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import pipeline
from ov_mlir_ext.compiler.emit.arithmetic import ARITHMETIC
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.printer import Printer
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, arithmetic, node
from ov_mlir_ext.compiler.ir.scalar_ops import MLIR_OPS
from ov_mlir_ext.compiler.ir.verifier import verify
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.read import read, simplify
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import variable

OPTIONS = Options(offline_target("portable"))
TWO_MATMULS = """
func.func @f(%x: tensor<16x16xf32>) -> tensor<16x16xf32> {
  %0 = arith.constant dense<0.0> : tensor<16x16xf32>
  %y = linalg.matmul ins(%x, %x: tensor<16x16xf32>, tensor<16x16xf32>) outs(%0: tensor<16x16xf32>) -> tensor<16x16xf32>
  %z = linalg.matmul ins(%y, %x: tensor<16x16xf32>, tensor<16x16xf32>) outs(%0: tensor<16x16xf32>) -> tensor<16x16xf32>
  return %z : tensor<16x16xf32>
}"""


def graph():
    return read(simplify(TWO_MATMULS))


def first_input(function):
    return function.inputs[0].load(function.outputs[0].axes)


BAD_BODIES = {
    "depends on itself": lambda f, out: out.load(out.axes),
    "neither an input nor a constant": lambda f, out: Tensor(out.shape, out.dtype).load(out.axes),
    "which nothing binds": lambda f, out: f.inputs[0].load([variable("stray", 16), out.axes[1]]),
    "rank 2 with 1 indices": lambda f, out: f.inputs[0].load(out.axes[:1]),
    "unknown op math.guess": lambda f, out: node("math.guess", DType.F32, [first_input(f)]),
    "product where there is none": lambda f, out: PRODUCT,
}


@pytest.mark.parametrize("message", BAD_BODIES)
def test_a_damaged_graph(message):
    function = graph()
    verify(function, "read")
    function.outputs[0].redefine(BAD_BODIES[message](function, function.outputs[0]))
    with pytest.raises(CompileError, match=f"invalid after some_pass: .*{message}"):
        verify(function, "some_pass")


def with_product_as_operand(function):
    job = function.jobs[0]
    function.jobs[0] = replace(job, computation=replace(job.computation, left=PRODUCT))


BAD_JOBS = {
    "no earlier kernel writes": lambda f: f.jobs.reverse(),
    "is written twice": lambda f: f.jobs.append(f.jobs[-1]),
    "an output that no kernel writes": lambda f: f.jobs.pop(),
    "has no storage type": lambda f: f.storage.pop(f.jobs[0].result),
    "product where there is none": with_product_as_operand,
    "differs in type or rank": lambda f: setattr(f.outputs[0], "dtype", DType.I32),
}


@pytest.mark.parametrize("message", BAD_JOBS)
def test_damaged_kernels(message):
    function = graph()
    for stage in pipeline.run_passes(function, OPTIONS):
        verify(function, stage)
    BAD_JOBS[message](function)
    with pytest.raises(CompileError, match=message):
        verify(function, "some_pass")


def test_strict_mode_names_the_pass_at_fault(monkeypatch):
    def reverse_jobs(function, _):
        function.jobs.reverse()

    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, reverse_jobs))
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    with pytest.raises(CompileError, match="invalid after reverse_jobs"):
        pipeline.compile_text(TWO_MATMULS, OPTIONS)


def test_shared_work_is_printed_once_and_names_stay_on_their_line():
    function = graph()
    value = first_input(function)
    for _ in range(40):
        value = arithmetic("arith.mulf", value, value)
    function.outputs[0].redefine(value)
    function.outputs[0].origin = 'two\n"lines"'
    text = Printer().text(function)
    assert text.count("where") == 39
    assert '// "two\\n\\"lines\\""' in text


def test_every_op_of_the_ir_can_be_emitted():
    assert ARITHMETIC.keys() | {"arith.bitcast"} == MLIR_OPS  # that one shares the rule of vector.bitcast
