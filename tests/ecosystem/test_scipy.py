import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import integrate, optimize

import jarp_eqx as jarp


@jarp.frozen
class Decay:
    amplitude: Float[Array, ""] = jarp.array()
    rate: Float[Array, ""] = jarp.array()
    unit: str = jarp.static(default="s")
    offset: float = jarp.auto(default=0.5)

    def __call__(self, t):
        return self.amplitude * jnp.exp(-self.rate * t) + self.offset


def test_a_fit_recovers_parameters_and_standard_errors_by_name():
    t = np.linspace(0, 4, 200)
    y = 3 * np.exp(-1.5 * t) + 0.5 + np.random.default_rng(0).normal(0, 0.05, t.shape)
    start, structure = jarp.ravel(Decay(1.0, 1.0))

    def residuals(flat):
        return structure.unravel(flat)(t) - y

    fit = optimize.least_squares(
        residuals, start, jax.jacfwd(residuals), bounds=(structure.broadcast(0), np.inf)
    )
    covariance = np.linalg.inv(fit.jac.T @ fit.jac) * 2 * fit.cost / (len(t) - 2)
    errors = dict(zip(structure.names, np.sqrt(np.diag(covariance)), strict=True))
    model = structure.unravel(fit.x)

    expected, expected_covariance = optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t) + 0.5, t, y, p0=(1, 1)
    )
    np.testing.assert_allclose([model.amplitude, model.rate], expected, rtol=1e-3)
    np.testing.assert_allclose(
        [errors["amplitude"], errors["rate"]],
        np.sqrt(np.diag(expected_covariance)),
        rtol=1e-2,
    )
    assert abs(model.amplitude - 3) < 3 * errors["amplitude"]
    assert abs(model.rate - 1.5) < 3 * errors["rate"]


def test_solve_ivp_on_a_tree():
    start, structure = jarp.ravel(
        {"x": 1.0, "v": 0.0, "name": "spring"}, select=eqx.is_inexact_array_like
    )

    def field(_, flat):
        state = structure.unravel(flat)
        return structure.ravel(state | {"x": state["v"], "v": -state["x"]})

    solution = integrate.solve_ivp(field, (0, 3), start, rtol=1e-6)
    path = structure.unravel(solution.y.T)
    np.testing.assert_allclose(path["x"], np.cos(solution.t), atol=1e-4)
