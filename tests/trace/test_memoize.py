import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, primitives

import jarp_eqx as jarp
from jarp_eqx import trace

X = jnp.arange(3.0)


def memoized(f):
    def run(*args):
        with trace.memoize():
            return f(*args)

    return run


class TestMemoize:
    def test_identical_calls_are_staged_once(self):
        f = memoized(lambda x: jnp.sin(x) + jnp.sin(x))
        assert primitives(f, X) == ["sin", "add"]
        assert primitives(memoized(lambda x: (jnp.exp(2 * x), jnp.exp(2 * x))), X) == [
            "mul",
            "exp",
        ]

    def test_eagerly_they_run_once(self):
        first, second = memoized(lambda x: (jnp.sin(x), jnp.sin(x)))(X)
        assert first is second
        assert_same(first, jnp.sin(X))

    @pytest.mark.parametrize(
        "transform", [lambda f: f, jax.jit, jax.jacrev, jax.jacfwd, jax.checkpoint]
    )
    @pytest.mark.parametrize("inside", [False, True])
    def test_values_are_unchanged(self, transform, inside):
        def f(x):
            loop = jarp.fori_loop(0, 2, lambda i, c: c * x, x)
            signs = (
                1 / (x * 0.0 + 0.0 * x - 0.0 + 1),
                jnp.copysign(x, 0.0),
                jnp.copysign(x, -0.0),
            )
            return (
                jax.nn.relu(x) + jax.nn.relu(x),
                x**2,
                x**3,
                loop,
                jax.vmap(jnp.sin)(x),
                signs,
            )

        g = transform(memoized(f)) if inside else memoized(transform(f))
        assert_same(g(X), transform(f)(X), rtol=1e-6)

    @pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
    def test_effects_checkpoints_and_refs_are_never_merged(self, jit):
        seen = []
        spy = jax.jit(lambda x: trace.checkpoint(x, key="inner"))

        def f(x):
            refs = jax.new_ref(x), jax.new_ref(x)
            for _ in range(2):
                jax.debug.callback(seen.append, x)
                spy(trace.checkpoint(x, key="outer"))
                refs[0][...] += 1
            return refs[0][...], refs[1][...]

        with trace.collect() as got:
            assert_same(jit(memoized(f))(X), (X + 2, X))
        assert [len(seen), len(got["outer"]), len(got["inner"])] == [2, 2, 2]

    def test_donated_results_and_changed_numpy_operands_are_recomputed(self):
        source = np.ones(2, "f4")
        with trace.memoize():
            jax.jit(lambda x: x + 1, donate_argnums=0)(jnp.sin(X))
            again, before = jnp.sin(X), jax.lax.neg(source).block_until_ready()
            source += 1
            after = jax.lax.neg(source)
        assert_same(again, jnp.sin(X))
        assert (before[0], after[0]) == (-1, -2)

    def test_composites_keep_their_marker(self):
        f = memoized(lambda x: square(x) + square(x))
        assert "stablehlo.composite" in jax.jit(f).lower(X).as_text()


square = jarp.composite(lambda x: x * x, name="test.square")
