"""Keeps an op on the device whose sizes depend on data, so that only those few integers go to the host.

The host makes an empty tensor with the integers for its shape, a carrier, and the op reads that shape in their place:

    Tile(x, counts)  ▶  Tile(x, ShapeOf(Broadcast(0, [0, *counts]))[1:])

Such a size is then like any dynamic one, and a new value builds nothing. A signed integer is a difference of two.
"""

from __future__ import annotations

import math

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory
from openvino.utils.types import as_nodes

from ov_mlir_ext.converters.images.bilinear import HAS_ITS_SAMPLES
from ov_mlir_ext.converters.images.interpolate import HAS_ITS_SIZES, SCALE_SLACK
from ov_mlir_ext.converters.indexing.padding import given_padding
from ov_mlir_ext.converters.registry import mode_of
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.rewrite.nonzeros import compacted_nonzeros, first_columns
from ov_mlir_ext.rewrite.replacing import replace_output
from ov_mlir_ext.rewrite.steps.placement import Side
from ov_mlir_ext.rewrite.steps.work import fixed_nodes, is_heavy, reached, refused_nodes, suits_the_device

# The inputs that are sizes, by the op.
_COUNTS = dict.fromkeys(["Broadcast", "Tile", "OneHot", "TopK", "Interpolate"], (1,))
_COUNTS |= {"AdaptiveAvgPool": (1,), "AdaptiveMaxPool": (1,), "EmbeddingSegmentsSum": (3,)}
_SIGNED = {"Reshape": (1,), "VariadicSplit": (2,), "SliceScatter": (2, 3)}
_SIZES = _COUNTS | _SIGNED | dict.fromkeys(["Slice", "StridedSlice", "Pad"], (1, 2))
_RESHAPES = ("Unsqueeze", "Squeeze", "Reshape")
_SUFFIX = "/as sizes"
_MOST_INTEGERS, _LARGEST = 8, 2**31 - 1
_SLACK = 0.01  # of a bin's size, since the kernel may round that otherwise


def is_carrier(node: ov.Node) -> bool:
    return bool(node.get_friendly_name().endswith(_SUFFIX))


def carry_sizes(found: Survey) -> dict[int, Side]:
    """Rewrites the surveyed model in place. Returns the side that some nodes must run on, by their instance ids.

    An op stays as it is if a call of the host precedes it anyway. So does a NonZero, if one follows or nothing heavy.
    """
    types, refused, fixed = [node.get_type_name() for node in found.nodes], refused_nodes(found), fixed_nodes(found)
    carriers, feeds = _Carriers(found), [[n for n, _ in ports if n not in fixed] for ports in found.sources]
    readers: list[list[int]] = [[] for _ in feeds]
    for position, sources in enumerate(feeds):
        for source in sources:
            readers[source].append(position)
    sized = {n for n in refused if types[n] in _SIZES and carriers.can_serve(n)}
    nonzeros = {n for n in refused if types[n] == "NonZero" and carriers.has_elements(found.sources[n][0])}
    heavy = {n for n, node in enumerate(found.nodes) if n not in fixed and suits_the_device(node)}
    hosted = {n for n in refused.keys() - sized - nonzeros if types[n] != "Range" and not is_heavy(found.nodes[n])}
    heavy -= hosted
    backwards = [*enumerate(readers)][::-1]
    nonzeros &= reached(heavy, backwards) - reached(hosted, backwards, heavy)
    on_host = reached(hosted | {n for n in refused.keys() - nonzeros if types[n] == "NonZero"}, enumerate(feeds), heavy)
    for position in sorted(sized - on_host):
        carriers.serve(position)
    for position in sorted(nonzeros - on_host):
        carriers.compact(found.nodes[position])
    for position in (n for n in sorted(refused) if types[n] == "ROIAlign"):
        carriers.count_samples(position)
    return carriers.sides


def _is_by_scales(node: ov.Node) -> bool:
    return mode_of(node, "shape_calculation_mode") == "scales"


