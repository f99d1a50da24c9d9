import operator
import random

import pytest

from ov_mlir_ext.program import symbolic
from ov_mlir_ext.program.formulas import formulas
from ov_mlir_ext.program.shapes import SizeValues, flatten, unflatten
from ov_mlir_ext.program.symbolic import expr, size, variable

STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (symbolic.minimum, min),
    (symbolic.maximum, max),
    (symbolic.less, lambda a, b: int(a < b)),
    (symbolic.equal, lambda a, b: int(a == b)),
]
DIVISIONS = [(operator.floordiv, operator.floordiv), (operator.mod, operator.mod)]


@pytest.mark.parametrize("seed", range(20))
def test_simplification_keeps_values_and_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(100):
        n, length = rng.randint(1, 40), size("n")
        extents = [(expr(4), 4), (expr(128), 128), (length, n), (length * 6, n * 6)]
        pool = [(length, n)] + [
            (variable(f"i{k}", e), rng.choice([0, limit - 1, rng.randrange(limit)]))
            for k, (e, limit) in enumerate(extents)
        ]
        values = SizeValues(given := {e.symbol: value for e, value in pool})
        for _ in range(10):
            number = rng.choice([1, 2, 3, 4, 8, 12, 32])
            if rng.random() < 0.45:
                (build, compute), (b, y) = (
                    rng.choice(DIVISIONS),
                    rng.choice([(expr(number), number), (length * number, n * number), (length + 1, n + 1)]),
                )
            else:
                (build, compute), (b, y) = (
                    rng.choice(STEPS + STEPS[:3]),
                    rng.choice([(expr(number), number), rng.choice(pool)]),
                )
            a, x = rng.choice(pool[-4:])
            pool.append((build(a, b), compute(x, y)))
            built, expected = pool[-1]
            assert values(built) == expected, built
            assert built.bounds[0] <= expected <= built.bounds[1], built
        assert formulas([built for built, _ in pool])(given) == [expected for _, expected in pool]


@pytest.mark.parametrize("given", [(0, 0, 1), (1, 1, 1), (1, 5, 5), (6, 1, 3), (1, 1, 7)])
def test_compiled_formulas_agree_with_the_interpreter(given):
    a, b, c = sizes = [size(name) for name in "abc"]
    known = {each.symbol: value for each, value in zip(sizes, given, strict=True)}
    wanted = [symbolic.broadcast(a, b, c), symbolic.select(symbolic.less(a, b), c, a), symbolic.xor(a, c), (c - 4) // b]
    assert formulas(wanted)(known) == [*map(SizeValues(known), wanted)]


def test_splitting_an_offset_and_flattening_it_cancels_with_dynamic_sizes():
    shape = (size("batch"), size("past") + size("new"), expr(12), expr(64))
    offset = variable("offset", symbolic.product(shape))
    assert flatten(unflatten(offset, shape), shape) is offset
