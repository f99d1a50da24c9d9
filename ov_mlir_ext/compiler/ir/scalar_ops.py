"""The ops that a scalar may have. `scalar.py` says what ours mean; the others are MLIR's."""

_MATH = """absf absi acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 floor
fma isfinite isinf isnan log log10 log1p log2 powf round roundeven rsqrt sin sinh sqrt tan tanh trunc"""
_ARITH = """addf subf mulf divf remf negf maxnumf minnumf maximumf minimumf cmpf extf truncf
addi subi muli divsi remsi divui remui shli shrui shrsi andi ori xori maxsi minsi maxui minui cmpi extsi extui trunci
select sitofp uitofp fptosi fptoui index_cast index_castui bitcast"""
_OURS = """constant index load choose let placed reduce retype multiply_add field nibble from_e4m3 from_e5m2 attention
scan sort scatter recurrence part slot product value"""

# The ops that turn a byte into a float, each with the matrix instructions' name for such bytes.
BYTE_TYPES = {"arith.sitofp": "s8", "arith.uitofp": "u8", "from_e4m3": "e4m3", "from_e5m2": "e5m2"}
FP8_OPS = ("from_e4m3", "from_e5m2")
MLIR_OPS = frozenset([*(f"math.{name}" for name in _MATH.split()), *(f"arith.{name}" for name in _ARITH.split())])
SCALAR_OPS = MLIR_OPS | frozenset(_OURS.split())
