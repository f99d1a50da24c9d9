"""Decides which tensors reach memory. Each of those gets a kernel, and the rest are recomputed where they are used."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import as_matrix_product, is_chosen_matrix
from ov_mlir_ext.compiler.ir.scalar import LINE_OPS, Scalar
from ov_mlir_ext.compiler.ir.views import guarded_load, moved_load
from ov_mlir_ext.compiler.passes.fuse.epilogue import Epilogue, grow_epilogue
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ZERO, Expr, product

_ALONE = ("recurrence", *LINE_OPS)  # no epilogue follows these
_CHEAP = 10  # a formula of up to this many operations may be recomputed in every kernel that needs it
_MOST_TO_DEQUANTISE = 48  # operations for each weight; NVFP4, with its scales in fp8, takes 35
_LARGEST_CODEBOOK = 256  # it is decoded once, and not at each lookup
_TRANSCENDENTAL_COST = 8
_MOST_COPIES = 4  # of a more costly formula, within one kernel
_MOST_NODES = 200  # in one kernel; this also keeps its buffers within what OpenCL lets a kernel take
_LONGEST_SERIAL_ROW = 2**17  # a longer row than this, written by one work-group, would leave the device idle


class Use(Enum):
    ROW = auto()  # each element is read once, at a place where a row reduction could run
    BRANCH = auto()  # as ROW, but inside a branch, and so at an index that may be valid only there
    POINT = auto()  # each element is read once, where no reduction can run, as in an epilogue
    MATRIX = auto()  # each element is read many times, as a GEMM's operand


@dataclass(eq=False)
class Group:
    """The tensors that one kernel computes. It stores `result`; `row_axes` are those that its reductions keep."""

    result: Tensor
    epilogue: Epilogue | None = None
    row_axes: Indices | None = None
    members: list[Tensor] = field(default_factory=list)
    nodes: int = 0


@dataclass(frozen=True)
class _Need:
    group: Group
    indices: Indices
    use: Use


def find_groups(function: Function) -> list[Group]:
    """Divides the graph into groups that each become a kernel, sources first."""
    return _Fusion(function).run()


class _Fusion:
    """Forms the groups. Visits users before their sources, so all uses of a tensor are known when its turn comes."""

    def __init__(self, function: Function) -> None:
        self.order, self.outputs = graph.in_order(function.outputs), set(function.outputs)
        self.outputs.update(tensor for tensor in self.order if tensor.is_kept)
        self.refuse = partial(function.refuse, "fuse")
        self.needs: dict[Tensor, dict[_Need, None]] = defaultdict(dict)
        self.costs: dict[Tensor, float] = {}
        self.dequantised: set[Tensor] = set()
        self.fixed = fixed = graph.fixed_among(self.order, function.constants)
        for tensor in self.order:
            inlinable = (source for source in tensor.sources if source.body is None or source.body.op not in _ALONE)
            self.costs[tensor] = _cost_of_body(tensor) + sum(self.costs[source] for source in inlinable)
            is_quantised = tensor.body is None and not tensor.dtype.is_float and tensor.dtype.bits <= 8
            has_quantised_part = is_quantised or not self.dequantised.isdisjoint(tensor.sources)
            is_codebook = (
                len(tensor.shape) == 1 and tensor.body is not None and tensor.elements.bounds[1] <= _LARGEST_CODEBOOK
            )
            if has_quantised_part and tensor in fixed and self.costs[tensor] <= _MOST_TO_DEQUANTISE and not is_codebook:
                self.dequantised.add(tensor)

    def run(self) -> list[Group]:
        epilogues, groups = self._epilogues(), []
        for tensor in reversed(self.order):
            needs = self.needs.pop(tensor, {})
            if epilogue := epilogues.get(tensor):
                if tensor is epilogue.members[-1]:
                    groups.append(self._anchored_group(epilogue))
            elif tensor.body is None or not (needs or tensor in self.outputs):
                continue
            elif tensor not in self.outputs and self._may_inline(tensor, list(needs)):
                for need in needs:
                    need.group.members.append(tensor)
                    self._require(need.group, tensor.element(need.indices), need.use)
            elif tensor.body.op == "recurrence":
                groups.append(self._recurrent_group(tensor, tensor.body))
            else:
                groups.append(Group(tensor, members=[tensor]))
                groups[-1].row_axes = tensor.axes if tensor.body.op == "reduce" else None
                self._require(groups[-1], tensor.body, Use.POINT if tensor.body.op in LINE_OPS else Use.ROW)
        return groups[::-1]

    def _epilogues(self) -> dict[Tensor, Epilogue]:
        users, position = graph.users_of(self.order), {tensor: n for n, tensor in enumerate(self.order)}
        epilogues: dict[Tensor, Epilogue] = {}
        for tensor in reversed(self.order):
            if matrix_product := as_matrix_product(tensor, self.fixed):
                store_axes = sorted([*matrix_product.rows[-1:], matrix_product.columns[-1]], key=tensor.axes.index)
            elif tensor.body is not None and tensor.body.op == "attention":
                store_axes = [tensor.body.indices[1]]
            else:
                continue
            epilogue = grow_epilogue(tensor, store_axes, users, position, self.outputs, epilogues)
            if epilogue.limit:
                self.refuse([epilogue.members[-1].origin], f"the epilogue ends here, since {epilogue.limit}")
            epilogues.update(dict.fromkeys(epilogue.members, epilogue))
        return epilogues

    def _anchored_group(self, epilogue: Epilogue) -> Group:
        """The kernel of a GEMM or attention, with its epilogue."""
        group = Group(epilogue.members[-1], epilogue, members=list(reversed(epilogue.members)))
        body = epilogue.members[0].body
        assert body is not None
        if body.op == "attention":
            query, key, value, *others = body.operands
            matrices, points = [key, value], [query, *others]
        else:
            matrices, points = [body], []
        for matrix in matrices:
            self._require(group, matrix, Use.MATRIX)
        for point in [*points, epilogue.value]:
            self._require(group, point, Use.POINT)
        return group

    def _recurrent_group(self, tensor: Tensor, body: Scalar) -> Group:
        """A recurrence computes only the inputs that one line reads in one step, since its steps can't overlap."""
        group, (states, _) = Group(tensor, members=[tensor]), body.detail
        for n, part in enumerate(body.operands):
            for load in part.find("load"):
                self._require(
                    group, load, Use.POINT if n < states or all(map(load.depends_on, body.bound)) else Use.MATRIX
                )
        return group

    def _require(self, group: Group, value: Scalar, use: Use) -> None:
        guarded = value.guarded_loads()
        # A product looks its matrix up once.
        lets = (let for let in value.find("let") if use is Use.MATRIX and let.operands[1].op == "load")
        positions = {x for let in lets if len(let.operands[0].symbols) == 1 for x in let.operands[0].find("load")}
        for scalar in value.walk():
            group.nodes += 1
            if scalar.op == "load":
                load_use = Use.BRANCH if use is Use.ROW and scalar in guarded else use
                load_use = Use.POINT if scalar in positions else load_use
                self.needs[scalar.detail][_Need(group, scalar.indices, load_use)] = None

    def _may_inline(self, tensor: Tensor, needs: list[_Need]) -> bool:
        if (obstacle := self._obstacle_to_inlining(tensor, needs)) and tensor not in self.fixed:
            self.refuse([tensor.origin], f"its readers can't compute it, since {obstacle}")
        return not obstacle

    def _obstacle_to_inlining(self, tensor: Tensor, needs: list[_Need]) -> str | None:
        assert tensor.body is not None
        groups = {need.group for need in needs}
        if tensor.body.op in _ALONE:
            return "a scan, sort, scatter or recurrence is a kernel of its own"
        if tensor in self.dequantised or (tensor.is_view and self.costs[tensor] <= _CHEAP):
            return None
        if tensor.is_dequantised or is_chosen_matrix(tensor, self.fixed):
            return None
        if any(group.nodes > _MOST_NODES for group in groups):
            return f"one of their kernels already has more than {_MOST_NODES} operations"
        if tensor.is_view or tensor.body.op == "constant" or _is_padding(tensor, needs):
            return None
        if any(need.use is Use.MATRIX for need in needs):
            return "a matrix product reads each element many times"
        if tensor.body.op == "reduce":
            if len({(need.group, need.indices) for need in needs}) > 1:
                return "they need this reduction in several places"
            return self._claim_rows(tensor, min(needs, key=lambda need: need.use.value))
        if self.costs[tensor] <= _CHEAP or (len(groups) == 1 and len(needs) <= _MOST_COPIES):
            return None
        return f"it is too costly to repeat in {len(needs)} places"

    def _claim_rows(self, reduction: Tensor, need: _Need) -> str | None:
        """Fuses a reduction into its user, which becomes a row reduction. Returns the obstacle, if there is one."""
        assert reduction.body is not None
        group = need.group
        varying = [axis for axis in group.result.axes if axis is not ZERO]
        rows = [axis for axis in varying if any(index.depends_on(axis) for index in need.indices)]
        variables = {symbol for index in need.indices for symbol in index.symbols if symbol.extent}
        width = product(axis.extent for axis in varying if axis not in rows)
        may_run = need.use is Use.ROW or (need.use is Use.BRANCH and _may_leave_branch(reduction, need, rows, width))
        if not may_run or variables != {axis.symbol for axis in rows}:
            return "no reduction can run inside an epilogue, a branch or another reduction"
        if group.row_axes is not None:
            is_alike = rows == [axis for axis in group.row_axes if axis is not ZERO]
            return None if is_alike else "their kernel already reduces along other axes"
        in_step = group.result.is_kept or rows == varying[: len(rows)] or width is reduction.body.indices[0].extent
        if not in_step or product(axis.extent for axis in rows) is not reduction.elements:
            return "their rows aren't those of this reduction"
        if (width.constant or 0) > _LONGEST_SERIAL_ROW and (reduction.elements.constant or 1) < 64:
            return "so few and so long rows would leave the device idle"
        group.row_axes = tuple(rows)
        return None


