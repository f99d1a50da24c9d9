"""Stores images with their channels innermost, from the first convolution on.

    %1[n, o, y, x] = sum(%0[n, c, y + ky, x + kx] * w[o, c, ky, kx])
    becomes
    %1[n, y, x, o] = sum(%0[n, y + ky, x + kx, c] * packed[o, ky, kx, c])

A convolution is then a GEMM whose operand comes in whole vectors of channels. Each later tensor takes the order of its
largest source, so the transposes that a model has around its norms and attention cancel. An image that arrives in
another order gets a copy, whose channels are padded to a whole vector.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import as_product
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN, advances_along, is_aligned_along
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, choose, constant, node
from ov_mlir_ext.compiler.ir.views import moved_load, offset_of, root_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import Indices, axes, binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, variable

_FEWEST_CHANNELS_TO_PAD = 3
_MOST_TAPS = 4


def channels_last(function: Function, options: Options) -> None:
    order = graph.in_order(function.outputs)
    layouts = _Layouts(graph.fixed_among(order, function.constants), pads_channels=bool(options.target.matrix_types))
    for tensor in order:
        layouts.visit(tensor)


@dataclass(frozen=True)
class _Convolution:
    """A product that is a convolution.

    `depth` counts the `channels` of a group and then the taps. The image's channels are its `axis`.
    """

    image: Scalar
    weights: Scalar
    depth: Expr
    axis: int
    channels: int
    features: Indices

    @property
    def taps(self) -> Expr:
        return self.depth.extent // self.channels


def _slides(load: Scalar, over: Expr, variables: Indices) -> bool:
    return any(i.depends_on(over) and any(map(i.depends_on, variables)) for i in load.indices[2:])


def _as_convolution(tensor: Tensor, fixed: set[Tensor]) -> _Convolution | None:
    product = as_product(tensor.body, tensor.axes)
    if product is None or len(tensor.shape) < 3 or not tensor.dtype.is_float or not product.depth.extent.constant:
        return None
    for side in (product, product.transposed()):
        image, weights, depth = side.left.unwidened, side.right.unwidened, side.depth
        if image.op != "load" or weights.op != "load" or not side.columns or len(image.indices) < 3:
            continue
        features = tuple(axis for axis in tensor.axes if weights.depends_on(axis))
        is_pointwise = weights.detail in fixed and tensor.axes[-1] not in features
        is_pointwise &= image.indices[1].depends_on(depth) and not any(i.depends_on(depth) for i in image.indices[2:])
        channels = _channels(image.indices[1], depth)
        if channels and image.detail not in fixed and (is_pointwise or _slides(image, depth, tensor.axes)):
            return _Convolution(image, weights, depth, 1, channels, features)
    return None


def _along_a_sequence(tensor: Tensor, fixed: set[Tensor]) -> Scalar | None:
    """One tap's term of a depthwise convolution of a few taps over a sequence of vectors, to be written out.

    A state-space layer has one. As a plain formula it fuses with its activation, and reads its state and the new
    tokens where they lie.
    """
    body = tensor.body
    if body is None or body.op != "reduce" or body.detail != "arith.addf" or len(tensor.shape) != 3:
        return None
    (over,), (term,), channel = body.indices, body.operands, tensor.axes[1]
    images = [x for x in term.find("load") if x.detail not in fixed]
    if (
        not 1 < (over.extent.constant or 0) <= _MOST_TAPS
        or len(images) != 1
        or not _slides(images[0], over, tensor.axes)
    ):
        return None
    image = images[0]
    while image.detail.is_view and (earlier := image.detail.element(image.indices)).op == "load":
        image = earlier
    source = image.detail.body
    element = image.detail.element(image.indices) if source is not None and source.op == "choose" else image
    is_a_sequence = any(advances_along(offset_of(root_load(load)), channel) for load in element.find("load"))
    return term.replace(images[0], element) if is_a_sequence else None


def _channels(index: Expr, depth: Expr) -> int | None:
    """How many values the index takes along the depth, if it is that variable's leading digit."""
    own = index - index.substitute(binding([depth], [ZERO]))
    count = int(own.bounds[1]) + 1
    return count if depth.extent % count is ZERO and own is depth // (depth.extent // count) else None