def _scales_and_axes(node: ov.Node, sources: list[PortKey]) -> list[PortKey]:
    return sources[2 if node.get_type_info().version_id == "opset4" else 1 :]


class _Carriers:
    def __init__(self, found: Survey) -> None:
        self._found, self._made = found, dict[tuple[PortKey, bool], ov.Output]()
        self.sides: dict[int, Side] = {}

    def has_elements(self, port: PortKey) -> bool:
        return port in self._found.values and self._found.values[port].rank > 0

    def _are_few_integers(self, port: PortKey) -> bool:
        value = self._found.values.get(port)
        if value is None or value.element.is_float:
            return False
        return math.prod(extent.constant or math.inf for extent in value.shape) <= _MOST_INTEGERS

    def _from_data(self, position: int) -> dict[int, PortKey]:
        sources, values = self._found.sources[position], self._found.values
        ports = {n: sources[n] for n in _SIZES[self._found.nodes[position].get_type_name()] if n < len(sources)}
        return {n: port for n, port in ports.items() if port not in values or values[port].known is None}

    def can_serve(self, position: int) -> bool:
        if _is_by_scales(node := self._found.nodes[position]):
            return self._can_scale(node, self._found.sources[position])
        return bool(ports := self._from_data(position).values()) and all(map(self._are_few_integers, ports))

    def serve(self, position: int) -> None:
        if _is_by_scales(node := self._found.nodes[position]):
            self._scale(node, self._found.sources[position])
            return
        for n, port in self._from_data(position).items():
            node.input(n).replace_source_output(self._as_sizes(port, is_signed=node.get_type_name() not in _COUNTS))
        self.sides[node.get_instance_id()] = Side.DEVICE

    def _can_scale(self, node: ov.Node, sources: list[PortKey]) -> bool:
        values, (_, *axes) = self._found.values, _scales_and_axes(node, sources)
        return values.keys() >= set(sources) and all(values[port].known is not None for port in axes)

    def _scale(self, node: ov.Node, sources: list[PortKey]) -> None:
        """Gives an Interpolate by scales the sizes that OpenVINO computes from them, in f32."""
        found, attributes, (scales, *axes) = self._found, node.get_attributes(), _scales_and_axes(node, sources)
        x, rank, known = node.input_value(0), found.values[sources[0]].rank, found.values[scales].known
        numbers = np.array(found.values[axes[0]].axes(rank) if axes else range(rank))
        padding = np.array([(low + high).constant for low, high in given_padding(node, rank)])[numbers]
        extents, factors = ops.gather(ops.shape_of(x), numbers, 0) + padding, found.output(scales)
        scaled = ops.convert(extents, "f32") * ops.add(ops.convert(factors, "f32"), np.float32(SCALE_SLACK))
        sizes = self._carried(ops.convert(scaled, "i64").output(0))
        if known is not None and known.dtype != object:
            sizes = ops.select(known == 1, extents, sizes)
        if mode_of(node, "mode").endswith("pillow"):  # its filter follows from the sizes alone
            attributes["shape_calculation_mode"] = "sizes"
            made = NodeFactory("opset11").create("Interpolate", as_nodes(x, sizes, numbers), attributes)
        else:
            made = NodeFactory("opset4").create("Interpolate", as_nodes(x, sizes, factors, numbers), attributes)
            made.get_rt_info()[HAS_ITS_SIZES] = True
        made.set_friendly_name(node.get_friendly_name())
        replace_output(node.output(0), made.output(0))
        self.sides[made.get_instance_id()] = Side.DEVICE

    def count_samples(self, position: int) -> None:
        """Tells a ROIAlign with a sampling ratio of 0 how many samples along an axis of a bin may lie in the image."""
        node = self._found.nodes[position]
        given, (x, regions, images) = node.get_attributes(), node.input_values()
        if given["sampling_ratio"] or not self._found.values.keys() >= set(self._found.sources[position]):
            return
        factors = np.array([given["spatial_scale"] / given[name] for name in ("pooled_w", "pooled_h")], np.float32)
        first, last = ops.split(ops.convert(regions, "f32"), 1, 2).outputs()
        steps, zero = (
            ops.reshape(ops.multiply(ops.subtract(last, first), factors), [-1], False),
            np.zeros(1, np.float32),
        )
        steps = ops.concat([ops.select(ops.is_finite(steps), steps, zero), zero], 0)
        side = ops.convert(ops.reduce_max(ops.gather(ops.shape_of(x), [2, 3], 0), [0], True), "f32")
        inside = ops.add(side + side, zero + 6)  # samples lie over half a pixel apart
        most = ops.minimum(ops.add(ops.reduce_max(steps, [0], True), zero + _SLACK), inside)
        spare = self._carried(ops.convert(ops.ceiling(most), "i64").output(0))
        padded = ops.pad(regions, np.zeros(2, np.int64), ops.concat([np.zeros(1, np.int64), spare], 0), "constant")
        made = NodeFactory(node.get_type_info().version_id).create("ROIAlign", as_nodes(x, padded, images), given)
        made.get_rt_info()[HAS_ITS_SAMPLES] = True
        made.set_friendly_name(node.get_friendly_name())
        replace_output(node.output(0), made.output(0))
        self.sides |= {own.get_instance_id(): Side.DEVICE for own in (padded, made)}

    def compact(self, nonzero: ov.Node) -> None:
        coordinates, count = compacted_nonzeros(nonzero.input_value(0))
        result = first_columns(coordinates, self._carried(count.output(0)))
        result.set_friendly_name(nonzero.get_friendly_name())
        replace_output(nonzero.output(0), result.output(0))
        self.sides[result.get_instance_id()] = Side.DEVICE

    def _as_sizes(self, port: PortKey, is_signed: bool) -> ov.Output:
        """The same integers. It looks through a list of them, so that those that are known stay so."""
        found, given = self._found, self._found.output(port)
        if found.values[port].known is not None:
            return given
        if (port, is_signed) not in self._made:
            type_, sources = given.get_node().get_type_name(), found.sources[port[0]]
            if type_ == "Concat" and found.values[port].rank == 1 and all(map(self._are_few_integers, sources)):
                made = ops.concat([self._as_sizes(part, is_signed) for part in sources], 0)
            elif type_ in _RESHAPES and self._are_few_integers(sources[0]):
                made = self._as_sizes(sources[0], is_signed)
            else:
                made = self._carried(given) - self._carried(given, sign=-1) if is_signed else self._carried(given)
            shape = np.array([extent.constant for extent in found.values[port].shape], np.int64)
            self._made[port, is_signed] = ops.convert(ops.reshape(made, shape, False), given.get_element_type()).output(
                0
            )
        return self._made[port, is_signed]

    def _carried(self, integers: ov.Output, sign: int = 1) -> ov.Node:
        """The integers times the sign, as a list that follows from a shape. Negative ones become 0."""

        def on_host(node: ov.Node) -> ov.Node:
            self.sides[node.get_instance_id()] = Side.HOST
            return node

        count, zero = math.prod(integers.get_partial_shape().get_max_shape()), np.zeros(1, np.int64)
        listed = on_host(ops.convert(on_host(ops.reshape(integers, np.array([count]), False)), np.int64))
        bounded = on_host(ops.maximum(listed, zero - _LARGEST))
        counts = on_host(ops.maximum(on_host(ops.multiply(bounded, zero + sign)), zero))
        carrier = on_host(ops.broadcast(np.float32(0), on_host(ops.concat([zero, counts], 0))))
        carrier.set_friendly_name(f"{integers.get_node().get_friendly_name()}{_SUFFIX}")
        return ops.gather(ops.shape_of(carrier), np.arange(1, count + 1), 0)