def _may_leave_branch(reduction: Tensor, need: _Need, rows: list[Expr], width: Expr) -> bool:
    """Whether a reduction can run before the branches that use it, as a head's norm does before a partial rotation."""
    assert reduction.body is not None
    pairs = zip(need.indices, reduction.shape, strict=True)
    is_valid_in_every_row = all(index in (*rows, ZERO) and index.extent is extent for index, extent in pairs)
    return is_valid_in_every_row and width is reduction.body.indices[0].extent


def _is_padding(tensor: Tensor, needs: list[_Need]) -> bool:
    """Whether it only pads another tensor, in a way that its readers' loads can do by themselves."""
    assert tensor.body is not None
    if any(need.use is Use.MATRIX for need in needs):
        return guarded_load(tensor.body) is not None
    return moved_load(tensor.body) is not None and len(needs) <= _MOST_COPIES


def _cost_of_body(tensor: Tensor) -> float:
    if tensor.body is None:
        return 0
    if tensor.body.op in graph.ANCHORS:
        return float("inf")
    if tensor.is_view:
        return 0.25  # not 0, so that a chain of views ends somewhere
    ops = [scalar.op for scalar in tensor.body.walk() if scalar.op not in ("load", "constant", "index")]
    return sum(_TRANSCENDENTAL_COST if op.startswith("math.") else 1 for op in ops)
