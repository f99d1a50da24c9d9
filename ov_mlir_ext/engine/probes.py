"""The self-check's test programs, with NumPy references. Between them they call every primitive of every target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

import ml_dtypes
import numpy as np

from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.pipeline import compile_cached
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.program.program import Program

# Relative L2 errors. A wrong lane layout or conversion gives errors near 1.
_TOLERANCES = {DType.F32: 1e-4, DType.F16: 2e-3, DType.BF16: 1.6e-2}


@dataclass(frozen=True)
class Probe:
    """A test program with its data.

    `inputs` are the bytes of the arguments. `expected` gives each result's name, value and tolerance, in order.
    """

    text: str
    options: Options
    shapes: tuple[tuple[int, ...], ...]
    inputs: list[np.ndarray] = field(repr=False)
    expected: dict[str, tuple[np.ndarray, float]] = field(repr=False)

    @property
    def program(self) -> Program:
        """The launches that have work at the probe's shapes. Building the others would only delay the first model."""
        whole = compile_cached(self.text, self.options)
        values = whole.bind(self.shapes)
        return replace(whole, launches=tuple(launch for launch in whole.launches if values(launch.groups)))


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


# Ragged edges, a dynamic size, and an epilogue with an exponential and a division.
_MATMUL = """
!x = tensor<?x147x64xT>
!y = tensor<?x147x64xf32>
func.func @self_check(%x: !x, %w: tensor<?x64x64xT>) -> !x {
  %c0 = arith.constant 0 : index
  %scale = arith.constant 0.125 : f32
  %one = arith.constant 1.0 : f32
  %batch = tensor.dim %x, %c0 : !x
  %blank = tensor.empty(%batch) : !y
  %product = linalg.batch_matmul ins(%x, %w : !x, tensor<?x64x64xT>) outs(%blank : !y) -> !y
  %sigmoid = linalg.map ins(%product : !y) outs(%x : !x) (%sum: f32, %unused: T) {
    %scaled = arith.mulf %sum, %scale : f32
    %power = math.exp %scaled : f32
    %divisor = arith.addf %power, %one : f32
    %wide = arith.divf %one, %divisor : f32
    NARROW
  }
  return %sigmoid : !x
}"""
_ATTENTION = """
!x = tensor<?x147x64xT>
!y = tensor<?x147x64xf32>
func.func @self_check(%x: !x) -> !y {
  %c0 = arith.constant 0 : index
  %scale = arith.constant 0.125 : f32
  %batch = tensor.dim %x, %c0 : !x
  %blank = tensor.empty(%batch) : !y
  %attended = "ov_mlir_ext.attention"(%x, %x, %x, %scale, %blank) {causal = true} : (!x, !x, !x, f32, !y) -> !y
  return %attended : !y
}"""


def matmul(target: Target, dtype: DType) -> Probe:
    rng, name = np.random.default_rng(0), dtype.value
    narrow = f"%narrow = arith.truncf %wide : f32 to {name}\n    linalg.yield %narrow : {name}"
    text = _MATMUL.replace("NARROW", "linalg.yield %wide : f32" if dtype is DType.F32 else narrow).replace("T", name)
    shapes = ((2, 147, 64), (2, 64, 64))
    inputs = [rng.standard_normal(shape).astype(numpy_type(dtype)) for shape in shapes]
    x, w = (array.astype(np.float64) for array in inputs)
    expected = {f"{name} MatMul": (1 / (np.exp(x @ w / 8) + 1), _TOLERANCES[dtype])}
    return Probe(text, Options(target, is_draft=True), shapes, inputs, expected)


def attention(target: Target, dtype: DType) -> Probe:
    given = np.random.default_rng(0).standard_normal((2, 147, 64)).astype(numpy_type(dtype))
    x, text = given.astype(np.float64), _ATTENTION.replace("T", dtype.value)
    expected = _softmax(np.where(np.tri(147, dtype=bool), x @ x.mT / 8, -np.inf)) @ x, _TOLERANCES[dtype]
    return Probe(text, Options(target), (x.shape,), [given], {f"{dtype.value} attention": expected})


