import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jarp_eqx._partition._arrays import lost_in_cast

DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
EDGES = [0, 0.5, 3.4028235e38, 3.5e38, 65504, 65519, 65520, 1e300]
EDGES += [2**n + d for n in (0, 7, 8, 11, 24, 31, 32, 53, 63) for d in (-1, 0, 1)]


def edges(dtype):
    values = [sign * x for x in EDGES for sign in (1, -1)]
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        return np.array([int(x) for x in values if info.min <= x <= info.max], dtype)
    array = np.array(values, float).astype(dtype)
    return array[np.isfinite(array)]


@pytest.mark.parametrize("may_round", [True, False])
@pytest.mark.filterwarnings("ignore:.* encountered in cast")
def test_what_is_lost_is_what_numpy_changes(may_round):
    for source, target in itertools.product(map(jnp.dtype, DTYPES), repeat=2):
        x = edges(source)
        rounds = jnp.issubdtype(target, jnp.floating) and (
            may_round or jnp.issubdtype(source, jnp.floating)
        )
        expected = [
            not np.isfinite(b) or (not rounds and Fraction(a) != Fraction(b))
            for a, b in zip(x.tolist(), x.astype(target).tolist(), strict=True)
        ]
        found = lost_in_cast(x, target, may_round=may_round)
        assert found.tolist() == expected, (source, target)


@pytest.mark.parametrize("source", ["int32", "uint32", "float32"])
@pytest.mark.parametrize("target", ["int8", "float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore:.* encountered in cast")
def test_a_compiled_check_agrees(source, target):
    def check(x):
        return lost_in_cast(x, jnp.dtype(target), may_round=False)

    x = edges(jnp.dtype(source))
    assert jax.jit(check)(x).tolist() == check(x).tolist()
