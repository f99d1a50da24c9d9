"""Prints the middle IR. docs/architecture.md explains the notation with an example."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import (
    Attention,
    Choice,
    Computation,
    Contraction,
    HorizontalFusion,
    Job,
    Lines,
    Map,
    Store,
    Window,
)
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.program.shapes import axes
from ov_mlir_ext.program.symbolic import ONE, ZERO, Atom, Expr, Symbol, polynomial

_INFIX = {f"arith.{name}{kind}": sign for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*")) for kind in "fi"}
_INFIX["arith.divf"] = "/"
_CASTS = ("ext", "trunc", "sitofp", "uitofp", "fpto", "index_cast")
_PREDICATES = {
    "arith.cmpi": ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"],
    "arith.cmpf": "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split(),  # noqa: SIM905
}


def _index(value: Expr) -> str:
    text = ""
    for atoms, k in sorted(value.terms, key=lambda term: (term[1] < 0, not term[0], -abs(term[1]))):
        term = "*".join([*[str(abs(k))] * (abs(k) != 1 or not atoms), *map(_atom, atoms)])
        text += f" {'-' if k < 0 else '+'} {term}" if text else "-" * (k < 0) + term
    return text or "0"


def _atom(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    parts = [*map(_index, atom.arguments)]
    if atom.function == "floordiv":
        return "(" + " // ".join(f"({part})" if " " in part or "*" in part else part for part in parts) + ")"
    if relation := {"zero": "==", "nonnegative": ">="}.get(atom.function):
        left = polynomial(term for term in atom.arguments[0].terms if term[1] > 0)
        return f"({_index(left)} {relation} {_index(left - atom.arguments[0])})"
    return f"{atom.function}({', '.join(parts)})"


def _listed(values: Iterable[Expr]) -> str:
    return ", ".join(map(_index, values))


def _ranges(*variables: Expr) -> str:
    return ", ".join(f"{_index(v)} < {_index(v.extent)}" for v in variables if v is not ZERO) or "one element"


def _comment(origins: Iterable[str]) -> str:
    """A comment that names the origins. They are quoted, since the names are the user's."""
    names = ", ".join(json.dumps(origin) for origin in dict.fromkeys(origins) if origin)
    return names and f"  // {names}"