# A softmax from f16 to bf16, and two GEMVs of bf16 rows with unsigned plus signed weights, one of them clamped.
_CONVERSIONS = """
!w4 = tensor<24x256xi4>
!w8 = tensor<24x256xi8>
!sums = tensor<2x24xf32>
#rows = affine_map<(m, n, k) -> (m, k)>
#weights = affine_map<(m, n, k) -> (n, k)>
#gemv = {indexing_maps = [#rows, #weights, #weights, affine_map<(m, n, k) -> (m, n)>],
         iterator_types = ["parallel", "parallel", "reduction"]}
func.func @self_check(%h: tensor<5x200xf16>, %x: tensor<2x256xbf16>, %u4: !w4 {ov_mlir_ext.packed},
                      %i4: !w4 {ov_mlir_ext.packed}, %u8: !w8, %i8: !w8)
    -> (tensor<5x200xbf16>, !sums, tensor<2x24xf16>) {
  %wide = arith.extf %h : tensor<5x200xf16> to tensor<5x200xf32>
  %soft = linalg.softmax dimension(1) ins(%wide : tensor<5x200xf32>) outs(%wide : tensor<5x200xf32>)
    -> tensor<5x200xf32>
  %narrow = arith.truncf %soft : tensor<5x200xf32> to tensor<5x200xbf16>
  %zeros = arith.constant dense<0.0> : !sums
GEMVS
  %lowest = arith.constant dense<-900.0> : !sums
  %highest = arith.constant dense<900.0> : !sums
  %raised = arith.maximumf %sums8, %lowest : !sums
  %clamped = arith.minimumf %raised, %highest : !sums
  %halves = arith.truncf %clamped : !sums to tensor<2x24xf16>
  return %narrow, %sums4, %halves : tensor<5x200xbf16>, !sums, tensor<2x24xf16>
}"""
_GEMV = """
  %sumsN = linalg.generic #gemv ins(%x, %uN, %iN : tensor<2x256xbf16>, !wN, !wN) outs(%zeros : !sums) {
  ^bb0(%row: bf16, %unsigned: iN, %signed: iN, %sum: f32):
    %left = arith.extf %row : bf16 to f32
    %first = arith.uitofp %unsigned : iN to f32
    %second = arith.sitofp %signed : iN to f32
    %right = arith.addf %first, %second : f32
    %term = arith.mulf %left, %right : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> !sums"""


def conversions(target: Target) -> Probe:
    rng = np.random.default_rng(0)
    halves = rng.standard_normal((5, 200)).astype(np.float16)
    rows = rng.standard_normal((2, 256)).astype(numpy_type(DType.BF16))
    inputs: list[np.ndarray] = [halves, rows]
    expected = {"softmax from f16 to bf16": (_softmax(halves.astype(np.float64)), _TOLERANCES[DType.BF16])}
    packers: dict[int, Callable[[np.ndarray], np.ndarray]] = {
        4: _in_nibbles,
        8: lambda values: values,
    }
    for bits, pack in packers.items():
        unsigned, signed = rng.integers(0, 2**bits, (24, 256)), rng.integers(0, 2**bits, (24, 256)) - 2 ** (bits - 1)
        inputs += [pack(values).astype(np.uint8) for values in (unsigned, signed)]
        sums = rows.astype(np.float64) @ (unsigned + signed).T
        expected[f"{bits}-bit MatMul"] = sums.clip(-900, 900) if bits == 8 else sums, _TOLERANCES[DType.F16]
    text = _CONVERSIONS.replace("GEMVS", "".join(_GEMV.replace("N", str(bits)) for bits in packers))
    shapes = (halves.shape, rows.shape, *[(24, 256)] * 4)
    return Probe(text, Options(target, constants=frozenset(range(2, 6))), shapes, inputs, expected)


