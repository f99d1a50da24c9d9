"""Gives sizes that the function asserts to be equal one spelling, before any tensor op is read.

Their index arithmetic then cancels everywhere, also in ops that come before the assertion. A language model needs
this: only its KV caches tell that the positions don't broadcast against the tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.mlir import Operation
from ov_mlir_ext.compiler.read.scalars import ScalarReader
from ov_mlir_ext.program.symbolic import Call, Expr, Symbol, from_atom


def message_of(assertion: Operation) -> str:
    return str(assertion.attributes["msg"].value)


def merge_equal_sizes(reader: ScalarReader, arguments: Sequence[mlir.Value], operations: Sequence[Operation]) -> None:
    """Changes the shapes of the arguments, and `reader.simpler_sizes`. Each equality that is used becomes a check."""
    inputs, on_sizes = [reader.tensor(argument) for argument in arguments], list(_on_sizes(arguments, operations))
    symbols = dict.fromkeys(extent for tensor in inputs for extent in tensor.shape if extent.constant is None)
    ranks = {symbol: n for n, symbol in enumerate(symbols)}

    def complexity(size: Expr) -> int:
        return -1 if size.constant is not None else ranks.get(size, len(ranks))

    while True:
        merged: dict[Symbol, Expr] = {}
        computed: dict[Expr, Expr] = {}
        for assertion, condition, sides in _equalities(reader, on_sizes):
            simpler, other = sorted((side.substitute(merged) for side in sides), key=complexity)
            if simpler is other or complexity(simpler) == len(ranks) or other in reader.simpler_sizes:
                continue
            reader.require(condition, assertion, message_of(assertion))
            if other in ranks:
                merge = {other.symbol: simpler}
                merged = {old: new.substitute(merge) for old, new in merged.items()} | merge
            elif other.constant is None:
                computed[other] = simpler
        if not merged and not computed:
            return
        for tensor in inputs:
            tensor.shape = tuple(extent.substitute(merged) for extent in tensor.shape)
        # New symbols respell the computed sizes, so those are looked for again.
        reader.simpler_sizes = {} if merged else reader.simpler_sizes | computed


def _on_sizes(arguments: Sequence[mlir.Value], operations: Sequence[Operation]) -> Iterator[Operation]:
    """The ops that depend on nothing but the arguments' shapes."""
    known = set(arguments)
    for operation in operations:
        is_scalar = operation.name.startswith("arith.") and str(operation.results[0].type) in ("index", "i1")
        if (is_scalar or operation.name in ("tensor.dim", "cf.assert")) and known.issuperset(operation.operands):
            known.update(operation.results)
            yield operation


def _equalities(reader: ScalarReader, operations: Sequence[Operation]) -> Iterator[tuple[Operation, Expr, list[Expr]]]:
    """The assertions that compare two sizes, each a constant, a symbol or one call."""
    for operation in operations:
        if operation.name != "cf.assert":
            reader.read_scalar_op(operation)
            continue
        condition = reader.size(operation.operands[0], operation)
        if not isinstance(condition.atom, Call) or condition.atom.function != "zero":
            continue
        (difference,) = condition.atom.arguments
        (first, *more), factor = difference.terms[0]
        other = from_atom(first) - difference
        if not more and factor == 1 and (other.atom is not None or other.bounds[0] == other.bounds[1] >= 0):
            yield operation, condition, [from_atom(first), other]
