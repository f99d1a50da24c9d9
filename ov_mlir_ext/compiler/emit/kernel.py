"""Prints a scheduled kernel's MLIR as OpenCL C, one rule an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.emit.arithmetic import ARITHMETIC, HANDLES_16_BIT_FLOATS, CType, CValue, literal
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.schedules.building.builder import Scheduled
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.kernel import Kernel

# A rule returns the C expression for the op's result, or writes statements itself and returns None.
Rule = Callable[..., str | None]
_RULES: dict[str, Rule] = {}


def _prints(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _c_type(type_: Any) -> CType:
    """The C type for an MLIR type, or for a memref that of its elements."""
    if isinstance(type_, ir.MemRefType):
        type_ = type_.element_type
    if isinstance(type_, ir.VectorType):
        return CType(DType(str(type_.element_type)), type_.shape[0])
    return CType(DType(str(type_)))


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.values: dict[mlir.Value, CValue] = {}
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text + "\n")

    def name(self, value: mlir.Value, code: str = "", prefix: str = "v") -> CValue:
        self.values[value] = CValue(code or f"{prefix}{len(self.values)}", _c_type(value.type))
        return self.values[value]

    def block(self, block: Any) -> None:
        for operation in mlir.operations(block):
            code = self._code(operation, [self.values[value] for value in operation.operands])
            if code is not None:
                result = self.name(operation.results[0])
                self.line(f"{result.type} {result} = {code};")

    def nested(self, opening: str, block: Any) -> None:
        self.line(opening + " {")
        self.depth += 1
        self.block(block)
        self.depth -= 1
        self.line("}")

    def _code(self, operation: Operation, operands: list[CValue]) -> str | None:
        name = operation.name
        if name in _RULES:
            return _RULES[name](self, operation, *operands)
        result = _c_type(operation.results[0].type) if name in ARITHMETIC else None
        types = {type_.dtype for type_ in (result, *(operand.type for operand in operands)) if type_}
        if not result or name not in (
            ARITHMETIC if types.isdisjoint((DType.F16, DType.BF16)) else HANDLES_16_BIT_FLOATS
        ):
            raise CompileError(f"there is no OpenCL for {name}:\n  {operation}")
        predicate = [int(operation.attributes["predicate"].value)] if name.startswith("arith.cmp") else []
        return ARITHMETIC[name](result, *operands, *predicate)


@_prints("arith.constant")
def _constant(p: _Printer, operation: Operation) -> None:
    value, type_ = operation.attributes["value"], _c_type(operation.results[0].type)
    if type_.width == 1:
        numbers = [value.value]
    elif value.is_splat:
        numbers = [value.get_splat_value().value]
    else:  # the bindings can't index bf16 elements, but they can index what they widen to
        numbers = [value[n] for n in range(type_.width)]
    is_half = type_.dtype in (DType.F16, DType.BF16)
    literal_type = CType(DType.F32, type_.width) if is_half else type_
    parts = [literal(n if literal_type.dtype.is_float else int(n), literal_type.dtype) for n in numbers]
    code = parts[0] if literal_type.width == 1 else _vector(literal_type, parts)
    p.name(operation.results[0], f"mlir_to_{type_.dtype.value}_{type_.width}({code})" if is_half else code)


def _vector(type_: CType, parts: list[str]) -> str:
    sign = "-" if type_.dtype is DType.BOOL else ""
    return f"(({type_})({', '.join(sign + part for part in parts)}))"


@_prints("vector.broadcast", "vector.from_elements")
def _from_elements(p: _Printer, operation: Operation, *parts: CValue) -> str:
    return _vector(_c_type(operation.results[0].type), [part.code for part in parts])


@_prints("vector.extract")
def _extract(p: _Printer, operation: Operation, vector: CValue) -> None:
    element = f"{vector}.s{operation.attributes['static_position'][0]:x}" if vector.type.width > 1 else vector.code
    p.name(operation.results[0], f"(-{element})" if vector.type.dtype is DType.BOOL else element)


@_prints("vector.bitcast", "arith.bitcast")
def _bitcast(p: _Printer, operation: Operation, vector: CValue) -> str:
    return f"as_{_c_type(operation.results[0].type)}({vector})"


@_prints("math.fma")
def _multiply_add(p: _Printer, operation: Operation, a: CValue, b: CValue, c: CValue) -> str:
    return f"{'MLIR_MAD' if 'contract' in str(operation.attributes['fastmath']) else 'fma'}({a}, {b}, {c})"


@_prints("arith.floordivsi")
def _floor_divide(p: _Printer, operation: Operation, a: CValue, b: CValue) -> str:
    return f"mlir_floor_divide({a}, {b})"


@_prints("gpu.thread_id", "gpu.block_id", "gpu.grid_dim")
def _work_item(p: _Printer, operation: Operation) -> str:
    functions = {"gpu.thread_id": "get_local_id", "gpu.block_id": "get_group_id", "gpu.grid_dim": "get_num_groups"}
    return f"{functions[operation.name]}(0)"


@_prints("gpu.subgroup_id")
def _sub_group(p: _Printer, operation: Operation) -> str:
    return "get_sub_group_id()"


@_prints("gpu.barrier")
def _barrier(p: _Printer, operation: Operation) -> None:
    p.line(f"barrier(CLK_{'GLOBAL' if 'global' in operation.attributes else 'LOCAL'}_MEM_FENCE);")


@_prints("memref.generic_atomic_rmw")
def _atomic_update(p: _Printer, operation: Operation, memory: CValue, offset: CValue) -> None:
    """Prints an atomic update as a loop of compare-and-swap, which serves every combiner."""
    block = mlir.body(operation)
    old = p.name(block.arguments[0])
    p.name(operation.results[0], f"{memory} + {offset}")
    p.nested(f"for ({old.type} {old} = {memory}[{offset}];;)", block)


@_prints("memref.atomic_yield")
def _swap(p: _Printer, operation: Operation, new: CValue) -> None:
    place, old = p.values[operation.parent.results[0]], p.values[mlir.body(operation.parent).arguments[0]]
    swap, word = ("atom_cmpxchg", "long") if new.type.dtype.bits == 64 else ("atomic_cmpxchg", "int")
    p.line(f"{word} seen = {swap}((volatile __global {word}*)({place}), as_{word}({old}), as_{word}({new}));")
    p.line(f"if (seen == as_{word}({old})) break;")
    p.line(f"{old} = as_{new.type}(seen);")


@_prints("gpu.dynamic_shared_memory")
def _local_memory(p: _Printer, operation: Operation) -> None:
    p.name(operation.results[0], "local_memory")


@_prints("memref.view")
def _view(p: _Printer, operation: Operation, memory: CValue, offset: CValue, *_: CValue) -> None:
    if _is_input(memory):
        view = p.name(operation.results[0], prefix=f"{memory}_as")
        p.line(f"const __global {view.type}* {view} = (const __global {view.type}*)({memory} + {offset});")
        p.line(f"const int {view}_ALIGNED = {memory}_ALIGNED, {view}_ON_A_LINE = {memory}_ON_A_LINE;")
        return
    view = p.name(operation.results[0], prefix="tile")
    p.line(f"__local {view.type}* {view} = (__local {view.type}*)((__local char*){memory} + {offset});")


@_prints("memref.cast")
def _same_memory(p: _Printer, operation: Operation, memory: CValue) -> None:
    p.name(operation.results[0], memory.code)


@_prints("memref.alloca")
def _registers(p: _Printer, operation: Operation) -> None:
    array = p.name(operation.results[0], prefix="registers")
    p.line(f"{array.type} {array}[{operation.results[0].type.shape[0]}] __attribute__((aligned(64)));")


def _address_space(memory: CValue) -> str:
    return {"out": "__global", "til": "__local", "reg": "__private"}[memory.code[:3]]


def _is_input(memory: CValue) -> bool:
    return memory.code.startswith("in")


@_prints("memref.load")
def _load(p: _Printer, operation: Operation, memory: CValue, offset: CValue) -> str:
    if not _is_input(memory):
        return f"{memory}[{offset}]"
    if memory.type.dtype is DType.F32:
        return f"MLIR_READ_FLOAT({memory}, {offset})"
    return f"MLIR_LOAD_ONE({memory.type}, {memory} + {offset})"


@_prints("memref.store")
def _store(p: _Printer, operation: Operation, value: CValue, memory: CValue, offset: CValue) -> None:
    p.line(f"{memory}[{offset}] = {value};")


def _access_type(type_: CType) -> str:
    """The C type through which a vector is loaded or stored.

    Sixteen bytes of narrow elements take one instruction only if they are accessed as a uint4.
    """
    return "uint4" if type_.width * type_.dtype.bits == 128 and type_.dtype.bits < 32 else str(type_)


@_prints("vector.load")
def _load_vector(p: _Printer, operation: Operation, memory: CValue, offset: CValue) -> str:
    type_ = _c_type(operation.results[0].type)
    if not _is_input(memory):
        return f"as_{type_}(*({_address_space(memory)} {_access_type(type_)}*)({memory} + {offset}))"
    if type_.dtype is DType.F32:
        return f"MLIR_READ_FLOATS({type_.width}, {memory}, {offset})"
    is_once = "nontemporal" in operation.attributes and operation.attributes["nontemporal"].value
    if is_once and type_.width * type_.dtype.bits == 128:
        return f"MLIR_READ_ONCE({type_}, {type_.width}, {memory}, {offset})"
    return f"MLIR_READ({type_}, {_access_type(type_)}, {type_.width}, {memory}, {offset})"


@_prints("vector.store")
def _store_vector(p: _Printer, operation: Operation, value: CValue, memory: CValue, offset: CValue) -> None:
    space, access = _address_space(memory), _access_type(value.type)
    if memory.code == "out":
        p.line(f"MLIR_WRITE({access}, {value.type.width}, {offset}, {value});")
    else:
        p.line(f"*({space} {access}*)({memory} + {offset}) = as_{access}({value});")


@_prints("func.call")
def _primitive(p: _Printer, operation: Operation, *operands: CValue) -> str | None:
    code = f"{operation.attributes['callee'].value.partition('.')[0]}({', '.join(map(str, operands))})"
    if not operation.results:
        p.line(code + ";")
    return code if operation.results else None


@_prints("scf.for")
def _loop(p: _Printer, operation: Operation, start: CValue, stop: CValue, step: CValue) -> None:
    block = mlir.body(operation)
    index = p.name(block.arguments[0], prefix="i")
    if "unroll" in operation.attributes:
        times = int(operation.attributes["unroll"].value)
        p.line(f"#pragma unroll {times}" if times else "MLIR_UNROLL")
    p.nested(f"for (mlir_index {index} = {start}; {index} < {stop}; {index} += {step})", block)


@_prints("scf.if")
def _branch(p: _Printer, operation: Operation, condition: CValue) -> None:
    for result in map(p.name, operation.results):
        p.line(f"{result.type} {result};")
    p.nested(f"if ({condition})", mlir.body(operation))
    if len(operation.regions[1].blocks):
        p.nested("else", mlir.body(operation, 1))


@_prints("scf.yield", "func.return")
def _leave(p: _Printer, operation: Operation, *values: CValue) -> None:
    for result, value in zip(operation.parent.results, values, strict=True):
        p.line(f"{p.values[result]} = {value};")


def _register_limit(scheduled: Scheduled, target: Target) -> int | None:
    if (limits := target.register_limits) is None or scheduled.occupancy == 1:
        return None
    limit = limits.of_a_compute_unit // (scheduled.occupancy * scheduled.group_size) // 8 * 8
    return limit if limit < limits.of_a_thread else None


def emit(scheduled: Scheduled, target: Target) -> Kernel:
    printer = _Printer()
    block = mlir.body(next(mlir.operations(scheduled.module.body)))
    names = [f"in{n}" for n in range(len(scheduled.inputs))]
    place = len(names) - scheduled.reads_sizes
    names[place:place] = [f"out{n or ''}" for n in range(1 + len(scheduled.more_outputs))]
    names += ["notes", "sample"] * bool(scheduled.notes)
    for argument, name in zip(block.arguments, names, strict=True):
        printer.name(argument, name)
    printer.block(block)
    head = "" if scheduled.is_phase else declarations(scheduled, target)
    return finished(scheduled, target, head + "".join(printer.lines))


def declarations(scheduled: Scheduled, target: Target) -> str:
    """What must stand at the start of the kernel's function."""
    aligned = f"__attribute__((aligned({target.local_alignment})))"
    local = f"  __local uint4 local_memory[{scheduled.local_bytes // 16}] {aligned};\n" * bool(scheduled.local_bytes)
    return local + f"  MLIR_BEGIN_KERNEL({scheduled.group_size})\n" * bool(scheduled.primitives and target.primitives)


def finished(scheduled: Scheduled, target: Target, body: str) -> Kernel:
    multiplies = any(name.startswith(("mma", "product")) for name in scheduled.primitives)
    limit = _register_limit(scheduled, target)
    option = f" {target.register_limits.option.format(limit)}" if limit and target.register_limits else ""
    options = target.matrix_options * multiplies, target.exact_division_option * scheduled.divides_exactly
    is_large = scheduled.local_bytes > target.promised_local_memory
    used = {features.RANGE_NOTES: scheduled.notes, features.LARGE_LOCAL_MEMORY: is_large}
    return Kernel(
        scheduled.kind,
        scheduled.inputs,
        scheduled.output,
        scheduled.group_size,
        prelude=target.prelude(scheduled.primitives),
        body=body,
        options=" ".join(filter(None, (target.build_options, *options))) + option,
        sub_group_size=target.sub_group_size if scheduled.primitives else None,
        variants=scheduled.variants,
        is_narrow=multiplies,
        register_limit=limit,
        more_outputs=scheduled.more_outputs,
        notes=scheduled.notes,
        features=scheduled.features.union(filter(used.get, used)),
    )