# Rows of f16 times 4-bit or 8-bit weights with a scale for each column, clamped.
_COMPRESSED = """
!sums = tensor<ROWSx24xf32>
#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
#same = affine_map<(n, k) -> (n, k)>
func.func @self_check(%x: tensor<ROWSxDEPTHxf16>, %codes: tensor<24xDEPTHxCODE> PACKED,
                      %scales: tensor<24xf16>) -> !sums {
  %blank = tensor.empty() : tensor<24xDEPTHxf16>
  %weights = linalg.generic {indexing_maps = [#same, affine_map<(n, k) -> (n)>, #same],
                             iterator_types = ["parallel", "parallel"]}
      ins(%codes, %scales : tensor<24xDEPTHxCODE>, tensor<24xf16>) outs(%blank : tensor<24xDEPTHxf16>) {
  ^bb0(%code: CODE, %scale: f16, %unused: f16):
    %value = arith.sitofp %code : CODE to f16
    %scaled = arith.mulf %value, %scale : f16
    linalg.yield %scaled : f16
  } -> tensor<24xDEPTHxf16>
  %zeros = arith.constant dense<0.0> : !sums
  %limit = arith.constant dense<40.0> : !sums
  %sums = linalg.contract indexing_maps = #maps ins(%x, %weights : tensor<ROWSxDEPTHxf16>, tensor<24xDEPTHxf16>)
      outs(%zeros : !sums) -> !sums
  %raised = arith.maximumf %sums, %zeros : !sums
  %clamped = arith.minimumf %raised, %limit : !sums
  return %clamped : !sums
}"""


def compressed(target: Target, count: int, bits: int, depth: int) -> Probe:
    rng = np.random.default_rng(0)
    rows, scales = (rng.standard_normal(shape).astype(np.float16) for shape in ((count, depth), (24,)))
    codes = rng.integers(-8, 8, (24, depth))
    expected = np.clip(rows.astype(np.float64) @ codes.T * scales, 0, 40)
    text = _COMPRESSED.replace("ROWS", str(count)).replace("DEPTH", str(depth)).replace("CODE", f"i{bits}")
    return Probe(
        text.replace("PACKED", "{ov_mlir_ext.packed}" * (bits == 4)),
        Options(target, constants=frozenset([1, 2])),
        (rows.shape, codes.shape, scales.shape),
        [rows, (_in_nibbles(codes) if bits == 4 else codes).astype(np.uint8), scales],
        {f"{bits}-bit MatMul of {count} f16 rows": (expected, _TOLERANCES[DType.F16])},
    )


def _in_nibbles(values: np.ndarray) -> np.ndarray:
    return np.asarray(values[:, ::2] & 15 | (values[:, 1::2] & 15) << 4)


# Two GEMVs of one input, which share a launch, and a GEMM whose f32 operands are rounded to f16 under watch.
_WATCHED = """
!x = tensor<2x64xf32>
!w = tensor<64x64xf32>
func.func @self_check(%x: !x, %v: !w, %w: !w) -> (!x, !x, !w) {
  %zeros = arith.constant dense<0.0> : !x
  %more_zeros = arith.constant dense<0.0> : !w
  %first = linalg.matmul ins(%x, %v : !x, !w) outs(%zeros : !x) -> !x
  %second = linalg.matmul ins(%x, %w : !x, !w) outs(%zeros : !x) -> !x
  %third = linalg.matmul ins(%v, %w : !w, !w) outs(%more_zeros : !w) -> !w
  return %first, %second, %third : !x, !x, !w
}"""


def watched(target: Target) -> Probe:
    rng, shapes = np.random.default_rng(0), ((2, 64), (64, 64), (64, 64))
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    x, v, w = (array.astype(np.float64) for array in inputs)
    products = {"first joined GEMV": x @ v, "second joined GEMV": x @ w, "watched MatMul": v @ w}
    expected = {name: (product, _TOLERANCES[DType.F16]) for name, product in products.items()}
    return Probe(_WATCHED, Options(target, "f16", f16_range=F16Range.WATCHED), shapes, inputs, expected)


