"""`fit` and `uncertainty`, against lmfit, iminuit and NIST's starts."""

import statistics
import sys
import time
from pathlib import Path

import diffrax
import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
from jaxtyping import Array, Float
from scipy.integrate import odeint
from scipy.optimize import curve_fit
from timing import report

import jarp_eqx as jarp

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import nist

NUM_LINES = 5000
X = np.linspace(-4, 4, 80)


def _gaussian(xp, height, centre, width, base):
    return height * xp.exp(-0.5 * ((X - centre) / width) ** 2) + base


class Line(jarp.Module):
    height: Float[Array, ""] = jarp.array(bounds=(0, None))
    centre: Float[Array, ""] = jarp.array()
    width: Float[Array, ""] = jarp.array(bounds=(0, None))
    base: Float[Array, ""] = jarp.array()

    def __call__(self):
        return _gaussian(jnp, self.height, self.centre, self.width, self.base)


def _lines(count):
    """Spectra with Gaussian noise, and spectra of counts."""
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, -1, 0.5, 0.2], [3, 1, 1.2, 1], (count, 4))
    clean = _gaussian(np, *truth.T[..., None])
    return clean + rng.normal(0, 0.05, clean.shape), rng.poisson(50 * clean) * 1.0


def _poisson(xp, mean, counts):
    return xp.sum(50 * mean - counts * xp.log(50 * mean))


def _our_squares(y):
    return jarp.fit(Line(1, 0, 1, 0.5), residuals=lambda line: line() - y)


def _our_likelihood(counts):
    return jarp.fit(Line(1, 0, 1, 0.5), nll=lambda line: _poisson(jnp, line(), counts))


_POSITIVE = {"value": 1, "min": 0}
_START = lmfit.create_params(height=_POSITIVE, centre=0, width=_POSITIVE, base=0.5)


def _by_lmfit(y):
    found = lmfit.minimize(lambda p: _gaussian(np, **p.valuesdict()) - y, _START)
    return np.transpose([(p.value, p.stderr) for p in found.params.values()])


def _by_iminuit(counts):
    minuit = iminuit.Minuit(
        lambda *k: _poisson(np, _gaussian(np, *k), counts), 1, 0, 1, 0.5
    )
    minuit.errordef, minuit.limits[0], minuit.limits[2] = 0.5, (0, None), (0, None)
    with np.errstate(all="ignore"):
        minuit.migrad().hesse()
    return np.array([minuit.values, minuit.errors])


def _timed(function, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def _median_time(function, *args, rounds=9):
    return statistics.median(_timed(function, *args)[1] for _ in range(rounds))


def _require_agreement(fits, theirs):
    """A quicker answer counts only if it is the same answer."""
    values, errors = np.moveaxis(theirs, -2, 0)
    ours = np.moveaxis([jax.tree.leaves(fits.model), [*fits.stderr.values()]], 1, -1)
    assert fits.ok.all()
    agrees = (abs(ours[0] - values) < errors / 10) & np.isclose(ours[1], errors, 0.02)
    assert agrees.mean() > 0.999  # the peers stop short now and then


def first_fit():
    (y,), (counts,) = _lines(1)

    def compile_jacobian():
        jacobian = jax.jacfwd(lambda k: _gaussian(jnp, *k) - y)
        return jax.jit(jacobian)(np.ones(4))

    def compile_hessian():
        hessian = jax.hessian(lambda k: _poisson(jnp, _gaussian(jnp, *k), counts))
        return jax.jit(hessian)(np.ones(4))

    def afresh(function):
        jax.clear_caches()
        return function()

    report(
        "a first fit of a new model, with errors",
        _median_time(afresh, lambda: repr(_our_squares(y))),
        {
            "compiling its Jacobian": _median_time(afresh, compile_jacobian),
            "`lmfit.minimize`": _median_time(_by_lmfit, y),
        },
    )
    report(
        "the same for a likelihood",
        _median_time(afresh, lambda: repr(_our_likelihood(counts))),
        {
            "compiling its Hessian": _median_time(afresh, compile_hessian),
            "iminuit": _median_time(_by_iminuit, counts),
        },
    )


def long_fit():
    t = np.linspace(0, 6, 1_000_000)
    y = 3 * np.exp(-t / 2) + 0.2 + np.random.default_rng(0).normal(0, 0.05, t.size)

    def ours():
        return jarp.fit([1, 1, 0], residuals=lambda k: _decay(jnp, t, *k) - y)

    def theirs():
        return curve_fit(lambda t, *k: _decay(np, t, *k), t, y, [1, 1, 0])[0]

    np.testing.assert_allclose(ours().model, theirs(), rtol=1e-4)
    others = {"`curve_fit`": _median_time(theirs, rounds=5)}
    report("a fit of 1,000,000 points", _median_time(ours, rounds=5), others)


def _decay(xp, t, amplitude, lifetime, offset):
    return amplitude * xp.exp(-t / lifetime) + offset


def _batch(case, ours, theirs, name, data):
    jax.clear_caches()
    fit_all = jax.jit(jax.vmap(ours))
    fits, first = _timed(fit_all, data)
    later = _median_time(fit_all, data)
    expected, in_a_loop = _timed(lambda: np.array(list(map(theirs, data))))
    _require_agreement(fits, expected)
    report(f"{len(data):,} {case}, with errors", later, {name: in_a_loop})
    report("the same, with compilation", first, {name: in_a_loop})


def many_fits():
    spectra, counts = _lines(NUM_LINES)
    _batch("fits of a line", _our_squares, _by_lmfit, "`lmfit.minimize`", spectra)
    _batch("Poisson fits of a line", _our_likelihood, _by_iminuit, "iminuit", counts)


def chunks():
    spectra, _ = _lines(NUM_LINES)
    whole = jax.jit(jax.vmap(_our_squares))
    chunked = jax.jit(lambda y: jax.lax.map(_our_squares, y, batch_size=250))
    with_empty = spectra.copy()
    with_empty[::1000] = np.random.default_rng(0).normal(0, 0.05, (5, 80))
    for case, data in {"no": spectra, "five": with_empty}.items():
        report(
            f"{NUM_LINES:,} fits in chunks of 250, with {case} empty spectra",
            _median_time(chunked, data, rounds=5),
            {"one `vmap`": _median_time(whole, data, rounds=5)},
        )


TIMES = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])


