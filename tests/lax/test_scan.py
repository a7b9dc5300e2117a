import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_same, run_python

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def test_a_stack_of_models_as_xs(wrap):
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(4, 4, 2, 1, key=key))(
        jax.random.split(jax.random.key(0), 3)
    )
    arrays, rest = eqx.partition(layers, eqx.is_array)
    expected, _ = jax.lax.scan(lambda x, a: (eqx.combine(a, rest)(x), None), X, arrays)
    result = lax.scan(wrap(lambda x, layer: (layer(x), layer)), X, layers)
    assert_same(result, (expected, layers), rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda c, i: (c + i, c),
        lambda c, i: (c + [1][i], c),
        lambda c, i: (c + [][i], c),
    ],
)
def test_scan_over_nothing(body):
    with jarp.options(fallback="silent"):
        carry, ys = lax.scan(body, 7, jnp.zeros(0, int))
    assert (carry, ys.shape) == (7, (0,))


def double_in_place(total, row):
    jax.lax.cond(True, lambda r: r.__setitem__(..., 2 * r[...]), lambda r: None, row)
    return total + row[...], total


@pytest.mark.parametrize("reverse", [False, True])
def test_a_ref_as_xs(wrap, reverse):
    ours, theirs = jax.new_ref(X), jax.new_ref(X)
    result = lax.scan(wrap(double_in_place), X[0], ours, reverse=reverse)
    assert_same(result, jax.lax.scan(double_in_place, X[0], theirs, reverse=reverse))
    assert_same([ours[...], theirs[...]], [2 * X] * 2)
    assert_same(lax.map(wrap(lambda row: row[...]), ours), 2 * X)


def test_a_ref_as_xs_in_python_under_jit():
    def weigh(i, row):
        row[...] *= [1.0, 0.0, 2.0, 0.0][i]
        return i + 1, None

    @jax.jit
    def weighed(x):
        ref = jax.new_ref(x)
        lax.scan(weigh, 0, ref)
        return ref[...]

    with pytest.warns(jarp.FallbackWarning):
        assert weighed(X).tolist() == [1, 0, 6, 0]


def test_an_empty_ref_as_xs_in_python(untraceable):
    with jarp.options(fallback="silent"):
        ys = lax.map(untraceable(lambda row: row[...]), jax.new_ref(jnp.ones((0, 2))))
    assert ys.shape == (0, 2)


Step = collections.namedtuple("Step", "carry output")


@pytest.mark.parametrize("pair", [Step, lambda *both: list(both)])
def test_scan_returns_the_kind_of_pair_that_its_function_does(pair, wrap):
    def step(total, x):
        return pair(total + x, total)

    expected = jax.lax.scan(lambda *args: tuple(step(*args)), X[0], X)
    assert_same(lax.scan(wrap(step), X[0], X), pair(*expected))


def test_outputs_that_cannot_be_stacked():
    with pytest.raises(TypeError, match=r"cannot be stacked.*'0' vs '1'"):
        lax.map(lambda i: str(int(i)), jnp.arange(2))
    with pytest.raises(TypeError, match=r"cannot be stacked.*shape"):
        lax.map(jnp.zeros, jnp.arange(2))


def test_a_layer_from_xs_keeps_its_numbers(wrap):
    def halve(layer):
        weight, dropout = layer
        return weight / 2, dropout

    result = lax.map(wrap(halve), (X, eqx.nn.Dropout(0.25)))
    assert_same(result, (X / 2, eqx.nn.Dropout(0.25)))


def test_a_cycle_is_refused_and_leaves_jax_usable():
    run_python("""
        import equinox as eqx, jax, jax.numpy as jnp, pytest
        import jarp_eqx as jarp
        from jarp_eqx import lax

        inside = []
        module = eqx.nn.Lambda(inside)
        inside.append(module)
        plain = {}
        plain["self"] = plain
        x = jnp.ones(2)
        calls = [
            lambda d, w: lax.scan(w(lambda c, x: (c, d)), 0, x),
            lambda d, w: lax.scan(w(lambda c, x: (d, x)), 0, x),
            lambda d, w: lax.scan(w(lambda c, x: (c, x)), d, x),
            lambda d, w: lax.scan(w(lambda c, x: (c, x)), 0, (x, d)),
            lambda d, w: lax.map(w(lambda x: d), x),
            lambda d, w: lax.map(w(lambda x: d), x, batch_size=2),
            lambda d, w: lax.cond(True, w(lambda: d), w(lambda: 0)),
            lambda d, w: lax.cond(False, w(lambda: 0), w(lambda: d)),
            lambda d, w: lax.switch(0, [w(lambda d: 0)] * 2, d),
            lambda d, w: lax.fori_loop(0, 1, w(lambda i, c: d), 0),
            lambda d, w: lax.while_loop(lambda c: True, w(lambda c: d), 0),
            lambda d, w: jarp.fallback_jit(w(lambda: d))(),
            lambda d, w: jarp.fallback_jit(w(lambda d: 0))(d),
        ]
        wraps = [lambda f: f, lambda f: lambda *a: (int(jnp.zeros(())), f(*a))[1]]
        for call in calls:
            for cycle in (plain, module):
                for wrap in wraps:
                    with pytest.raises(RecursionError, match="contains itself"):
                        call(cycle, wrap)
        assert jax.jit(lambda tree: tree["x"].sum())({"x": x}) == 2
    """)
