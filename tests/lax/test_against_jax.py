"""Whatever `jax.lax` accepts, each wrapper accepts with the same result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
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
