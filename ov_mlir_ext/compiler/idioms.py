"""Recognises matrix products, and attention that was written out, by how their operands are indexed."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._shapes import LARGEST_HEAD, Indices
from ov_mlir_ext._symbolic import ZERO, Expr
from ov_mlir_ext.compiler import graph
from ov_mlir_ext.compiler.graph import Function, Tensor
from ov_mlir_ext.compiler.scalar import PRODUCT, Scalar, constant

_LONGEST_SCORE_CHAIN = 12


@dataclass(frozen=True)
class Product:
    """A sum over `depth` of `left * right`. Only `left` depends on `rows`, and only `right` on `columns`."""

    left: Scalar
    right: Scalar
    depth: Expr
    batch: Indices
    rows: Indices
    columns: Indices

    def transposed(self) -> Product:
        return Product(self.right, self.left, self.depth, self.batch, self.columns, self.rows)


def as_product(body: Scalar | None, axes: Indices) -> Product | None:
    if body is None or body.op != "reduce" or body.detail != "arith.addf":
        return None
    term = body.operands[0].unwidened
    if term.op != "arith.mulf":
        return None
    left, right = term.operands
    rows = tuple(axis for axis in axes if left.depends_on(axis) and not right.depends_on(axis))
    columns = tuple(axis for axis in axes if right.depends_on(axis) and not left.depends_on(axis))
    batch = tuple(axis for axis in axes if axis is not ZERO and axis not in rows + columns)
    return Product(left, right, body.indices[0], batch, rows, columns)


def as_matrix_product(tensor: Tensor, fixed: Container[Tensor]) -> Product | None:
    """A product in which both operands are used many times, or one row times weights. Any other is a row reduction."""
    product = as_product(tensor.body, tensor.axes)
    if product is None or (product.rows and product.columns):
        return product
    product = product if product.columns else product.transposed()
    sources = [load.detail for load in product.right.find("load")]
    is_weights = product.columns and product.right.depends_on(product.depth) and all(s in fixed for s in sources)
    return product if is_weights and sources and product.left.depends_on(product.depth) else None


def recognise_attention(function: Function) -> None:
    order = graph.in_order(function.outputs)
    users = graph.users_of(order)
    private = {tensor for tensor in order if len(users[tensor]) == 1} - set(function.outputs)
    for tensor in order:
        product = as_product(tensor.body, tensor.axes)
        if product and (body := _as_attention(product, private) or _as_attention(product.transposed(), private)):
            tensor.redefine(body)


def _as_attention(weighted: Product, private: set[Tensor]) -> Scalar | None:
    scores = _softmax_input(weighted.left, weighted.depth, private)
    if scores is None or len(weighted.columns) > 1:
        return None
    key, column = weighted.depth, (*weighted.columns, ZERO)[0]
    for path in _paths_to_products(scores.detail, _LONGEST_SCORE_CHAIN):
        score = scores
        for tensor in path[:-1]:
            score = _inline(score, tensor)
        loads = [load for load in score.find("load") if load.detail is path[-1]]
        dot = as_product(path[-1].element(loads[0].indices), ()) if len(loads) == 1 else None
        if dot is None or not all(_fits_a_head(v.extent) for v in (dot.depth, column)):
            continue
        query, keys = (dot.right, dot.left) if dot.left.depends_on(key) else (dot.left, dot.right)
        if query.depends_on(key):
            continue
        row = next((axis for axis in reversed(weighted.rows) if not keys.depends_on(axis)), ZERO)
        return graph.attention(
            (query, keys, weighted.right),
            score.replace(loads[0], PRODUCT),
            constant(float("-inf"), DType.F32),
            row=row,
            column=column,
            depth=dot.depth,
            key=key,
            causal=False,
        )
    return None


def _fits_a_head(extent: Expr) -> bool:
    return extent.constant is not None and extent.constant <= LARGEST_HEAD


def _softmax_input(weights: Scalar, key: Expr, private: set[Tensor]) -> Scalar | None:
    """A load of the scores, if `weights` is their softmax along `key` and nothing else needs that."""
    while weights.op in ("arith.extf", "arith.truncf", "retype"):
        weights = weights.operands[0]
    if weights.op != "load" or weights.detail not in private or weights.detail.body is None:
        return None
    tensor: Tensor = weights.detail
    if tensor.softmax_of is None:
        return _softmax_input(tensor.element(weights.indices), key, private)
    source, axis = tensor.softmax_of
    along_key = [index for index in weights.indices if index.depends_on(key)]
    whole_row = along_key == [key] and weights.indices[axis] is key and key.extent is tensor.shape[axis]
    return source.load(weights.indices) if whole_row else None


def _paths_to_products(tensor: Tensor, limit: int) -> list[list[Tensor]]:
    """The shortest chain of elementwise tensors from this one to each product."""
    paths, seen, level = [], {tensor}, [[tensor]]
    for _ in range(limit):
        deeper = []
        for path in level:
            body = path[-1].body
            if as_product(body, ()):
                paths.append(path)
            elif body is not None and body.op not in ("reduce", "attention"):
                deeper += [[*path, source] for source in path[-1].sources if source not in seen]
                seen.update(path[-1].sources)
        level = deeper
    return paths


def _inline(value: Scalar, tensor: Tensor) -> Scalar:
    return value.rewrite(lambda s: tensor.element(s.indices) if s.op == "load" and s.detail is tensor else s)
