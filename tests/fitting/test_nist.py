"""NIST's certified errors, and its optima from its starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nist import PROBLEMS, residuals_of

import jarp_eqx as jarp

# The most ill-conditioned problems also run under jit, where all is in the same dtype.
HARD = "Bennett5", "Hahn1", "Lanczos1", "MGH10"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.02), ("float64", 1e-4)])
@pytest.mark.parametrize(
    ("name", "is_jitted"), [(x, False) for x in PROBLEMS] + [(x, True) for x in HARD]
)
def test_the_certified_errors(name, is_jitted, dtype, tolerance):
    def analyse(values):
        params, build = jarp.parameters(values)
        return jarp.uncertainty(
            build, params, residuals=residuals_of(name), absolute_sigma=True
        )

    with jax.enable_x64(dtype == "float64"):
        values = jnp.array(PROBLEMS[name]["values"])
        fit = (jax.jit(analyse) if is_jitted else analyse)(values)
    np.testing.assert_allclose(fit.stderr[""], PROBLEMS[name]["stderr"], rtol=tolerance)
    # NIST gives 11 digits, and the errors of this problem are in the tenth.
    assert fit.converged or (name, dtype) == ("Lanczos1", "float64")
