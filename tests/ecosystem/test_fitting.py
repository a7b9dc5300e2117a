"""Fixed and bounded fields, against lmfit and against a posterior in closed form."""

import blackjax
import jax
import jax.numpy as jnp
import lmfit
import models
import numpy as np
import pytest
from scipy import optimize, stats

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_values_and_standard_errors_agree_with_lmfit():
    t = np.linspace(0, 6, 80)
    y = 3 * 0.6**t + 0.2 + np.random.default_rng(0).normal(0, 0.05, t.shape)
    parameters = lmfit.create_params(
        amplitude={"value": 1, "min": 0},
        fraction={"value": 0.5, "min": 0, "max": 1},
        offset={"value": 0.2, "vary": False},
    )
    expected = lmfit.minimize(
        lambda p: p["amplitude"] * p["fraction"].value ** t + p["offset"] - y,
        parameters,
    ).params
    with jax.enable_x64():
        start, structure = jarp.ravel(models.Decay(offset=0.2))
        residuals = jax.jit(lambda x: structure.unravel(x)(t) - y)
        fit = optimize.least_squares(
            residuals, start, jax.jacfwd(residuals), (structure.lower, structure.upper)
        )
        assert structure.unravel(fit.x).offset == 0.2
    variance = 2 * fit.cost / (len(y) - structure.size)
    errors = np.sqrt(variance * np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    assert structure.names == ["amplitude", "fraction"]
    for name, value, error in zip(structure.names, fit.x, errors, strict=True):
        assert value == pytest.approx(expected[name].value, rel=1e-6)
        assert error == pytest.approx(expected[name].stderr, rel=1e-3)


def test_posterior_moments_from_blackjax_agree_with_the_closed_form():
    start, structure = jarp.ravel(models.Decay(offset=2.0))

    def log_density(u):  # Gamma(3, rate 2) and Beta(2, 5), less their constants
        d = structure.unravel(structure.constrain(u))
        gamma = 2 * jnp.log(d.amplitude) - d.offset * d.amplitude
        beta = jnp.log(d.fraction) + 4 * jnp.log1p(-d.fraction)
        return gamma + beta + structure.log_det(u)

    sampler = blackjax.hmc(log_density, 0.25, jnp.ones(2), 5)

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 20_000)
    _, u = jax.lax.scan(step, sampler.init(structure.unconstrain(start)), keys)
    draws = structure.unravel(structure.constrain(u))
    for found, exact in [
        (draws.amplitude, stats.gamma(3, scale=0.5)),
        (draws.fraction, stats.beta(2, 5)),
    ]:
        assert found.mean() == pytest.approx(exact.mean(), rel=0.03)
        assert found.std() == pytest.approx(exact.std(), rel=0.05)
