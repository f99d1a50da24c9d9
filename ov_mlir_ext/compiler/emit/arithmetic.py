"""OpenCL C for the `arith` and `math` ops, on scalars and vectors alike.

A boolean is an int, true being 1 in a scalar and -1 in a vector, as OpenCL's comparisons give them. An f16 or
bf16 value is its bits in a ushort, since not every device has `half`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.kernel import C_STORAGE

_NAMES = {**C_STORAGE, DType.BOOL: "int", DType.INDEX: "mlir_index"}


@dataclass(frozen=True)
class CType:
    dtype: DType
    width: int = 1

    @property
    def suffix(self) -> str:
        return str(self.width) if self.width > 1 else ""

    def __str__(self) -> str:
        return _NAMES[self.dtype] + self.suffix

    @property
    def unsigned(self) -> str:
        return "mlir_uindex" if self.dtype is DType.INDEX else f"u{self}"

    def cast(self, code: str, name: str = "") -> str:
        return f"convert_{name or self}({code})" if self.width > 1 else f"({name or self})({code})"


@dataclass(frozen=True)
class CValue:
    code: str
    type: CType

    def __str__(self) -> str:
        return self.code

    @property
    def unsigned(self) -> str:
        if self.type.dtype is DType.BOOL:
            return f"({self} & 1)"
        return f"as_{self.type.unsigned}({self})" if self.type.width > 1 else f"({self.type.unsigned}){self}"

    @property
    def signed(self) -> str:
        return f"-({self} & 1)" if self.type.dtype is DType.BOOL else self.code


def literal(number: float, dtype: DType) -> str:
    if dtype.is_float:
        text = "NAN" if math.isnan(number) else "INFINITY" if math.isinf(number) else f"{abs(number):.9e}f"
        return f"(-{text})" if math.copysign(1, number) < 0 else text
    if dtype in (DType.BOOL, DType.INDEX) and abs(number) < 2**31:
        text = str(abs(number) if dtype is DType.BOOL else number)
        return f"(mlir_index){text}" if dtype is DType.INDEX else text
    # The most negative value has no literal of its own.
    return f"({_NAMES[dtype]})({number + 1}L - 1)" if number < -(2**31) + 1 else f"({_NAMES[dtype]})({number})"


Rule = Callable[..., str]


def _infix(sign: str) -> Rule:
    return lambda _, a, b: f"{a} {sign} {b}"


def _unsigned(sign: str) -> Rule:
    return lambda result, a, b: result.cast(f"{a.unsigned} {sign} {b.unsigned}")


def _wrapping(sign: str) -> Rule:
    """A rule for integer arithmetic that wraps around.

    Data may overflow, which C defines only without a sign. Indices don't, and optimise better with one.
    """
    return lambda result, a, b: (_infix if result.dtype is DType.INDEX else _unsigned)(sign)(result, a, b)


def _builtin(name: str) -> Rule:
    return lambda _, *operands: f"{name}({', '.join(map(str, operands))})"


def _keeping_nan(name: str) -> Rule:
    return lambda _, a, b: f"select({name}({a}, {b}), {a} + {b}, isunordered({a}, {b}))"


def _select(result: CType, condition: CValue, a: CValue, b: CValue) -> str:
    if condition.type.width == 1:
        return f"{condition} ? {a} : {b}"
    mask = CType(DType(f"i{32 if result.dtype is DType.BOOL else result.dtype.bits}"), result.width)
    return f"select({b}, {a}, {mask.cast(condition.code)})"


_FLOAT_COMPARISONS = ["{0} < {0}", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"]
_FLOAT_COMPARISONS += ["islessgreater({0}, {1})", "isordered({0}, {1})"]
_INTEGER_COMPARISONS = ["==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">="]


def _compare_floats(_: CType, a: CValue, b: CValue, predicate: int) -> str:
    """Prints a comparison of floats. Each unordered predicate is the negation of an ordered one."""
    if predicate < len(_FLOAT_COMPARISONS):
        return _FLOAT_COMPARISONS[predicate].format(a, b)
    opposite = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}[predicate]
    return f"!({_FLOAT_COMPARISONS[opposite].format(a, b)})"


def _compare_integers(result: CType, a: CValue, b: CValue, predicate: int) -> str:
    left, right = (a.unsigned, b.unsigned) if predicate > 5 else (a.signed, b.signed)
    return result.cast(f"{left} {_INTEGER_COMPARISONS[predicate]} {right}")


def _integer_to_float(result: CType, integer: str) -> str:
    """Prints a conversion from an integer. MLIR folds a conversion to f32 and a rounding to 16 bits into one op."""
    wide = CType(DType.F32, result.width).cast(integer)
    return wide if result.dtype is DType.F32 else f"mlir_to_{result.dtype.value}_{result.width}({wide})"


# The rules that are right for f16 and bf16. Any other would compute on their bits as if those were integers.
HANDLES_16_BIT_FLOATS = {"arith.extf", "arith.truncf", "arith.select", "arith.sitofp", "arith.uitofp"}

_SAME_NAME = "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 floor fma"
_SAME_NAME += " isfinite isinf isnan log log10 log1p log2 round rsqrt sin sinh sqrt tan tanh trunc"

ARITHMETIC: dict[str, Rule] = {
    **{f"math.{name}": _builtin(name) for name in _SAME_NAME.split()},
    "math.absf": _builtin("fabs"),
    "math.absi": lambda result, a: result.cast(f"abs({a})"),
    "math.powf": _builtin("pow"),
    "math.roundeven": _builtin("rint"),
    "arith.addf": _infix("+"),
    "arith.subf": _infix("-"),
    "arith.mulf": _infix("*"),
    "arith.divf": _infix("/"),
    "arith.remf": _builtin("fmod"),
    "arith.negf": lambda _, a: f"-{a}",
    "arith.maxnumf": _builtin("fmax"),
    "arith.minnumf": _builtin("fmin"),
    "arith.maximumf": _keeping_nan("fmax"),
    "arith.minimumf": _keeping_nan("fmin"),
    "arith.addi": _wrapping("+"),
    "arith.subi": _wrapping("-"),
    "arith.muli": _wrapping("*"),
    "arith.shli": _unsigned("<<"),
    "arith.shrui": _unsigned(">>"),
    "arith.shrsi": _infix(">>"),
    "arith.divsi": _infix("/"),
    "arith.remsi": _infix("%"),
    "arith.divui": _unsigned("/"),
    "arith.remui": _unsigned("%"),
    "arith.andi": _infix("&"),
    "arith.ori": _infix("|"),
    "arith.xori": _infix("^"),
    "arith.maxsi": _builtin("max"),
    "arith.minsi": _builtin("min"),
    "arith.maxui": lambda result, a, b: result.cast(f"max({a.unsigned}, {b.unsigned})"),
    "arith.minui": lambda result, a, b: result.cast(f"min({a.unsigned}, {b.unsigned})"),
    "arith.select": _select,
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.extf": lambda result, a: f"mlir_from_{a.type.dtype.value}_{result.width}({a})",
    "arith.truncf": lambda result, a: f"mlir_to_{result.dtype.value}_{result.width}({a})",
    **dict.fromkeys(["arith.extsi", "arith.trunci", "arith.index_cast"], lambda t, a: t.cast(a.signed)),
    **dict.fromkeys(["arith.extui", "arith.index_castui"], lambda t, a: t.cast(a.unsigned)),
    "arith.sitofp": lambda result, a: _integer_to_float(result, a.signed),
    "arith.uitofp": lambda result, a: _integer_to_float(result, a.unsigned),
    "arith.fptosi": lambda result, a: f"convert_{result}_sat({a})",
    "arith.fptoui": lambda result, a: result.cast(f"convert_{result.unsigned}_sat({a})"),
}
