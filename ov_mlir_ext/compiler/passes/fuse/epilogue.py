"""Finds the epilogue of a GEMM or attention: the elementwise work that can run on its result before the store."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.graph import ANCHORS, Tensor
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar
from ov_mlir_ext.program.shapes import Indices, flatten, reshape_indices
from ov_mlir_ext.program.symbolic import ZERO, Expr

_MOST_MEMBERS = 24
_LONGEST_NORM = 12  # tensors from its reduction to its reader


@dataclass(frozen=True)
class Epilogue:
    """A GEMM or attention, the anchor, and the work that follows it in its kernel. The last member is stored.

    `value` goes to `indices` of that tensor. Both are formulas of the anchor's axes. `limit` says why no more follows.
    """

    members: tuple[Tensor, ...]
    indices: Indices
    value: Scalar
    limit: str = ""

    @property
    def offset(self) -> Expr:
        return flatten(self.indices, self.members[-1].shape)


def grow_epilogue(
    anchor: Tensor,
    store_axes: Sequence[Expr],
    users: Mapping[Tensor, list[Tensor]],
    position: Mapping[Tensor, int],
    outputs: Collection[Tensor],
    taken: Collection[Tensor],
) -> Epilogue:
    """Follows the anchor's users for as long as one tensor results, and can be stored in vectors along one of
    `store_axes`.
    """
    places, values = {anchor: anchor.axes}, {anchor: PRODUCT}
    best = Epilogue((anchor,), anchor.axes, PRODUCT)
    last, is_turned = anchor, False
    waiting: list[tuple[int, Tensor]] = []
    while last not in outputs and len(places) <= _MOST_MEMBERS:
        for user in users[last]:
            if (position[user], user) not in waiting:
                heapq.heappush(waiting, (position[user], user))
        _, last = heapq.heappop(waiting)
        place = None if last in taken else _place_of(last, places)
        if place is None:
            why = "is in another epilogue" if last in taken else "reduces, multiplies or rearranges the elements"
            return replace(best, limit=f"a reader {why}")
        if _ends_a_norm(last, places, users):
            return replace(best, limit="a reader is better off in the kernel of the norm that it gates")
        body = last.element(place)
        values[last] = body.rewrite(lambda s: values.get(s.detail, s) if s.op == "load" else s)
        places[last] = place
        grown = Epilogue(tuple(places), place, values[last])
        # A view costs its readers nothing, so it is no reason to store along the other axis.
        allowed = store_axes[-1:] if last.is_view and not is_turned else store_axes
        if not waiting and (last in outputs or any(advances_along(grown.offset, axis) for axis in allowed)):
            best, is_turned = grown, not advances_along(grown.offset, store_axes[-1])
    if best.members[-1] in outputs:
        return best
    is_long = len(places) > _MOST_MEMBERS
    return replace(best, limit="it would get too long" if is_long else "more than one result would have to be stored")


def _ends_a_norm(tensor: Tensor, places: Collection[Tensor], users: Mapping[Tensor, list[Tensor]]) -> bool:
    """Whether it is the only reader of a norm, whose reduction would be left with a launch of its own."""
    waiting = [(source, 0) for source in tensor.sources if source not in places]
    while waiting:
        source, distance = waiting.pop()
        if source.body is None or len(users[source]) > 1 or distance > _LONGEST_NORM:
            continue
        is_a_statistic = source.body.op == "reduce" and len(source.sources) == 1
        if is_a_statistic and source.elements * source.body.indices[0].extent is tensor.elements:
            return True
        waiting += ((earlier, distance + 1) for earlier in source.sources if source.body.op not in ANCHORS)
    return False


def _place_of(tensor: Tensor, places: Mapping[Tensor, Indices]) -> Indices | None:
    """The one element of `tensor` that a thread can compute from the elements that it holds, if there is just one."""
    if tensor.body is None or tensor.body.op in ANCHORS:
        return None
    loads = [load for load in tensor.body.find("load") if load.detail in places]
    found = {_inverse(tensor, load, places[load.detail]) for load in loads}
    return found.pop() if len(found) == 1 else None


def _inverse(tensor: Tensor, load: Scalar, source_place: Indices) -> Indices | None:
    """Undoes a load that is a permutation or a reshape."""
    source, variables = load.detail, tensor.axes
    if source.elements is not tensor.elements:
        return None
    moved = {index: at for index, at in zip(load.indices, source_place, strict=True) if index is not ZERO}
    if set(moved) == set(variables) - {ZERO} and all(
        i.extent is e for i, e in zip(load.indices, source.shape, strict=True)
    ):
        return tuple(moved.get(axis, ZERO) for axis in variables)
    if flatten(load.indices, source.shape) is flatten(variables, tensor.shape):
        return reshape_indices(source_place, source.shape, tensor.shape)
    return None
