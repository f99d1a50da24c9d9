"""Turns attention that was written out into one attention node, so that it gets the flash attention kernel.

    softmax(f(q @ kᵀ)) @ v    becomes    attention(q, k, v, score = f)

It goes by how the operands are indexed, so any elementwise `f` comes along: a scale, a mask, a bias or a soft cap.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import Product, as_product
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, constant
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import LARGEST_HEAD
from ov_mlir_ext.program.symbolic import ZERO, Expr

_LONGEST_SCORE_CHAIN = 12


def recognise_attention(function: Function, options: Options) -> None:
    order = graph.in_order(function.outputs)
    users = graph.users_of(order)
    private = {tensor for tensor in order if len(users[tensor]) == 1} - set(function.outputs)
    for tensor in order:
        product = as_product(tensor.body, tensor.axes)
        if product and (body := _as_attention(product, private) or _as_attention(product.transposed(), private)):
            tensor.redefine(body)
        elif product and any(map(_is_a_softmax, tensor.sources)):
            reason = (
                "its softmax has other readers, isn't along the product's depth, or isn't of one product with a "
                f"static head of at most {LARGEST_HEAD}"
            )
            function.refuse("recognise_attention", [tensor.origin], reason)


def _is_a_softmax(tensor: Tensor) -> bool:
    return tensor.softmax_of is not None or (tensor.is_view and _is_a_softmax(tensor.sources[0]))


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
        # Scores that are gathered, as a router's are by TopK, or padded, aren't one product for each query and key.
        is_plain = len(loads) == 1 and loads[0] not in score.guarded_loads()
        dot = as_product(path[-1].element(loads[0].indices), ()) if is_plain else None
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
            elif body is not None and body.op not in graph.ANCHORS:
                deeper += [[*path, source] for source in path[-1].sources if source not in seen]
                seen.update(path[-1].sources)
        level = deeper
    return paths


def _inline(value: Scalar, tensor: Tensor) -> Scalar:
    return value.rewrite(lambda s: tensor.element(s.indices) if s.op == "load" and s.detail is tensor else s)
