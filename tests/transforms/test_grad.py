import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from support import assert_same, counted

import jarp_eqx as jarp

MLP = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
X = jnp.ones(2)
NAMES = ["filter_grad", "filter_value_and_grad"]


def loss(model, x, *, label):
    """The loss."""
    return model(x).sum(), label


@pytest.mark.parametrize("name", NAMES)
def test_without_the_marker_it_is_equinox(name):
    ours, theirs = (getattr(m, name)(has_aux=True)(loss) for m in (jarp, eqx))
    assert_same(ours(MLP, X, label="a"), theirs(MLP, X, label="a"))
    assert (ours.__name__, ours.__doc__, ours.__wrapped__) == (
        "loss",
        "The loss.",
        loss,
    )
    with pytest.raises(TypeError, match="passed by position"):
        ours(model=MLP)
    with pytest.raises(ValueError, match="argnums"):
        getattr(jarp, name)(loss, argnums=1)


def test_none_at_fixed_fields_and_equinox_values_elsewhere():
    class Tuned(eqx.Module):
        base: eqx.nn.MLP = jarp.field(trainable=False)
        decay: models.Decay

        def __call__(self, x):
            return self.decay(self.base(x)[0])

    model = Tuned(MLP, models.Decay())
    value, full = eqx.filter_value_and_grad(loss, has_aux=True)(model, X, label=1)
    expected = eqx.filter(
        full, lambda g: g is full.decay.amplitude or g is full.decay.fraction
    )
    ours = jarp.filter_value_and_grad(loss, has_aux=True)
    assert_same(ours(model, X, label=1), (value, expected))
    assert_same(jarp.filter_grad(loss, has_aux=True)(model, X, label=1), (expected, 1))


def test_it_is_a_method_a_pytree_and_the_same_metadata_each_time():
    class Model(eqx.Module):
        w: jax.Array = jarp.array()

        @jarp.filter_grad
        def slope(self, x):
            return self.w * x

    assert Model(1.0).slope(3.0).w == 3
    apply = counted(lambda f: f(2.0 * X[0]))
    slopes = [jarp.filter_jit(apply)(jarp.filter_grad(models.Decay(a))) for a in (1, 2)]
    assert (slopes[1], len(apply.calls)) == (2 * slopes[0], 1)
