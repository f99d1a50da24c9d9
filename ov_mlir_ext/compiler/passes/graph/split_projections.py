"""Splits a projection whose slices go different ways, as one for query, key and value, into a product for each.

    %1 = x @ w + bias                  %2 = x @ w[:64] + bias[:64]
    %2 = %1[:, :64]       becomes      %3 = x @ w[64:] + bias[64:]
    %3 = %1[:, 64:]

Each then has an epilogue of its own, which can write a KV cache. `launch_together` gives them one launch again.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import ANCHORS, Tensor
from ov_mlir_ext.compiler.ir.products import as_matrix_product
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.symbolic import total

_MOST_BETWEEN = 8  # tensors from the product to its slices
_MOST_BEHIND = 64  # tensors of elementwise work behind a slice
Users = Mapping[Tensor, Sequence[Tensor]]


def split_projections(function: Function, options: Options) -> None:
    caches = {function.outputs[result] for result in function.appends.values()}
    if options.inside_plugin or not caches:
        return
    order = graph.in_order(function.outputs)
    users, fixed = graph.users_of(order), graph.fixed_among(order, function.constants)
    for tensor in order:
        if tensor in fixed or not as_matrix_product(tensor, fixed):
            continue
        between = _elementwise_line(tensor, users, function.outputs)
        slices = users[between[-1]]
        is_sliced = all(x.is_view for x in slices) and total(x.elements for x in slices) is tensor.elements
        if len(slices) < 2 or not is_sliced or between[-1] in function.outputs:
            continue
        behind = [_elementwise_work(own, users) for own in slices]
        everything = set().union(*behind)
        if len(everything) == sum(map(len, behind)) and not caches.isdisjoint(everything):
            for own in slices:
                _compute_alone(own, between)


def _is_elementwise(tensor: Tensor) -> bool:
    return tensor.body is not None and tensor.body.op not in ANCHORS


def _elementwise_line(product: Tensor, users: Users, outputs: Container[Tensor]) -> list[Tensor]:
    """The product, and the tensors of its size that follow it one by one."""
    line = [product]
    while len(line) <= _MOST_BETWEEN and len(users[line[-1]]) == 1 and line[-1] not in outputs:
        (user,) = users[line[-1]]
        if not _is_elementwise(user) or user.elements is not product.elements or user.is_kept:
            break
        line.append(user)
    return line


def _elementwise_work(start: Tensor, users: Users) -> set[Tensor]:
    found, waiting = {start}, [start]
    while waiting and len(found) < _MOST_BEHIND:
        fresh = [user for user in users[waiting.pop()] if _is_elementwise(user) and user not in found]
        found.update(fresh)
        waiting += fresh
    return found


def _compute_alone(part: Tensor, line: Sequence[Tensor]) -> None:
    """Gives a slice its own product, unless an element needs several of the old one's."""
    product, *between = line

    def expanded(scalar: Scalar) -> Scalar:
        is_between = scalar.op == "load" and scalar.detail in between
        return scalar.detail.element(scalar.indices).rewrite(expanded) if is_between else scalar

    assert part.body is not None
    body = part.body.rewrite(expanded)
    load, *others = (load for load in body.find("load") if load.detail is product)
    if not others and load not in body.guarded_loads():
        own = Tensor(part.shape, product.dtype, product.element(load.indices), product.origin)
        part.redefine(body.replace(load, own.load(part.axes)))
