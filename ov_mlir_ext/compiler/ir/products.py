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
    is_weights = product.columns and product.right.depends_on(product.depth) and all(s in fixed for s in sources)
    return product if is_weights and sources and product.left.depends_on(product.depth) else None
