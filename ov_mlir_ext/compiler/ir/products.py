"""Recognises matrix products among reductions, by how their operands are indexed."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ZERO, Expr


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
    """The product, if it deserves a GEMM or GEMV: both operands are reused, or one row multiplies weights.

    Any other, such as a batch of dot products, is left to the row reduction.
    """
    product = as_product(tensor.body, tensor.axes)
    if product is None or (product.rows and product.columns):
        return product
    product = product if product.columns else product.transposed()
    sources = [load.detail for load in product.right.find("load")]
    are_weights = sources and all(source in fixed or is_chosen_matrix(source, fixed) for source in sources)
    is_summed = all(side.depends_on(product.depth) for side in (product.left, product.right))
    return product if product.columns and are_weights and is_summed else None


def is_chosen_matrix(tensor: Tensor, fixed: Container[Tensor]) -> bool:
    """Whether it is a batch of weight matrices that data picks from a stack, as in a mixture of experts."""
    if tensor.body is None or tensor.body.op != "let" or len(tensor.shape) != 3:
        return False
    position, element = tensor.body.operands
    return element.op == "load" and element.detail in fixed and not any(map(position.depends_on, tensor.axes[1:]))
