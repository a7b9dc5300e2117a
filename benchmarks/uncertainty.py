"""`uncertainty`: many small fits against lmfit, and the memory of a large one."""

import time

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
from jaxtyping import Array, Float
from timing import report

import jarp_eqx as jarp

NUM_LINES = 5000
X = np.linspace(-4, 4, 80)


def _gaussian(xp, height, centre, width, base):
    return height * xp.exp(-0.5 * ((X - centre) / width) ** 2) + base


class Line(jarp.Module):
    height: Float[Array, ""] = jarp.array(bounds=(0, None))
    centre: Float[Array, ""] = jarp.array()
    width: Float[Array, ""] = jarp.array(bounds=(0, None))
    base: Float[Array, ""] = jarp.array()


def _ours(y):
    def residuals(line):
        return _gaussian(jnp, line.height, line.centre, line.width, line.base) - y

    params, build = jarp.parameters(Line(1, 0, 1, 0.5))
    solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
    best = optimistix.least_squares(
        lambda p, _: residuals(build(p)), solver, params, throw=False
    ).value
    return jarp.uncertainty(build, best, residuals=residuals)


def _by_lmfit(fit, spectra):
    positive = {"value": 1, "min": 0}
    start = lmfit.create_params(height=positive, centre=0, width=positive, base=0.5)
    fits = (fit(start, y).params for y in spectra)
    return np.array([[(p.value, p.stderr) for p in each.values()] for each in fits])


def _lmfit_minimize(start, y):
    return lmfit.minimize(lambda p: _gaussian(np, **p.valuesdict()) - y, start)


_MODEL = lmfit.Model(_gaussian, independent_vars=["xp"])


def _lmfit_model(start, y):
    return _MODEL.fit(y, start, xp=np)


def _timed(function, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def many_fits():
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, -1, 0.5, 0], [3, 1, 1.2, 1], (NUM_LINES, 4))
    spectra = _gaussian(np, *truth.T[..., None]) + rng.normal(0, 0.05, (NUM_LINES, 80))

    jax.clear_caches()
    fit_all = jax.jit(jax.vmap(_ours))
    fits, first = _timed(fit_all, spectra)
    later = np.median([_timed(fit_all, spectra)[1] for _ in range(9)])
    expected, by_minimize = _timed(_by_lmfit, _lmfit_minimize, spectra)
    _, by_model = _timed(_by_lmfit, _lmfit_model, spectra)
    theirs = {"`lmfit.minimize` in a loop": by_minimize, "`lmfit.Model.fit`": by_model}

    # A quicker answer counts only if it is the same answer.
    values, errors = expected.T
    assert fits.converged.all()
    assert (abs(np.array(jax.tree.leaves(fits.model)) - values) < errors / 10).all()
    np.testing.assert_allclose(list(fits.stderr.values()), errors, rtol=0.01)

    case = f"{NUM_LINES:,} fits of a Gaussian line, with errors"
    report(case, later, theirs)
    report("the same, with compilation", first, theirs)


def _splines(values, x):
    knots = jnp.linspace(0, 1, 50)
    amplitude, phase = (jnp.interp(x, knots, values[key]) for key in "ab")
    return amplitude * jnp.cos(100 * x + phase)


def _peaks(values, x):
    """Each of its own temporary arrays is half as large as the Jacobian."""
    return jnp.exp(-0.5 * ((x[:, None] - values["b"]) / 0.01) ** 2) @ values["a"]


def _memory(function, *args):
    program = jax.jit(function).lower(*args).compile().memory_analysis()
    return program.temp_size_in_bytes + program.output_size_in_bytes


def _large_fit(name, curve):
    def ours(params, x, y):
        return jarp.uncertainty(build, params, residuals=lambda m: curve(m, x) - y)

    def jacobian(params, x, y):
        return jax.jacfwd(lambda params: curve(build(params), x) - y)(params)

    values = {"a": jnp.ones(50), "b": jnp.linspace(0, 1, 50)}
    params, build = jarp.parameters(values, bounds={"a": (0, None)})
    x = jnp.linspace(0, 1, 100_000)
    report(
        f"memory of `uncertainty`, {name} with 100 values and 100,000 residuals",
        _memory(ours, params, x, x),
        {
            "the Jacobian": 100 * x.nbytes,
            "`jax.jacfwd` alone": _memory(jacobian, params, x, x),
        },
        lambda count: f"{count / 1e6:.3g} MB",
    )


def large_fit():
    _large_fit("two splines", _splines)
    _large_fit("50 peaks", _peaks)
