"""Random graphs over the conformance cases, built in OpenVINO and NumPy side by side.

Every registered op has such a case, so a new op joins in by itself. Each value is computed for several feeds, which
differ in their dynamic sizes, and a few more times with rounding noise. A step is dropped if that noise changes its
result too much, as in a comparison of nearly equal floats. So the tolerances can be fixed.
"""

import contextlib
import warnings
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset15 as ops
from numpy.lib.stride_tricks import sliding_window_view

from ov_mlir_ext.conformance.cases import CASES, Case
from ov_mlir_ext.conformance.run import tensor_of
from ov_mlir_ext.converters.registry import ANY, FLOAT, NUMERIC, REGISTRY

NOISE = {"f32": 2e-6, "f16": 2e-3, "bf16": 1.6e-2}  # several times the rounding error
TOLERANCES = {"f32": 1e-4, "f16": 2e-2, "bf16": 1e-1}  # of an element, relative to the tensor's largest
_SIZES = [1, 1, 2, 3, 4, 6, 8, 8, 12, 16, 20, 33]
_MOST_ELEMENTS = 40_000
_LARGEST_VALUE = 10_000
_STRIDE = 1009  # a prime above the number of cases, so that the seeds reach them all


def _windows(x, padding, fill):
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), padding, padding], constant_values=fill), (3, 3), (2, 3))


def _depthwise(x):
    taps = np.tile(_TAPS, (x.get_partial_shape()[1].get_length(), 1, 1, 1, 1))
    return ops.group_convolution(x, _constant_like(x, taps), [1, 1], [1, 1], [1, 1], [1, 1])


def _dense(x):
    taps = np.tile(_TAPS, (16, x.get_partial_shape()[1].get_length(), 1, 1))
    return ops.convolution(x, _constant_like(x, taps), [1, 1], [0, 0], [2, 2], [1, 1])


def _constant_like(x, values):
    return ops.convert(ops.constant(values, np.float32), x.get_element_type())


