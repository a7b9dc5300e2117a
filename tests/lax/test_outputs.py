import equinox as eqx
import jax.numpy as jnp
import pytest
from support import assert_same, run_python

from jarp_eqx import lax


def test_outputs_that_cannot_be_stacked():
    with pytest.raises(TypeError, match=r"cannot be stacked.*'0' vs '1'"):
        lax.map(lambda i: str(int(i)), jnp.arange(2))
    with pytest.raises(TypeError, match=r"cannot be stacked.*shape"):
        lax.map(jnp.zeros, jnp.arange(2))


def test_a_float_in_an_output_module_is_stacked_unless_it_equals_the_carrys(wrap):
    def rates(rate):
        step = wrap(lambda carry, _: (carry, eqx.nn.Dropout(rate)))
        return lax.scan(step, eqx.nn.Dropout(0.5), length=2)[1].p

    assert_same([rates(0.5), rates(0.25)], [0.5, jnp.full(2, 0.25)])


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
            lambda d, w: lax.switch(0, [w(lambda d: 0)], d),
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