class Printer:
    """Prints the middle IR.

    A tensor keeps its number from one call of `text` to the next, so that the IR of two stages can be compared.
    """

    def __init__(self) -> None:
        self._numbers: dict[Tensor, int] = {}

    def text(self, function: Function) -> str:
        def declared(tensor: Tensor) -> str:
            stored = function.storage.get(tensor, tensor.dtype)
            marks = f" stored as {stored.value}" * (stored is not tensor.dtype)
            marks += " kept" * (tensor.is_kept and not function.jobs)
            marks += " exact" * (tensor in function.exact)
            marks += " constant" * (tensor in function.constants)
            return f"{self._name(tensor)}: {tensor.dtype.value}[{_listed(tensor.shape)}]{marks}"

        arguments, tensors = ", ".join(map(declared, function.inputs)), graph.in_order(function.outputs)
        lines = [f"{declared(tensor)} = {len(tensor.data)} bytes" for tensor in tensors if tensor.data is not None]
        if function.jobs:
            fixed = function.fixed_tensors()
            for job in function.jobs:
                lines += self._job(job, ", ".join(map(declared, job.results)), job.result in fixed)
        else:
            for tensor in tensors:
                if tensor.body is not None:
                    head, (first, *others) = declared(tensor), self._formula("", tensor.body)
                    lines += [f"{head} ={first}{_comment([tensor.origin])}", *others]
        lines.append("return " + ", ".join(map(self._name, function.outputs)))
        body = "".join(f"  {line}\n" for line in lines)
        return f"func {json.dumps(function.interface.name)}({arguments}) {{\n{body}}}\n"

    def _name(self, tensor: Tensor) -> str:
        return f"%{self._numbers.setdefault(tensor, len(self._numbers))}"

    def _job(self, job: Job, declared: str, is_fixed: bool) -> list[str]:
        head, *lines = self._kernel(job.computation)
        when = ", once" if is_fixed else "" if job.only_if is ONE else f", only if {_index(job.only_if)}"
        return [f"{declared} = {head}{when}{_comment(job.origins)}", *(f"  {line}" for line in lines)]

    def _kernel(self, kernel: Computation) -> Iterator[str]:
        """A kernel's heading, and then the lines under it."""
        if isinstance(kernel, Choice):
            yield "choice"
            for label, side in ((f"if {_index(kernel.condition)}", kernel.then), ("else", kernel.otherwise)):
                head, *lines = self._kernel(side)
                yield from [f"{label}: {head}", *(f"  {line}" for line in lines)]
        elif isinstance(kernel, HorizontalFusion):
            yield "together"
            for head, *lines in map(self._kernel, kernel.parts):
                yield from [head, *(f"  {line}" for line in lines)]
        elif isinstance(kernel, Contraction):
            ranges = _ranges(kernel.batch, kernel.row, kernel.column, kernel.depth)
            yield f"gemm({ranges}) in {kernel.operand_type.value}"
            yield from self._formula("left =", kernel.left)
            for n, right in enumerate(kernel.rights):
                yield from self._formula(f"right{n or ''} =", right)
            for part in kernel.ranges:
                prefix = f"from column {part.first}, {_ranges(part.column)}: " * (len(kernel.ranges) > 1)
                for store in part.stores:
                    yield from self._store(store, prefix)
        elif isinstance(kernel, Attention):
            ranges = _ranges(kernel.batch, kernel.row, kernel.column, kernel.depth, kernel.position)
            yield f"{'causal ' * kernel.causal}attention({ranges}) in {kernel.operand_type.value}"
            if kernel.split:
                each = f" of {kernel.split.keys} keys" * kernel.is_short
                yield f"split by {_ranges(kernel.split.part)}{each}, statistics at out[{_index(kernel.split.offset)}]"
            if fresh := kernel.fresh:
                yield from self._formula(f"key {_index(fresh.first)} + ({_ranges(fresh.number)}) =", fresh.key)
            if sequences := kernel.sequences:
                window = f", window {sequences.window}" * bool(sequences.window)
                yield f"for {_ranges(sequences.sequence)}, decoding up to {_index(sequences.few)} tokens{window}"
                for lookup in sequences.lookups:
                    yield from self._formula(f"{_index(lookup.index)} =", lookup.value)
            for name in ("query", "key", "value", "score", "sink"):
                yield from self._formula(f"{name} =", getattr(kernel, name))
            if kernel.visible:
                for name in ("first", "end", "clear_first", "clear_end", "clear_score"):
                    yield from self._formula(f"{name} =", getattr(kernel.visible, name))
            yield from self._store(kernel.store)
        elif isinstance(kernel, Lines):
            yield f"{kernel.op}({_ranges(kernel.line, kernel.position)}) by {kernel.combiner.partition('.')[2]}"
            for n, operand in enumerate(kernel.operands):
                yield from self._formula(f"operand{n or ''} =", operand)
        elif isinstance(kernel, Recurrence):
            yield f"recurrence({_ranges(kernel.line, kernel.step)})"
            for n, own in enumerate(kernel.slots):
                last = f", and last out[{_index(own.offset)}]," if n < len(kernel.states) else ""
                yield from self._formula(f"slot{n}[{_ranges(own.position)}]{last} =", own.value)
            for own in kernel.outputs:
                yield from self._store(Store(own.value, own.offset), f"{_ranges(own.position)}: ")
        elif isinstance(kernel, Window):
            yield f"window({_ranges(kernel.row, kernel.pixel, kernel.channel, kernel.column)})"
            yield from self._store(kernel.store)
        else:
            is_map = isinstance(kernel, Map)
            variables = axes(kernel.shape) if isinstance(kernel, Map) else (kernel.row, kernel.column)
            yield f"{'map' if is_map else 'rows'}({_ranges(*variables)})"
            yield from self._store(kernel.store)

    def _store(self, store: Store, prefix: str = "") -> list[str]:
        return self._formula(f"{prefix}out[{_index(store.offset)}] =", store.value)

    def _formula(self, label: str, value: Scalar) -> list[str]:
        """A formula's lines.

        A part that is used twice gets a name and a line below, or the text could grow exponentially.
        """
        uses = Counter(operand for scalar in value.walk() for operand in scalar.operands)
        texts: dict[Scalar, str] = {}
        named: list[str] = []

        def spell(scalar: Scalar) -> str:
            if scalar not in texts:
                texts[scalar] = self._spelled(scalar, [*map(spell, scalar.operands)])
                if uses[scalar] > 1 and scalar.operands:
                    named.append(f"  where t{len(named)} = {_bare(scalar, texts[scalar])}")
                    texts[scalar] = f"t{len(named) - 1}"
            return texts[scalar]

        return [f"{label} {_bare(value, spell(value))}", *named]

    def _spelled(self, scalar: Scalar, operands: list[str]) -> str:
        match scalar.op:
            case "constant":
                return f"{scalar.number:.7g}" if scalar.dtype.is_float else str(scalar.number)
            case "load":
                return f"{self._name(scalar.detail)}[{_listed(scalar.indices)}]"
            case "slot":
                return f"slot{scalar.detail}[{_listed(scalar.indices)}]"
            case "product":
                return f"product{scalar.detail or ''}"
            case "choose":
                return f"({operands[0]} if {_listed(scalar.indices)} else {operands[1]})"
            case "let":
                return f"let({_ranges(*scalar.indices)} = {operands[0]}: {operands[1]})"
            case "placed":
                index, distance = scalar.indices
                return f"placed({_ranges(index)} = {operands[0]}, moved by {_index(distance)}: {operands[1]})"
            case "reduce":
                term = _bare(scalar.operands[0], operands[0])
                return f"reduce.{scalar.detail.partition('.')[2]}({_ranges(*scalar.indices)}: {term})"
            case "attention":
                names = map(_index, scalar.indices[5:])
                parts = map("{} = {}".format, ("query", "key", "value", "score", "sink", *names), operands)
                return f"{'causal_' * scalar.detail[0]}attention({_ranges(*scalar.bound)}: {', '.join(parts)})"
            case op if op in _INFIX:
                return f"({operands[0]} {_INFIX[op]} {operands[1]})"
        name = scalar.op.rpartition(".")[2]
        if scalar.op in _PREDICATES:
            name += f".{_PREDICATES[scalar.op][scalar.detail]}"
        elif scalar.op == "retype" or (scalar.op.startswith("arith.") and name.startswith(_CASTS)):
            name += f".{scalar.dtype.value}"
        return f"{name}({', '.join([*map(_bare, scalar.operands, operands), *map(_index, scalar.indices)])})"


def _bare(scalar: Scalar, text: str) -> str:
    """The text without the brackets that only an operand of an infix op needs."""
    return text[1:-1] if (scalar.op in _INFIX or scalar.op == "choose") and text.startswith("(") else text