class _Layouts:
    """Chooses each image's layout.

    Visits sources first. `_offsets` tells where an element of an image lies, or the one that it is made from.
    """

    def __init__(self, fixed: set[Tensor], pads_channels: bool) -> None:
        self._fixed, self._pads_channels = fixed, pads_channels
        self._offsets: dict[Tensor, Expr] = {}
        self._turned: set[Tensor] = set()
        self._copies: dict[tuple[Tensor, int], Tensor] = {}

    def visit(self, tensor: Tensor) -> None:
        if tensor.body is None or tensor in self._fixed:
            return
        if (term := _along_a_sequence(tensor, self._fixed)) is not None:
            term, (tap,) = self._with_channels_last(term, tensor), tensor.body.indices
            terms = (term.substitute(binding([tap], [expr(n)])) for n in range(tap.extent.factor))
            tensor.redefine(reduce(partial(arithmetic, "arith.addf"), terms).rewrite(self._past_turned))
            self._turn(tensor, (tensor.axes[1],))
            return
        convolution = _as_convolution(tensor, self._fixed)
        if convolution is not None:
            tensor.redefine(self._as_gemm(tensor, convolution))
        elif tensor.body.op == "reduce":
            self._prepare_window(tensor)
        offsets = [] if convolution else self._source_offsets(tensor)
        if not self._turned.isdisjoint(tensor.sources):
            tensor.redefine(tensor.body.rewrite(self._past_turned))
        if convolution is not None:
            self._turn(tensor, convolution.features)
        elif offsets:
            self._follow(tensor, offsets)

    def _past_turned(self, scalar: Scalar) -> Scalar:
        return (
            scalar.detail.element(scalar.indices) if scalar.op == "load" and scalar.detail in self._turned else scalar
        )

    def _source_offsets(self, tensor: Tensor) -> list[Expr]:
        """The offsets of the images that the tensor reads along the most of its axes."""
        assert tensor.body is not None
        loads = [load for load in tensor.body.find("load") if load.detail in self._offsets]
        loads.sort(key=lambda load: -sum(map(load.depends_on, tensor.axes)))
        most = sum(map(loads[0].depends_on, tensor.axes)) if loads else 0
        return [
            self._offsets[load.detail].substitute(binding(load.detail.axes, load.indices))
            for load in loads
            if sum(map(load.depends_on, tensor.axes)) == most
        ]

    def _follow(self, tensor: Tensor, offsets: list[Expr]) -> None:
        assert tensor.body is not None
        product = as_product(tensor.body, tensor.axes)
        is_matrix = tensor.body.op in graph.OPAQUE or (product is not None and product.rows and product.columns)
        inner = next((a for offset in offsets for a in reversed(tensor.axes) if advances_along(offset, a)), None)
        if is_matrix or (inner is None and tensor.body.op == "reduce"):
            self._offsets[tensor] = flatten(tensor.axes, tensor.shape)
        elif inner is None or moved_load(tensor.body) is not None:
            self._offsets[tensor] = offsets[0]
        else:
            self._turn(tensor, (inner,))

    def _turn(self, tensor: Tensor, inner: Indices) -> None:
        """Makes the tensor a view of a new one, in which the `inner` axes come last."""
        assert tensor.body is not None
        order = sorted(range(len(tensor.shape)), key=lambda n: tensor.axes[n] in inner)
        shape, place = tuple(tensor.shape[n] for n in order), [tensor.axes[n] for n in order]
        self._offsets[tensor] = flatten(place, shape)
        if self._offsets[tensor] is flatten(tensor.axes, tensor.shape):
            return
        body = tensor.body.substitute(binding(place, axes(shape)))
        turned = Tensor(shape, tensor.dtype, body, tensor.origin, is_image=True)
        tensor.redefine(turned.load(place))
        self._turned.add(tensor)

    def _as_gemm(self, tensor: Tensor, convolution: _Convolution) -> Scalar:
        """The convolution's sum, taken over the taps and then the channels."""
        assert tensor.body is not None
        old, taps, count = convolution.depth, convolution.taps, convolution.channels
        channel, tap = variable(f"{old.symbol.name}_channel", count), variable(f"{old.symbol.name}_tap", taps)
        by_digits = binding([old], [channel * taps + tap])
        image, weights = (load.substitute(by_digits) for load in (convolution.image, convolution.weights))
        root, room = offset_of(root_load(image)), count
        if not self._is_in_vectors(root, channel):
            as_given = offset_of(root_load(convolution.image))
            runs = [old, *tensor.axes[-1:] * (taps is ONE)]
            if count < _FEWEST_CHANNELS_TO_PAD or any(is_aligned_along(as_given, v, WIDEST_RUN) for v in runs):
                return tensor.body
            is_whole = image.indices[convolution.axis] is channel
            room = count + -count % WIDEST_RUN * (self._pads_channels and is_whole)
            if room != count or not advances_along(root, channel):
                image = self._from_a_copy(image, convolution.axis, room - count)
        if taps is ONE and room == count:
            return tensor.body.replace(convolution.image, image.substitute(binding([channel], [old])))
        depth = variable(f"{old.symbol.name}_depth", taps * room)
        packed = self._packed(weights, [*convolution.features, tap, channel], room - count, tensor.origin)
        factors = (image, packed.load([*convolution.features, tap, channel]))
        wide = [x if x.dtype is tensor.dtype else node("arith.extf", tensor.dtype, [x]) for x in factors]
        term = arithmetic("arith.mulf", *wide).substitute(binding([tap, channel], [depth // room, depth % room]))
        return node("reduce", tensor.dtype, [term], [depth], "arith.addf")

    def _is_in_vectors(self, offset: Expr, channel: Expr) -> bool:
        return is_aligned_along(offset, channel, WIDEST_RUN if self._pads_channels else 2)

    def _from_a_copy(self, image: Scalar, axis: int, spare: int) -> Scalar:
        """The image's element, read from a copy with the channels last. The window's own padding isn't copied."""
        source: Tensor = image.detail
        if source.body is not None and source.body.op == "choose" and (inner := moved_load(source.body)):
            is_spatial = not source.body.indices[0].depends_on(source.axes[axis])
            if is_spatial and len(inner.indices) == len(source.shape) and inner.indices[axis] is source.axes[axis]:
                shape = _with_spare(source.shape, axis, spare)
                body = source.body.replace(inner, self._from_a_copy(inner, axis, spare))
                body = body.substitute(binding(source.axes, axes(shape)))
                return Tensor(shape, source.dtype, body, source.origin).load(image.indices)
        if (source, spare) not in self._copies:
            shape = _last(_with_spare(source.shape, axis, spare), axis)
            *others, channel = axes(shape)
            element = self._past_turned(source.load([*others[:axis], channel, *others[axis:]]))
            body = choose(less(channel, source.shape[axis]), element, constant(0, source.dtype))
            self._copies[source, spare] = Tensor(shape, source.dtype, body, source.origin, is_kept=True, is_image=True)
        return self._copies[source, spare].load(_last(image.indices, axis))

    def _packed(self, weights: Scalar, variables: list[Expr], spare: int, origin: str) -> Tensor:
        """A copy of the weights with these axes, the last of which has `spare` zeros.

        It is as narrow as the stored weights.
        """
        shape = _with_spare(tuple(v.extent for v in variables), len(variables) - 1, spare)
        root = root_load(weights)
        dtype = root.dtype if root.dtype.bits < weights.dtype.bits else weights.dtype
        element = weights if dtype is weights.dtype else node("retype", dtype, [weights])
        element = element.substitute(binding(variables, axes(shape)))
        body = choose(less(axes(shape)[-1], variables[-1].extent), element, constant(0, dtype))
        packed = Tensor(shape, dtype, body, origin, is_kept=True)
        if weights.detail in self._fixed:
            self._fixed.add(packed)
        return packed

    def _prepare_window(self, tensor: Tensor) -> None:
        """Stores the image of a pooling or a depthwise convolution, since each element is read many times.

        The weights get their channels last if the image has.
        """
        assert tensor.body is not None
        (over,), loads = tensor.body.indices, tensor.body.find("load")
        image = next((x for x in loads if x.detail not in self._fixed and _slides(x, over, tensor.axes)), None)
        if image is None:
            return
        root = root_load(image)
        root.detail.is_kept |= root.detail.body is not None
        channel = tensor.axes[1]
        if over.extent.constant and channel.extent.constant and advances_along(offset_of(root), channel):
            root.detail.is_image = True
            tensor.redefine(self._with_channels_last(tensor.body, tensor))

    def _with_channels_last(self, value: Scalar, window: Tensor) -> Scalar:
        """A part of a depthwise convolution, whose weights lie as [tap, channel]."""
        assert window.body is not None
        (over,), channel = window.body.indices, window.axes[1]
        for weights in value.find("load"):
            if weights.detail in self._fixed and weights.symbols == over.symbols | channel.symbols:
                packed = self._packed(weights, [over, channel], 0, window.origin).load([over, channel])
                wide = packed if packed.dtype is weights.dtype else node("arith.extf", weights.dtype, [packed])
                value = value.replace(weights, wide)
        return value


def _with_spare(shape: Indices, axis: int, spare: int) -> Indices:
    return (*shape[:axis], shape[axis] + expr(spare), *shape[axis + 1 :])


def _last(items: Indices, axis: int) -> Indices:
    return (*items[:axis], *items[axis + 1 :], items[axis])
