"""Writes docs/coverage.md from the registry: `python -m ov_mlir_ext.conformance.coverage > docs/coverage.md`."""

from __future__ import annotations

from ov_mlir_ext.converters.registry import ANY, BOOLEAN, FLOAT, INTEGER, REGISTRY

_KINDS = {"float": FLOAT, "integer": INTEGER, "boolean": BOOLEAN}
_INTRODUCTION = f"""\
# Coverage

This page is generated from the op registry by `python -m ov_mlir_ext.conformance.coverage > docs/coverage.md`.

- `ov_mlir_ext.explain(model, "*")` says what converts in your model, and why the rest doesn't.
- `ov-mlir conformance --json result.json` runs every row below but paged attention on your device, against NumPy.

Float means {", ".join(FLOAT)}. Integer means {", ".join(INTEGER)}.
Every op takes static and dynamic dimensions, but needs a static rank. The limits hold inside a kernel.
A resident model also has [steps](devices.md#steps): for sizes that depend on data, for branches and other loops,
and for any op that isn't listed.
Attention written out as MatMul, elementwise ops, Softmax and MatMul gets the attention kernel too.

| op | types | limits and notes |
| --- | --- | --- |
"""


def coverage_page() -> str:
    rows = []
    for name, entry in sorted(REGISTRY.items()):
        whole = {kind: types for kind, types in _KINDS.items() if {*types} <= {*entry.types}}
        kinds = ", ".join([*whole, *(x for x in ANY if x in entry.types and x not in sum(whole.values(), ()))])
        rows.append(f"| {name} | {kinds} | {entry.limits} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(coverage_page(), end="")
