import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_same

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