_TAPS = np.array([[1, -2, 0], [3, 1, -1], [0, 2, 1]]) / 4
_IMAGE = ((1, 4, 6, 8),)
# The plugins pad buffers, change layouts and make views for these, so the patterns mostly leave them native.
NATIVE_CASES = [
    Case("GroupConvolution", _depthwise, lambda x: (_windows(x, (1, 1), 0) * _TAPS).sum((4, 5)), _IMAGE),
    Case(
        "Convolution", _dense, lambda x: (_windows(x, (0, 2), 0) * _TAPS).sum((1, 4, 5))[:, None].repeat(16, 1), _IMAGE
    ),
    Case(
        "AvgPool",
        lambda x: ops.avg_pool(x, [2, 2], [1, 1], [1, 1], [3, 3], False),
        lambda x: _windows(x, (1, 1), 0).mean((4, 5))[:, :, ::2, ::2],
        _IMAGE,
    ),
    Case("Split", lambda x: ops.split(x, 1, 2).outputs(), lambda x: np.split(x, 2, 1), _IMAGE),
    Case("Roll", lambda x: ops.roll(x, [1], [-1]), lambda x: np.roll(x, 1, -1)),
    Case("CumSum", lambda x: ops.cum_sum(x, 0), lambda x: x.cumsum(0)),
    Case("Elu", lambda x: ops.elu(x, 1.0), lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
]
_NATIVE_TYPES = {"Split": ANY, "Roll": NUMERIC}


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bf16" else getattr(ov.Type, name).to_dtype())


def type_of(port):
    return "boolean" if port.get_element_type() == ov.Type.boolean else port.get_element_type().get_type_name()


def _widened(array, name):
    return np.asarray(array).astype(np.float64 if name in FLOAT else bool if name == "boolean" else np.int64)


def _snapped(x, noise, shift):
    """To a coarse grid. Rounding can make close values equal and tiny ones 0, which random noise never does."""
    step = noise * 2.0 ** np.maximum(np.frexp(x)[1] - 1, -3)
    return (np.round(x / step + shift) - shift * (x != 0)) * step


class _UnfitError(Exception):
    """This step doesn't suit these operands."""


@dataclass
class Value:
    """`runs[feed]` holds the exact array, and then the noisy ones. `precision` is the coarsest on the way here."""

    port: ov.Output
    runs: list[list[np.ndarray]]
    precision: str

    @property
    def sizes(self):
        """For each axis, its size in each feed."""
        return list(zip(*(arrays[0].shape for arrays in self.runs), strict=True))

    def differs(self, actual, feed):
        expected = self.runs[feed][0]
        if actual.shape != expected.shape:
            return f"the shape is {actual.shape}, not {expected.shape}"
        limit = TOLERANCES[self.precision] * np.abs(expected).max(initial=0.1) if expected.dtype.kind == "f" else 0
        wrong = ~(np.abs(actual.astype(np.float64) - expected) <= limit)
        return wrong.any() and f"{wrong.sum()} of {wrong.size} differ, as {actual[wrong][0]} from {expected[wrong][0]}"


@dataclass
class Graph:
    model: ov.Model
    patterns: str
    feeds: list[list[np.ndarray]]
    outputs: list[Value]

    def __str__(self):
        def line(node):
            sources = [f"{x.get_node().get_friendly_name()}:{x.get_index()}" for x in node.input_values()]
            return f"{node.get_friendly_name()} {type_of(node.output(0))}{node.get_output_partial_shape(0)} {sources}"

        shapes = [[array.shape for array in feed] for feed in self.feeds]
        return "\n".join([*map(line, self.model.get_ordered_ops()), f"patterns {self.patterns}, feeds {shapes}"])


def _listed(results):
    return results if isinstance(results, list) else [results]


def _outputs(built):
    return [part.output(0) if isinstance(part, ov.Node) else part for part in _listed(built)]


@cache
def _takes_any_rank(number):
    """Whether the case is elementwise."""
    case = [*CASES, *NATIVE_CASES][number]
    x = np.arange(1, 25).reshape(2, 3, 4) % 5 + 1
    try:
        whole, flat = (case.reference(*[y] * len(case.shapes), *case.extra) for y in (x, x.ravel()[::-1]))
        return np.array_equal(np.ravel(whole), flat[::-1])
    except (ValueError, IndexError, TypeError):
        return False


class _Builder:
    def __init__(self, seed, precision, is_whole):
        self.rng, self.precision, self.is_whole = np.random.default_rng(seed), precision, is_whole
        self.is_dynamic = self.rng.random() < 0.5
        self.feeds = 3 if self.is_dynamic else 1
        self.values, self.given, self.left_native = [], {}, set()

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def sizes(self, rank):
        sizes = [(self.pick(_SIZES),) * self.feeds for _ in range(rank)]
        for axis in range(rank):
            if self.is_dynamic and self.rng.random() < 1.2 / rank:
                sizes[axis] = (self.pick(_SIZES), self.pick([*_SIZES, 70]), self.pick([0, 1, 5]))
            elif self.rng.random() < 0.01:
                sizes[axis] = (0,) * self.feeds
        return sizes

    def source(self, sizes, name, fixed=None):
        """A new input or constant."""
        shapes = [tuple(size[feed] for size in sizes) for feed in range(self.feeds)]
        if max(map(np.prod, shapes)) > _MOST_ELEMENTS:
            raise _UnfitError
        least = 0 if name[0] in "ub" else -5
        drawn = (self.rng.standard_normal(s) if name in FLOAT else self.rng.integers(least, 6, s) for s in shapes)
        arrays = [np.asarray(array % 2 if name == "boolean" else array).astype(numpy_type(name)) for array in drawn]
        arrays = arrays if fixed is None else [fixed] * self.feeds
        if self.values and len(set(shapes)) == 1 and self.rng.random() < 0.5:
            node, arrays = ov.op.Constant(tensor_of(arrays[0])), arrays[:1] * self.feeds
        else:
            node = ops.parameter([-1 if len(set(size)) > 1 else size[0] for size in sizes], getattr(ov.Type, name))
            self.given[node] = arrays
        return self.noisy(node.output(0), [[_widened(array, name)] * 7 for array in arrays], self.precision)

    def noisy(self, port, runs, precision):
        name = type_of(port)
        if name not in FLOAT:
            return Value(port, runs, self.precision)
        noise = NOISE[max(name, self.precision, key=NOISE.get)]
        for arrays in runs:
            first, second = (noise * self.rng.choice([-1, 1], arrays[0].shape) for _ in range(2))
            jittered = (x * (1 + n) for x, n in zip(arrays[1:5], (first, -first, second, -second), strict=True))
            arrays[1:] = map(np.asarray, [*jittered, _snapped(arrays[5], noise, 0), _snapped(arrays[6], noise, 0.5)])
        return Value(port, runs, max(name, precision, key=NOISE.get))

    def apply(self, build, reference, *operands):
        """The step's results. OpenVINO's shape inference must agree with the reference for every feed."""
        runs = []
        try:
            with warnings.catch_warnings(action="error"), np.errstate(under="ignore"):
                for feed in range(self.feeds):
                    given = [x.runs[feed] for x in operands]
                    types = (x.port.get_element_type() for x in operands)
                    static = _outputs(build(*map(ops.parameter, (list(x[0].shape) for x in given), types)))
                    if any(
                        port.get_partial_shape().is_static and np.prod(list(port.shape)) > _MOST_ELEMENTS
                        for port in static
                    ):
                        raise _UnfitError
                    runs.append([_listed(reference(*arrays)) for arrays in zip(*given, strict=True)])
                    pairs = zip(static, runs[-1][0], strict=True)
                    if not all(p.get_partial_shape().compatible(ov.PartialShape(list(np.shape(x)))) for p, x in pairs):
                        raise _UnfitError
            ports = _outputs(build(*(x.port for x in operands)))
        except (RuntimeError, ValueError, IndexError, TypeError, Warning) as error:
            raise _UnfitError from error
        precision = max((x.precision for x in operands), key=NOISE.get)
        return [
            self.checked(port, [[run[n] for run in feed] for feed in runs], precision) for n, port in enumerate(ports)
        ]

    def checked(self, port, runs, precision):
        name, rank = type_of(port), port.get_partial_shape().rank
        limits = np.iinfo(numpy_type(name)) if name[0] in "iu" else None
        for array in (np.asarray(array, np.float64) for arrays in runs for array in arrays):
            fits = limits is None or ((limits.min <= array) & (array <= limits.max)).all()
            if not (fits and (np.abs(array) < _LARGEST_VALUE).all()) or rank.is_dynamic or array.ndim > 5:
                raise _UnfitError
        value = self.noisy(port, [[_widened(array, name) for array in arrays] for arrays in runs], precision)
        if any(value.differs(array, feed) for feed, arrays in enumerate(value.runs) for array in arrays[1:]):
            raise _UnfitError
        return value

    def one(self, build, reference, operand):
        return self.apply(build, reference, operand)[0]

    def as_type(self, x, name):
        if type_of(x.port) == name:
            return x
        if name[0] == "u" and type_of(x.port)[0] not in "ub":
            x = self.one(ops.abs, np.abs, x)
        convert = (
            (lambda a: a != 0)
            if name == "boolean"
            else (lambda a: a * 1.0)
            if name in FLOAT
            else lambda a: np.trunc(a * 1)
        )
        return self.one(lambda node: ops.convert(node, getattr(ov.Type, name)), convert, x)

    def with_rank(self, x, rank):
        while len(x.sizes) < rank:
            axis = self.pick([0, len(x.sizes)])
            x = self.one(lambda node, n=axis: ops.unsqueeze(node, n), lambda a, n=axis: np.expand_dims(a, n), x)
        if len(x.sizes) > rank:
            target = np.array([0] * (rank - 1) + [-1])
            x = self.one(lambda node: ops.reshape(node, target, True), lambda a: a.reshape(*a.shape[: rank - 1], -1), x)
        return x

    def with_size(self, x, axis, size):
        if set(x.sizes[axis]) == {size}:
            return x
        indices = np.arange(size) % max(min(x.sizes[axis]), 1)
        return self.one(lambda node: ops.gather(node, indices, axis), lambda a: a.take(indices, axis), x)

    def operands(self, case, name, strictness):
        """A recent value comes first. From `strictness` 1 on, it is given the case's own sizes."""
        x, wanted = self.as_type(self.pick(self.values[-3:]), name), case.shapes[0]
        if _takes_any_rank([*map(id, [*CASES, *NATIVE_CASES])].index(id(case))):
            fresh = [size if self.rng.random() < 0.7 else (1,) * self.feeds for size in x.sizes[self.pick([0, 0, 1]) :]]
            others = [
                self.as_type(self.pick(self.values), name) if self.rng.random() < 0.5 else self.source(fresh, name)
                for _ in case.shapes[1:]
            ]
        else:
            x = self.with_rank(x, len(wanted))
            for axis in range([len(wanted) - case.static, 1, 0][strictness], len(wanted)):
                x = self.with_size(x, axis, wanted[axis])
            tied = dict(zip(wanted, x.sizes, strict=True))  # equal sizes in a case stay equal
            others = [self.source([tied.get(n, (n,) * self.feeds) for n in shape], name) for shape in case.shapes[1:]]
        operands = [x, *others]
        if case.values != "any":
            one = lambda node: ops.constant(1, node.get_element_type())  # noqa: E731
            operands = [self.one(lambda n: ops.add(ops.abs(n), one(n)), lambda a: abs(a) + 1, y) for y in operands]
        extra = (([(n,) * self.feeds for n in a.shape], type_of(tensor_of(a)), a) for a in case.extra)
        return operands + [self.source(*each) for each in extra]

    def step(self, case):
        is_native = any(case is native for native in NATIVE_CASES)
        self.left_native |= {case.op} if is_native else set()
        types = _NATIVE_TYPES.get(case.op, ["f32"]) if is_native else [t for t in REGISTRY[case.op].types if t in ANY]
        for strictness in (0, 0, 1, 1, 2, 2):
            current = type_of(self.values[-1].port)
            name = current if current in types and self.rng.random() < 0.7 else self.pick([types[0], self.pick(types)])
            try:
                self.values += self.apply(case.build, case.reference, *self.operands(case, name, strictness))
            except _UnfitError:
                continue
            return

    def patterns(self, model):
        """All ops, or some types each by itself or in pairs, which leaves the others native."""
        present = sorted({node.get_type_name() for node in model.get_ops()} & REGISTRY.keys())
        chosen = [name for name in present if self.rng.random() < 0.6 and name not in self.left_native]
        if self.rng.random() < (0.2 if self.left_native else 0.6) or not chosen or self.is_whole:
            return "*"
        pairs = [f"pair={name},{self.pick(present)}" for name in chosen]
        return ";".join(pairs + [f"single={name}" for name in chosen])

    def graph(self, first):
        self.values.append(
            self.source(self.sizes(self.pick([0, 1, 2, 2, 3, 3, 4, 4, 4])), self.pick(["f32", self.pick(ANY)]))
        )
        native = 0 if self.is_whole else 0.25
        cases = [
            self.pick(NATIVE_CASES if self.rng.random() < native else CASES) for _ in range(self.rng.integers(2, 7))
        ]
        cases.insert(self.rng.integers(3), first)
        for case in cases:
            self.step(case)
        if len(self.values) < 3:
            raise _UnfitError
        outputs = [self.values[-1], *(self.pick(self.values[1:]) for _ in range(self.rng.integers(3)))]
        results, parameters = [ops.result(x.port) for x in outputs], list(self.given)
        parameters = [node for node in parameters if _reaches(results, node)]
        if not parameters:
            raise _UnfitError
        model = ov.Model(results, parameters)
        feeds = [[self.given[node][feed] for node in parameters] for feed in range(self.feeds)]
        return Graph(model, self.patterns(model), feeds, outputs)


def _reaches(results, parameter):
    waiting = list(results)
    for node in waiting:
        waiting += [source for port in node.input_values() if (source := port.get_node()) not in waiting]
    return parameter in waiting


def random_graph(seed, precision, is_whole=False):
    """`seed` is a pair. Its first number picks a case that the graph tries to include, so few seeds cover many ops.

    One that `is_whole` has no op that is meant to stay native.
    """
    for attempt in range(100):
        with contextlib.suppress(_UnfitError):
            return _Builder([*seed, attempt], precision, is_whole).graph(CASES[seed[0] * _STRIDE % len(CASES)])
    raise AssertionError("no graph could be built")
