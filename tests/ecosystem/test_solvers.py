import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import optimistix
import pytest
from jaxtyping import Array, Float

import jarp_eqx as jarp


def test_optax_trains_a_marked_model():
    xs = jax.random.normal(jax.random.key(0), (64, 3))
    target = jnp.array([[1.0, -2.0, 0.5], [0.0, 1.0, 3.0]])
    model = models.layer(activation=jnp.positive, gain=1.0)
    optimiser = optax.adam(0.1)

    def step(carry, _):
        model, state = carry
        grads = jarp.filter_grad(
            lambda m: ((jax.vmap(m)(xs) - xs @ target.T) ** 2).mean()
        )(model)
        updates, state = optimiser.update(grads, state)
        return (optax.apply_updates(model, updates), state), None

    (model, _), _ = jarp.lax.scan(step, (model, optimiser.init(model)), length=400)
    np.testing.assert_allclose(model.weight, target, atol=1e-3)
    assert (model.name, model.activation, model.gain) == ("layer", jnp.positive, 1.0)


@jarp.frozen
class Quantity:
    value: Float[Array, " n"] = jarp.array()
    unit: str = jarp.static(default="m")
    extra: Float[Array, ""] | str = jarp.auto(default="none")


@pytest.mark.parametrize("extra", ["none", jnp.ones(())])
def test_diffrax_takes_marked_state_and_arguments(extra):
    def field(t, y, rate):
        return jax.tree.map(lambda leaf: -rate.value[0] * leaf, y)

    def solve(rate):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=0,
            t1=1,
            dt0=0.05,
            y0=Quantity([1.0, 2.0], extra=extra),
            args=rate,
        ).ys

    rate = Quantity([0.5], "1/s")
    final = jarp.filter_jit(solve)(rate)
    np.testing.assert_allclose(
        final.value, np.exp(-0.5) * np.array([[1, 2]]), rtol=1e-5
    )
    assert final.unit == "m"
    grads = jarp.filter_grad(lambda rate: solve(rate).value.sum())(rate)
    np.testing.assert_allclose(grads.value, -3 * np.exp(-0.5), rtol=1e-4)


@pytest.mark.parametrize(
    "solver", [optimistix.LevenbergMarquardt(1e-6, 1e-6), optimistix.BFGS(1e-6, 1e-6)]
)
def test_optimistix_solves_for_a_marked_object(solver):
    def residuals(q, squares):
        return q.value**2 - squares.value, q.extra - 3

    start = Quantity([1.0, 1.0], extra=jnp.zeros(()))
    found = optimistix.least_squares(
        residuals, solver, start, Quantity([4.0, 9.0])
    ).value
    np.testing.assert_allclose([*found.value, found.extra], [2, 3, 3], rtol=1e-4)
    assert found.unit == "m"


def test_optimistix_takes_a_structure_as_an_argument():
    flat, structure = jarp.ravel(Quantity([1.0], extra=jnp.int32(2).astype(float)))

    def residuals(flat, structure):
        return structure.ravel(structure.unravel(flat)) ** 2 - 4

    solver = optimistix.Newton(1e-6, 1e-6)
    found = optimistix.root_find(residuals, solver, flat, structure).value
    assert eqx.tree_equal(
        structure.unravel(found), Quantity([2.0], extra=jnp.array(2.0)), rtol=1e-5
    )
