"""NIST's certified errors, and its optima from its starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nist import PROBLEMS, reaches_the_optimum, residuals_of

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
    # The errors of this problem are in the tenth digit, and NIST gives only 11.
    assert fit.converged == (name != "Lanczos1")


@pytest.mark.parametrize(("dtype", "least"), [("float32", 50), ("float64", 53)])
def test_nist_from_its_starts(dtype, least):
    count = 0
    with jax.enable_x64(dtype == "float64"):
        for name, problem in PROBLEMS.items():
            for start in problem["starts"]:
                found = jarp.fit(start, residuals=residuals_of(name), throw=False)
                count += reaches_the_optimum(found, problem)
    assert count >= least


def test_a_narrow_valley_of_nist_under_jit():
    fit = jax.jit(lambda start: jarp.fit(start, residuals=residuals_of("Bennett5")))
    assert reaches_the_optimum(
        fit(PROBLEMS["Bennett5"]["starts"][1]), PROBLEMS["Bennett5"]
    )
