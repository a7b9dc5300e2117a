"""A lack of a concrete value falls back, whichever error reports it."""

import datetime
import enum
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import counted

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.array([-1.0, 2.0, 3.0])
ITEMS = [4, 5, 6]


class Mine(Exception):
    pass


def fail(error):
    raise error


def stored(n):
    out = np.zeros(3)
    out[0] = n
    return out[0]


def explained(n):
    try:
        return ITEMS[n]
    except TypeError:
        raise Mine("n must be an integer") from None


def repeated(n):
    n *= [0]
    return len(n)


@pytest.mark.parametrize(
    "term",
    [
        stored,
        explained,
        repeated,
        lambda n: len(n * [0]),
        lambda n: len(n * (0,)),
        lambda n: np.fromiter([n], float)[0],
        lambda n: enum.IntEnum("Kind", "A B")(n).value,
        lambda n: {"layer1": 10, "layer2": 20}[f"layer{n}"],
        lambda n: int(str(n)),
        lambda n: int(n).bit_length(),
        lambda n: datetime.timedelta(days=int(n)).total_seconds(),
        lambda n: sum(itertools.islice(ITEMS, n)),
        lambda n: np.random.default_rng(n).integers(9).item(),
        lambda n: jax.vmap(jnp.sum, int(n) - 1)(jnp.ones((2, 3)))[0],
        lambda n: jax.lax.fori_loop(0, n, lambda i, c: c + 1.0, 0.0, unroll=2),
    ],
)
def test_a_lack_that_another_error_reports_falls_back(term):
    with pytest.warns(jarp.FallbackWarning):
        total = lax.fori_loop(1, 3, lambda n, total: total + term(n), 0.0)
    assert total == term(1) + term(2)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, n: jarp.fallback_jit(f)(n),
        lambda f, n: lax.cond(True, f, f, n),
        lambda f, n: lax.switch(0, [f, f], n),
        lambda f, n: lax.while_loop(lambda c: c < 2, lambda c: c + f(n - 0 * c), 0),
        lambda f, n: lax.scan(lambda c, x: (f(x), None), 0, n[None])[0],
        lambda f, n: lax.map(f, n[None])[0],
        lambda f, n: lax.map(f, n[None], batch_size=1)[0],
    ],
)
@pytest.mark.parametrize("term", [stored, lambda n: n.block_until_ready()])
def test_such_a_lack_falls_back_in_every_wrapper(call, term):
    with pytest.warns(jarp.FallbackWarning, match="concrete value|block_until_ready"):
        assert call(term, jnp.int32(2)) == 2


def test_a_chained_error_is_raised_whole_if_python_is_ruled_out():
    with jarp.options(fallback="raise"), pytest.raises(ValueError, match="sequ") as e:
        jarp.fallback_jit(stored)(X[0])
    assert isinstance(e.value.__cause__, jax.errors.ConcretizationTypeError)
    with pytest.raises(ValueError, match="cannot help"):
        jax.jit(jarp.fallback_jit(stored))(X[0])


def test_an_error_that_the_caller_is_handling_is_no_cause():
    body = counted(lambda x: fail(Mine()))
    try:
        jax.jit(bool)(1)
    except jax.errors.TracerBoolConversionError:
        with pytest.raises(Mine):
            jarp.fallback_jit(body)(X)
    assert len(body.calls) == 1


def test_an_error_that_is_its_own_cause():
    error = Mine()
    error.__cause__ = error
    with pytest.raises(Mine):
        jarp.fallback_jit(lambda: fail(error))()


def test_fallback_jit_takes_float0_and_refs_in_python():
    def add(tangent, ref, x):
        ref[...] += float(x)
        return tangent

    tangent, ref = np.zeros(2, jax.dtypes.float0), jax.new_ref(1.0)
    with pytest.warns(jarp.FallbackWarning):
        result = jarp.fallback_jit(add)(tangent, ref, X[1])
    assert (result.dtype, result.shape, ref[...]) == (tangent.dtype, (2,), 3)