# Signed and unsigned bytes times signed ones.
_BYTES = """
!x = tensor<37x160xf32>
!w = tensor<40x160xf32>
!y = tensor<37x40xf32>
#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
func.func @self_check(%x: tensor<37x160xi8>, %w: tensor<40x160xi8>) -> (!y, !y) {
  %zeros = arith.constant dense<0.0> : !y
  %right = arith.sitofp %w : tensor<40x160xi8> to !w
  %signed = arith.sitofp %x : tensor<37x160xi8> to !x
  %unsigned = arith.uitofp %x : tensor<37x160xi8> to !x
  %first = linalg.contract indexing_maps = #maps ins(%signed, %right : !x, !w) outs(%zeros : !y) -> !y
  %second = linalg.contract indexing_maps = #maps ins(%unsigned, %right : !x, !w) outs(%zeros : !y) -> !y
  return %first, %second : !y, !y
}"""


def int8(target: Target) -> Probe:
    x, w = (np.random.default_rng(rows).integers(-128, 128, (rows, 160), np.int8) for rows in (37, 40))
    expected = {f"{left.dtype} MatMul": (left.astype(np.float64) @ w.T, 0.0) for left in (x, x.view(np.uint8))}
    return Probe(_BYTES, Options(target, constants=frozenset([1])), (x.shape, w.shape), [x, w], expected)


_FP8 = """
#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
!x = tensor<37x160xf32>
!y = tensor<37x37xf32>
func.func @self_check(%codes: tensor<37x160xi8>) -> !y {
  %blank = tensor.empty() : !x
  %x = linalg.map ins(%codes : tensor<37x160xi8>) outs(%blank : !x) (%code: i8, %unused: f32) {
    %narrow = arith.bitcast %code : i8 to f8E4M3FN
    %wide = arith.extf %narrow : f8E4M3FN to f32
    linalg.yield %wide : f32
  }
  %zeros = arith.constant dense<0.0> : !y
  %product = linalg.contract indexing_maps = #maps ins(%x, %x : !x, !x) outs(%zeros : !y) -> !y
  return %product : !y
}"""


def fp8(target: Target) -> Probe:
    x = np.random.default_rng(0).standard_normal((37, 160)).astype(ml_dtypes.float8_e4m3fn)
    expected = x.astype(np.float64) @ x.astype(np.float64).T, _TOLERANCES[DType.F16]
    return Probe(_FP8, Options(target), (x.shape,), [x.view(np.uint8)], {"fp8 MatMul": expected})


# Products that each read all that the one before wrote, from many work-groups, in buffers that are used again.
_CHAIN = """
!x = tensor<ROWSx512xf32>
!w = tensor<512x512xf32>
#maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
func.func @self_check(%x0: !x, %w: !w) -> !x {
  %zeros = arith.constant dense<0.0> : !x
STEPS  return %xLAST : !x
}"""
_STEP = "  %x{} = linalg.contract indexing_maps = #maps ins(%x{}, %w : !x, !w) outs(%zeros : !x) -> !x\n"
_STEPS = {DType.F32: 24, DType.F16: 8}


def chain(target: Target, rows: int, dtype: DType) -> Probe:
    """A chain of GEMVs, or with many rows one of GEMMs that each have a compute unit alone."""
    rng, steps = np.random.default_rng(0), _STEPS[dtype]
    x, w = rng.standard_normal((rows, 512), np.float32), rng.standard_normal((512, 512), np.float32) / 23
    expected = reduce(np.matmul, [w.T] * steps, x.astype(np.float64)), _TOLERANCES[dtype]
    text = _CHAIN.replace("STEPS", "".join(_STEP.format(n + 1, n) for n in range(steps)))
    text = text.replace("LAST", str(steps)).replace("ROWS", str(rows))
    options = Options(target, dtype.value, constants=frozenset([1]))
    return Probe(text, options, (x.shape, w.shape), [x, w], {f"chain of {rows}-row products": expected})
