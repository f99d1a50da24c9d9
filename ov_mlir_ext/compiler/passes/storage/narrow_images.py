"""Stores the images of a convolutional network in the precision's 16 bits, as the GPU plugin does.

    %1: f32 = convolution(…) + bias    becomes    %1: f32, stored as f16 = convolution(…) + bias

Most of such a network waits for memory. An image that no later convolution needs may hold anything, such as the
coordinates of boxes, and keeps f32. So do all images of a model that comes with an activation scale.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.flow import bound_for_products
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import Contraction, Window
from ov_mlir_ext.compiler.ir.products import as_product
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType


def narrow_images(function: Function, options: Options) -> None:
    narrow, storage = options.narrow_type, function.storage
    if narrow is None or options.activation_scale:
        return
    allowed = bound_for_products(function.jobs) - function.ports() - function.exact
    for job in function.jobs:
        touched = [job.result] if isinstance(job.computation, Contraction | Window) else []
        if isinstance(job.computation, Window):
            reads = (x for reduction in job.computation.store.value.find("reduce") for x in reduction.find("load"))
            touched += [load.detail for load in reads]
        for tensor in touched:
            is_bare_sum = (
                tensor.body is not None and tensor.body.detail == "arith.addf" and not as_product(tensor.body, ())
            )
            if tensor.is_image and tensor in allowed and storage[tensor] is DType.F32 and not is_bare_sum:
                storage[tensor] = narrow