def _rates(xp, amounts, absorption, most, half):
    gut, blood = amounts
    return xp.array(
        [-absorption * gut, absorption * gut - most * blood / (half + blood)]
    )


def _by_diffrax(absorption, most, half):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, k: _rates(jnp, y, *k)),
        diffrax.Tsit5(),
        t0=0,
        t1=TIMES[-1],
        dt0=0.01,
        y0=jnp.array([10.0, 0]),
        args=(absorption, most, half),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
        adjoint=diffrax.ForwardMode(),
    ).ys[:, 1]


def _by_odeint(*k):
    return odeint(lambda y, t: _rates(np, y, *k), [10, 0], [0, *TIMES])[1:, 1]


def ode():
    """A dozen subjects with their own two rates, and one constant that they share."""
    rng = np.random.default_rng(0)
    truth = rng.uniform([0.8, 0.8], [2, 1.6], (12, 2))
    y = np.array([_by_odeint(*k, 3) for k in truth]) + rng.normal(0, 0.1, (12, 10))
    curves = jax.vmap(_by_diffrax, (0, 0, None))

    def ours():
        start = {"a": np.ones(12), "b": np.ones(12), "c": 1}
        return jarp.fit(
            start, residuals=lambda m: curves(*m.values()) - y, bounds={"*": (0, None)}
        )

    def theirs():
        def residuals(params):
            k = np.array(params)
            return [_by_odeint(k[i], k[12 + i], k[-1]) for i in range(12)] - y

        start = lmfit.create_params(**{f"k{i}": _POSITIVE for i in range(25)})
        return lmfit.minimize(residuals, start).params["k24"]

    jax.clear_caches()
    (fit, first), (shared, by_lmfit) = _timed(ours), _timed(theirs)
    assert fit.ok
    assert abs(fit.model["c"] - shared.value) < shared.stderr / 10
    jax.clear_caches()
    jacobian = jax.jacfwd(lambda k: curves(k[:12], k[12:24], k[24]))
    others = {
        "compiling its Jacobian": _timed(jax.jit(jacobian), np.ones(25))[1],
        "lmfit with `odeint`": by_lmfit,
    }
    report("a first fit of an ODE for a dozen subjects, with diffrax", first, others)


def nist_starts():
    cases = [("outside jit", True), ("outside jit", False), ("under jit", False)]
    for place, x64 in cases:
        count = 0
        with jax.enable_x64(x64):
            for name, problem in nist.PROBLEMS.items():

                def fit(start, name=name):
                    residuals = nist.residuals_of(name)
                    return jarp.fit(start, residuals=residuals, throw=False)

                run = jax.jit(fit) if place == "under jit" else fit
                fits = (run(jnp.array(start)) for start in problem["starts"])
                count += sum(nist.reaches_the_optimum(x, problem) for x in fits)
        case = f"NIST's 54 starts that succeed, {place}, float{64 if x64 else 32}"
        report(case, count, {}, str)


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
