"""A program with no Python number in a module gets what `jax.lax` gives."""

import functools
import inspect
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_same

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def keep(fn):
    return fn


# Each takes a module like `jax.lax`, a wrapper for callbacks, an integer and an array.
PROGRAMS = {
    "cond": lambda m, w, n, x: m.cond(n > 0, w(jnp.sin), w(jnp.cos), x),
    "cond on a number": lambda m, w, n, x: m.cond(n, w(jnp.sin), w(jnp.cos), operand=x),
    "older cond": lambda m, w, n, x: m.cond(n > 0, x, w(jnp.sin), -x, w(jnp.cos)),
    "switch": lambda m, w, n, x: m.switch(n, [w(jnp.add), w(jnp.multiply)], x, 2.0),
    "one branch": lambda m, w, n, x: m.switch(n, (w(jnp.sin),), x),
    "while": lambda m, w, n, x: m.while_loop(
        lambda c: c["i"] < n,
        w(lambda c: {"i": c["i"] + 1, "x": 2 * c["x"]}),
        {"i": 0, "x": x},
    ),
    "fori": lambda m, w, n, x: m.fori_loop(
        1, n, w(lambda i, c: (c[0] + i, 2 * c[1])), (0, x)
    ),
    "fori with float bounds": lambda m, w, n, x: m.fori_loop(
        0.0, 2.5, w(lambda i, c: c * x), x
    ),
    "fori unrolled": lambda m, w, n, x: m.fori_loop(
        0, 3, w(lambda i, c: c * x), x, unroll=2
    ),
    "scan": lambda m, w, n, x: m.scan(w(lambda c, y: (c + y, (c, 1.0))), 0.0, x),
    "scan reversed": lambda m, w, n, x: m.scan(
        w(lambda c, y: (c * y[0], c)), 1.0, (x, None), reverse=True, unroll=2
    ),
    "scan by length": lambda m, w, n, x: m.scan(
        w(lambda c, _: (2 * c, c)), x, length=3
    ),
    "map": lambda m, w, n, x: m.map(w(lambda y: {"y": y * y}), x),
    "map in batches": lambda m, w, n, x: m.map(w(jnp.sin), x, batch_size=3),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
class TestAgainstJax:
    @settings(max_examples=4)
    @example(n=-2, size=0, xp=np)
    @example(n=4, size=4, xp=np)
    @example(n=1, size=1, xp=jnp)
    @given(
        n=st.integers(-2, 4),
        size=st.sampled_from([0, 1, 4]),
        xp=st.sampled_from([np, jnp]),
    )
    def test_all_paths_give_the_same_values(self, program, n, size, xp, untraceable):
        x = xp.arange(size, dtype="f4")
        expected = jax.tree.map(jnp.asarray, program(jax.lax, keep, n, x))
        assert_same(
            jax.tree.map(jnp.asarray, program(lax, keep, n, x)), expected, rtol=1e-6
        )
        with jarp.options(fallback="silent"):
            python = program(lax, untraceable, n, x)
        assert_same(jax.tree.map(jnp.asarray, python), expected, rtol=1e-6)

    @pytest.mark.parametrize("traced", [False, True])
    def test_the_same_equations_under_jit(self, program, traced):
        def jaxpr(m):
            made = jax.make_jaxpr(lambda n, x: program(m, keep, n if traced else 2, x))
            return str(made(2, X))

        assert jaxpr(lax) == jaxpr(jax.lax)

    def test_vmap_jvp_and_disable_jit(self, program):
        def results(m):
            batched = jax.vmap(lambda n: program(m, keep, n, X))(jnp.arange(3))
            return batched, jax.jvp(lambda x: program(m, keep, 2, x), (X,), (X,))[0]

        expected = results(jax.lax)
        with jax.checking_leaks():
            assert_same(results(lax), expected, rtol=1e-6)
        with jax.disable_jit():
            plain = jax.tree.map(jnp.asarray, program(lax, keep, 2, X))
        assert_same(plain, expected[1], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["cond", "switch", "while_loop", "fori_loop", "scan", "map"]
)
def test_signatures_are_those_of_jax(name):
    def parameters(m):
        return [
            (p.name, p.kind)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]

    assert parameters(lax) == parameters(jax.lax)


def test_top_level_names():
    for name in ["cond", "switch", "while_loop", "fori_loop", "first_true_index"]:
        assert getattr(jarp, name) is getattr(lax, name)


class Sized(eqx.Module):
    n: int


# Each takes a module like `jax.lax`, an array, and its length.
SYMBOLIC = {
    "upper": lambda m, y, n: m.fori_loop(0, n, lambda i, c: c + y[i], 0.0),
    "lower": lambda m, y, n: m.fori_loop(n - 2, n, lambda i, c: c + y[i], 0.0),
    "index": lambda m, y, n: m.switch(n - 3, [lambda: 1, lambda: 2, lambda: 3]),
    "only index": lambda m, y, n: m.switch(n, [lambda: 1]),
    "pred": lambda m, y, n: m.cond(n, lambda: 1, lambda: 2),
    "operand": lambda m, y, n: m.cond(y[0] < 0, keep, lambda k: k + 1, n),
    "result": lambda m, y, n: m.cond(y[0] < 0, lambda: n, lambda: 2 * n),
    "module": lambda m, y, n: m.cond(y[0] < 0, lambda: Sized(n), lambda: Sized(-n)).n,
    "first carry": lambda m, y, n: m.while_loop(lambda k: k > 1, lambda k: k - 1, n),
    "module carry": lambda m, y, n: (
        m.fori_loop(0, 2, lambda i, s: Sized(s.n - 1), Sized(n)).n
    ),
    "later carry": lambda m, y, n: m.fori_loop(0, 2, lambda i, k: n, 0),
    "scan": lambda m, y, n: m.scan(lambda c, x: (c + x, n), 0.0, y),
    "map": lambda m, y, n: m.map(lambda x: Sized(n), y).n,
}


def export(fn):
    vector = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
    return jax.export.export(jax.jit(lambda y: fn(y, y.shape[0])))(vector)


@pytest.mark.parametrize("program", SYMBOLIC.values(), ids=SYMBOLIC)
def test_a_symbolic_length(program):
    ours, theirs = (export(functools.partial(program, m)) for m in (lax, jax.lax))
    assert_same(ours.call(X), theirs.call(X))


@pytest.mark.parametrize(
    "program",
    [
        lambda y, n: lax.fori_loop(0, n, lambda i, c: [1][c], 0),
        lambda y, n: lax.scan(lambda c, x: ([1][c], x), 0, y),
        lambda y, n: lax.switch(n, [lambda k: [1][k]] * 2, 0),
    ],
)
def test_python_cannot_help_with_a_symbolic_length(program):
    with pytest.raises(jax.errors.TracerIntegerConversionError, match="cannot help"):
        export(program)


def count(carry, _):
    return carry + 1, carry


OPTIONS = {
    "fori unroll": lambda m, w, k: m.fori_loop(0, 3, w(operator.add), 0, unroll=k),
    "scan unroll": lambda m, w, k: m.scan(w(count), 0, X, unroll=k),
    "length": lambda m, w, k: m.scan(w(count), 0, length=k),
    "batch_size": lambda m, w, k: m.map(w(jnp.negative), X, batch_size=k),
    "bounds": lambda m, w, k: m.fori_loop(k, k + k, w(operator.add), 0),
}


@pytest.mark.parametrize("program", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("two", [np.int64(2), np.uint8(2)])
def test_a_numpy_integer_as_an_option(program, two, wrap):
    result = jax.tree.map(jnp.asarray, program(lax, wrap, two))
    assert_same(result, program(jax.lax, keep, two))


@pytest.mark.parametrize("length", [2.0, True, jnp.ceil(1.5), jnp.int4(2)])
def test_any_real_length(length, wrap):
    _, ys = lax.scan(wrap(count), 0, length=length)
    assert_same(ys, jax.lax.scan(count, 0, length=length)[1])


TANGENT = np.zeros(4, jax.dtypes.float0)


@pytest.mark.parametrize(
    "program",
    [
        lambda m, w: m.cond(True, w(keep), w(keep), TANGENT),
        lambda m, w: m.switch(0, [w(keep)], TANGENT),
        lambda m, w: m.fori_loop(0, 2, w(lambda i, c: c), TANGENT),
        lambda m, w: m.while_loop(lambda c: False, w(keep), TANGENT),
        lambda m, w: m.scan(w(lambda c, x: (c, x[1])), 0, (TANGENT, X))[1],
        lambda m, w: m.map(w(lambda x: TANGENT), X),
    ],
)
def test_float0(program, wrap):
    result, expected = program(lax, wrap), program(jax.lax, keep)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


def test_a_token_under_jit():
    def program(m):
        return m.fori_loop(0, 2, lambda i, t: t, jax.lax.create_token())

    ours, theirs = (jax.make_jaxpr(lambda m=m: program(m))() for m in (lax, jax.lax))
    assert str(ours) == str(theirs)
