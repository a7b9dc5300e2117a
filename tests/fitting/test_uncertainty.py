"""`uncertainty`, against lmfit, iminuit's HESSE, SciPy and closed forms."""

import pickle

import equinox as eqx
import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import Array, Float
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from scipy.optimize import curve_fit
from support import ROOT, compilations, counted, frees

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = np.linspace(-4, 4, 80)
NOISE = np.random.default_rng(0).normal(0, 0.05, (3, 80))


class Peak(jarp.Module):
    height: Float[Array, ""] = jarp.array(bounds=(0, None))
    centre: Float[Array, ""] = jarp.array(bounds=(-3, 3))
    width: Float[Array, ""] = jarp.array(bounds=(0, None))
    base: Float[Array, ""] = jarp.array(default=0.0)

    def __call__(self, x):
        return (
            self.height * jnp.exp(-0.5 * ((x - self.centre) / self.width) ** 2)
            + self.base
        )


def gaussian(x, height, centre, width, base):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + base


def eagerly(function):
    return function


def at(model, residuals, kind="residuals", jit=eagerly, **options):
    """The errors at given values, from residuals that are divided by their noise."""
    params, build = jarp.parameters(jax.tree.map(jnp.asarray, model), **options)
    given = {"residuals": residuals, "absolute_sigma": True}
    if kind == "nll":
        given = {"nll": lambda m: jnp.sum(residuals(m) ** 2) / 2}
    return jit(lambda build, best: jarp.uncertainty(build, best, **given))(
        build, params
    )


def errors_at(model, **options):
    params, build = jarp.parameters(model)
    return jarp.uncertainty(build, params, **options)


KINDS = pytest.mark.parametrize("kind", ["residuals", "nll"])
JITS = pytest.mark.parametrize("jit", [eagerly, jax.jit])


def linear_fit(columns, y, noise=0.05):
    design = np.transpose(columns)
    covariance = np.linalg.inv(design.T @ design) * noise**2
    return np.linalg.lstsq(design, y)[0], np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_against_curve_fit(absolute_sigma):
    y = gaussian(X, 2, 0.3, 0.7, 1) + NOISE[0]
    values, covariance = curve_fit(
        gaussian, X, y, [1, 0, 1, 0], np.full(80, 0.1), absolute_sigma
    )
    fit = errors_at(
        Peak(*values),
        residuals=lambda peak: (peak(X) - y) / 0.1,
        absolute_sigma=absolute_sigma,
    )
    assert fit.ok
    assert (fit.dof, fit.cost) == (76, pytest.approx(76 * fit.reduced_chi2))
    assert fit.names == list(fit.stderr) == ["height", "centre", "width", "base"]
    assert_allclose(jax.tree.leaves(fit.model), values, rtol=1e-4)
    errors = np.sqrt(np.diag(covariance))
    assert_allclose(list(fit.stderr.values()), errors, rtol=1e-3)
    assert_allclose(fit.correlation, covariance / np.outer(errors, errors), atol=1e-3)
    assert_allclose(fit.covariance, covariance, atol=1e-3 * errors.min() ** 2)
    assert_allclose(
        fit.reduced_chi2, np.sum((gaussian(X, *values) - y) ** 2) / 0.76, 1e-4
    )

    (area, curve), (area_error, band) = fit.propagate(
        lambda p: (p.height * p.width, p(X))
    )
    slopes = np.array([values[2], 0, values[0], 0])
    assert_allclose(
        [area, area_error],
        [values[0] * values[2], np.sqrt(slopes @ covariance @ slopes)],
        1e-3,
    )
    nearby = np.array([gaussian(X, *(values + 1e-6 * e)) for e in np.eye(4)])
    slopes = (nearby - gaussian(X, *values)).T / 1e-6
    assert_allclose(curve, gaussian(X, *values), rtol=1e-4)
    assert_allclose(band, np.sqrt(np.diag(slopes @ covariance @ slopes.T)), rtol=1e-3)


def test_ties_scales_and_fixed_values_against_lmfit():
    y = np.array([gaussian(X, h, 0.3, w, 1) for h, w in [(2, 0.5), (3, 1)]]) + NOISE[:2]
    theirs = lmfit.Parameters()
    theirs.add_many(("h0", 1), ("c0", 0), ("w0", 0.6), ("b0", 1, False), ("h1", 1))
    theirs.add("c1", expr="c0")
    theirs.add("w1", expr="2 * w0")
    theirs.add("b1", 0.5)
    result = lmfit.minimize(
        lambda p: [gaussian(X, *row) for row in np.reshape(p, (2, 4))] - y, theirs
    )
    params, build = jarp.parameters(
        [Peak(*row) for row in np.reshape(result.params, (2, 4))],
        tie={"1.centre": "0.centre", "1.width": lambda m: 2 * m[0].width},
        exclude="0.base",
        scale={"1.base": 10},
    )
    fit = jarp.uncertainty(
        build, params, residuals=lambda peaks: [peaks[i](X) - y[i] for i in (0, 1)]
    )
    expected = [p.stderr for name, p in result.params.items() if name != "b0"]
    assert_allclose(list(fit.stderr.values()), expected, rtol=1e-3)
    assert fit.correlation[1, 4] == pytest.approx(1)
    assert fit.reduced_chi2 == pytest.approx(result.redchi, rel=1e-3)


def test_a_likelihood_against_hesse():
    counts = np.random.default_rng(1).poisson(gaussian(X, 20, 0.3, 0.7, 2))

    def theirs(*values):
        return np.sum(gaussian(X, *values) - counts * np.log(gaussian(X, *values)))

    minuit = iminuit.Minuit(theirs, 20, 0.3, 0.7, 2)
    minuit.errordef = 0.5
    minuit.migrad().hesse()
    params, build = jarp.parameters(Peak(*minuit.values))
    fit = eqx.filter_jit(jarp.uncertainty)(
        build, params, nll=lambda p: jnp.sum(p(X) - counts * jnp.log(p(X)))
    )
    assert fit.converged
    assert (fit.dof, fit.cost) == (None, pytest.approx(minuit.fval, rel=1e-5))
    assert_allclose(list(fit.stderr.values()), minuit.errors, rtol=5e-3)
    assert_allclose(fit.correlation, minuit.covariance.correlation(), atol=5e-3)


def test_partly_free_arrays_and_their_copies():
    y = 1 + 2 * X + NOISE[0]
    (a, c), errors = linear_fit([X**0, X**2], y - 2 * X)
    model = {"k": np.array([a, 2, c]), "copy": np.zeros(3), "f": 1.0, "g": 1.0}
    fit = at(
        model,
        lambda m: (jnp.polyval(m["copy"][::-1], X) - y) / 0.05,
        exclude=["k[1]", "f"],
        tie={"copy": "k", "g": "f"},
    )
    assert fit.names == ["copy[0]", "copy[2]", "k[0]", "k[2]"]
    for path in ("k", "copy"):
        assert_allclose(fit.stderr[path], [errors[0], 0, errors[1]], rtol=1e-4)
    assert (fit.stderr["g"], fit.covariance.shape) == (0, (4, 4))


def shares_fit(shares, counts, shift):
    params, build = jarp.parameters(
        {"p": jnp.array(shares)}, transform={"p": biject_to(constraints.simplex)}
    )
    best = {"p.raw": params["p.raw"] + jnp.array(shift)}
    return jarp.uncertainty(
        build, best, nll=lambda m: -jnp.log(m["p"]) @ jnp.array(counts)
    )


def test_shares_get_the_multinomial_covariance():
    p = np.array([0.2, 0.3, 0.5])
    fit = shares_fit(p, 200 * p, [0, 0])
    assert fit.converged
    assert_allclose(fit.covariance, (np.diag(p) - np.outer(p, p)) / 200, rtol=1e-3)


@pytest.mark.parametrize(("empty", "shift"), [(0, [-5, 0]), (2, [0, 3]), (2, [0, 30])])
def test_an_empty_share_is_at_its_bound(empty, shift):
    p = np.insert([0.4, 0.6], empty, 0)
    start = np.abs(p - 1e-4 * np.insert([0.4, 0.6], empty, 1))
    fit = shares_fit(start, 200 * p, shift)
    assert fit.converged
    assert fit.at_bound["p"].tolist() == (p == 0).tolist()
    assert_allclose(
        fit.stderr["p"], np.where(p, np.sqrt(0.24 / 200), np.nan), rtol=1e-2
    )


@KINDS
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("short_by", "repeats", "jit"),
    [(0, 500, jax.jit), (0, 1, eagerly), (0.03, 1, eagerly), (-0.03, 1, eagerly)],
)
def test_what_the_data_cannot_tell_apart(kind, x64, short_by, repeats, jit):
    x = np.tile(X + 3, repeats)
    y = 0.06 * x + 1 + np.tile(NOISE[0], repeats)
    (slope, c), errors = linear_fit([x, x**0], y)
    model = {"a": 0.3, "b": (slope + short_by * errors[0]) / 0.3, "c": c, "unused": 1.0}
    with jax.enable_x64(x64):
        fit = at(model, lambda m: (m["a"] * m["b"] * x + m["c"] - y) / 0.05, kind, jit)
        _, of_product = fit.propagate(lambda m: m["a"] * m["b"])
        assert (fit.converged, fit.ok) == (True, False)
        assert "cannot tell a, b apart" in repr(fit)
        assert ("64-bit" in repr(fit)) == (not x64)
    errors = errors if x64 else [np.inf, np.inf]
    assert_allclose(
        list(fit.stderr.values()), [np.inf, np.inf, errors[1], np.inf], 1e-2
    )
    assert of_product == pytest.approx(errors[0], 1e-2)
    assert np.isinf(fit.covariance[0, 0])


@KINDS
@JITS
def test_a_value_without_effect_spoils_no_other(kind, jit):
    y = 2 * X + 1 + NOISE[0]
    (a, c), errors = linear_fit([X, X**0], y)
    model = {"a": a, "b": 1e-12, "c": c}
    fit = at(model, lambda m: (m["a"] * X + m["c"] - y) / 0.05, kind, jit)
    assert_allclose(list(fit.stderr.values()), [errors[0], np.inf, errors[1]], 1e-4)
    assert fit.propagate(lambda m: m["a"] + m["b"])[1] == np.inf
    assert "has no effect" in repr(fit)


@KINDS
def test_no_product_gets_a_finite_error_by_rounding(kind):
    rng = np.random.default_rng(0)
    x, factors = np.tile(rng.uniform(0, 4, (500, 4)), 20), rng.uniform(0.3, 3, (500, 2))
    y = factors.prod(axis=1, keepdims=True) * x + rng.normal(30, 0.05, x.shape)
    slopes, bases = np.array(list(map(np.polyfit, x, y, [1] * 500))).T

    @jax.jit
    @jax.vmap
    def fit(k, x, y):
        return at(k, lambda k: (k[0] * (k[1] * x) + k[2] - y) / 0.05, kind)

    fits = fit(np.c_[factors[:, 0], slopes / factors[:, 0], bases], x, y)
    assert fits.converged.all()
    assert np.isinf(fits.stderr[""]).all()


@JITS
@pytest.mark.parametrize("family", ["Poisson", "Binomial"])
@pytest.mark.parametrize("first_year", [1990, 2015])
def test_a_trend_over_calendar_years_against_statsmodels(family, first_year, jit):
    year = np.repeat(np.arange(first_year, 2025.0), 20)
    family, rng = getattr(sm.families, family)(), np.random.default_rng(0)
    mean = family.link.inverse(1 + 0.04 * (year - 2020))
    is_poisson = isinstance(family, sm.families.Poisson)
    y = rng.poisson(mean) if is_poisson else rng.binomial(1, mean)
    expected = sm.GLM(y, sm.add_constant(year), family).fit(tol=1e-12)

    def nll(k):
        linear = k[0] + k[1] * year
        return jnp.sum(
            (jnp.exp if is_poisson else jax.nn.softplus)(linear) - y * linear
        )

    fit = jit(lambda k: errors_at(k, nll=nll))(jnp.array(expected.params))
    assert fit.ok
    assert_allclose(fit.stderr[""], expected.bse, rtol=3e-4)


@KINDS
def test_an_exponential_over_unix_times_gives_no_finite_error(kind):
    time = np.float32(1.8e9 + 75 * X)

    def residuals(m):
        return (m["a"] * jnp.exp(m["k"] * time) + m["c"] * X**2 - 1 - NOISE[0]) / 0.05

    (a, c), _ = linear_fit([X**0, X**2], 1 + NOISE[0])
    fit = at({"a": a, "k": 0.0, "c": c}, residuals, kind)
    assert not np.isfinite(list(fit.stderr.values())).any()


@KINDS
def test_a_slope_far_from_the_origin_gives_the_right_error_or_none(kind):
    """Unix times in float32 come in steps of two minutes."""
    u = np.linspace(0, 1, 80)
    y = 1 + NOISE[0]
    spans = np.geomspace(130, 1e9, 60)
    times = np.float32(1.8e9 + spans[:, None] * u).astype(float)
    fits = [linear_fit([time - time[0], u**0, u**2], y) for time in times]
    values, expected = np.moveaxis(fits, 1, 0)
    values[:, 1] -= values[:, 0] * times[:, 0]

    @jax.jit
    @jax.vmap
    def errors(k, time):
        return at(k, lambda k: (k[0] * time + k[1] + k[2] * u**2 - y) / 0.05, kind)

    found = errors(values, times).stderr[""][:, 2]
    is_finite = np.isfinite(found)
    assert_allclose(found[is_finite], expected[is_finite, 2], rtol=0.05)
    assert is_finite[spans > 1e7].all()
    assert np.isinf(found[spans < 7200]).all()


@JITS
def test_the_band_of_a_line_through_unix_times(jit):
    time, y = np.float32(1.8e9 + 150 * X), 1 + NOISE[0]
    fit = at(
        np.array([0, y.mean()]), lambda k: (k[0] * time + k[1] - y) / 0.05, jit=jit
    )
    _, band = fit.propagate(lambda k: k[0] * time + k[1])
    assert np.isinf(band[np.array([0, -1])]).all()


@pytest.mark.parametrize("x64", [False, True])
def test_every_residual_counts_even_one_that_is_exactly_zero(x64):
    x = np.arange(400.0)
    counts = np.random.default_rng(0).poisson(gaussian(x, 50, 200, 4, 0))
    values, covariance = curve_fit(
        lambda x, *k: gaussian(x, *k, 0), x, counts, [50, 200, 4]
    )
    with jax.enable_x64(x64):
        fit = errors_at(jnp.array(values), residuals=lambda k: Peak(*k)(x) - counts)
    assert fit.dof == 397
    assert_allclose(fit.stderr[""], np.sqrt(np.diag(covariance)), rtol=1e-3)


def mean_of(y):
    start = {"mean": jnp.nanmean(y)}
    return errors_at(start, residuals=lambda m: m["mean"] - y, where=~jnp.isnan(y))


def test_missing_data_take_no_part_in_the_noise():
    sizes = 80, 10, 1
    y = np.where(np.arange(80) < np.c_[list(sizes)], NOISE[0], np.nan)
    fits = jax.vmap(mean_of)(y)
    expected = [NOISE[0, :n].std(ddof=1) / np.sqrt(n) for n in sizes[:2]]
    assert_allclose(fits.stderr["mean"], [*expected, np.nan], rtol=1e-4)
    assert fits.converged.tolist() == [True, True, False]
    assert fits.dof.tolist() == [79, 9, 0]
    assert mean_of(y[1]).stderr["mean"] == pytest.approx(expected[1], rel=1e-4)
    assert "degrees of freedom: 9" in repr(mean_of(y[1]))
    with pytest.raises(ValueError, match="1 residuals cannot"):
        mean_of(y[2])


def test_a_mask_is_a_tree_like_the_residuals_and_broadcasts():
    y = np.where(X > 0, NOISE[:2], np.nan)
    used = np.append(y[:, X > 0], NOISE[2, :2])
    fit = errors_at(
        jnp.array(used.mean()),
        residuals=lambda m: {"a": m * (1 + 0 * y) - y, "b": m - NOISE[2, :3]},
        where={"a": X > 0, "b": [True, True, False]},
    )
    assert fit.stderr[""] == pytest.approx(used.std(ddof=1) / np.sqrt(82), rel=1e-4)


def test_an_undetermined_value_takes_no_degree_of_freedom():
    x = X + 1
    y = 2 * x + 1 + NOISE[0]
    (slope, base), covariance = np.polyfit(x, y, 1, cov=True)
    with jax.enable_x64():
        fit = errors_at(
            jnp.array([slope, 1, base]), residuals=lambda k: k[0] * k[1] * x + k[2] - y
        )
    assert fit.dof == 78
    assert fit.stderr[""][2] == pytest.approx(np.sqrt(covariance[1, 1]), rel=1e-4)


@KINDS
@pytest.mark.parametrize(
    ("option", "slope"),
    [
        ({"bounds": {"a": (0, None)}}, 1e-30),
        ({"bounds": {"a": (0, None)}}, 1e-6),
        ({"bounds": {"a": (-5, -0.02)}}, -0.020001),
        ({"transform": {"a": biject_to(constraints.positive)}}, 1e-6),
    ],
)
def test_a_value_at_its_bound_shrinks_no_error(kind, option, slope):
    x = X + 5
    y = 1 - 0.01 * x + NOISE[0]
    (c,), (if_held,) = linear_fit([x**0], y - slope * x)
    _, (of_slope, of_c) = linear_fit([x, x**0], y)
    fit = at(
        {"a": slope, "b": slope, "c": c},
        lambda m: (m["b"] * x + m["c"] - y) / 0.05,
        kind,
        jax.jit if slope < 0 else eagerly,
        tie={"b": "a"},
        **option,
    )
    assert (fit.converged, fit.ok) == (True, False)
    assert fit.at_bound == {"a": True, "b": True, "c": False}
    # The Hessian by the parameter of a transform does not show the natural curvature.
    is_held = kind == "nll" and "transform" in option
    expected = [np.nan, np.nan, if_held] if is_held else [of_slope, of_slope, of_c]
    assert_allclose(list(fit.stderr.values()), expected, rtol=1e-3)
    assert ("held" in repr(fit)) == is_held


@JITS
def test_only_a_value_along_which_a_likelihood_curves_downward_is_held(jit):
    def nll(m):
        wrong_way = m["down"] - m["down"] ** 2 + m["down"] * m["c"]
        return wrong_way + m["up"] + (m["up"] ** 2 + (m["c"] + m["up"]) ** 2) / 2

    start = {"c": jnp.zeros(()), "down": jnp.array(1e-9), "up": jnp.array(1e-9)}
    params, build = jarp.parameters(start, bounds={"down": (0, 1), "up": (0, 1)})
    fit = jit(lambda best: jarp.uncertainty(build, best, nll=nll))(params)
    assert fit.converged
    assert_allclose(list(fit.stderr.values()), [np.sqrt(2), np.nan, 1], rtol=1e-4)
    assert np.isnan(fit.propagate(lambda m: 2 * m["down"])[1])
    assert "at bound, held" in repr(fit).splitlines()[2]
    assert "with the value held there" in repr(fit)


@KINDS
@pytest.mark.parametrize("slope", [0, 0.002, 0.1])
def test_two_errors_cover_the_truth_also_near_a_bound(kind, slope):
    x, rng = X + 5, np.random.default_rng(0)
    y = 1 + slope * x + rng.normal(0, 0.05, (2000, 80))
    free = np.polyfit(x, y.T, 1).T
    best = np.where(free[:, :1] > 0, free, np.c_[np.full(2000, 1e-9), y.mean(axis=1)])

    @jax.jit
    @jax.vmap
    def fit(a, c, y):
        def residuals(m):
            return (m["a"] * x + m["c"] - y) / 0.05

        return at({"a": a, "c": c}, residuals, kind, bounds={"a": (0, None)})

    fits = fit(*best.T, y)
    at_bound = np.asarray(fits.at_bound["a"])
    assert (at_bound == (free[:, 0] <= 0)).all()
    covers = abs(best[:, 1] - 1) < 2 * fits.stderr["c"]
    assert 0.94 < covers.mean() < 0.99
    assert (~covers[at_bound]).sum() <= 0.01 * at_bound.sum()
    # The medians include the fits at a bound.
    median = float(repr(fits).splitlines()[3].split()[1])
    assert median == pytest.approx(np.median(best[:, 1]), abs=1e-3)


@KINDS
def test_near_a_bound_is_not_on_it(kind):
    x, y = X + 5, 1 + 0.01 * X + NOISE[0]
    (a, c), errors = linear_fit([x, x**0], y)
    residuals = lambda m: (m["a"] * x + m["c"] - y) / 0.05  # noqa: E731
    fit = at(
        {"a": a, "c": c}, residuals, kind, bounds={"a": (a - errors[0] / 20, None)}
    )
    assert fit.converged
    assert_allclose(list(fit.stderr.values()), errors, rtol=1e-3)
    # A solver is stuck where the map is flat, though the cost falls away from there.
    stuck = at({"a": 1e-20, "c": y.mean()}, residuals, kind, bounds={"a": (0, None)})
    assert not stuck.converged
    assert not stuck.at_bound["a"]


@KINDS
@pytest.mark.parametrize("factor", [1.0001, 2.5])  # Newton's step from 2.5 passes 0
def test_a_model_is_not_called_at_a_bound_that_is_far_away(kind, factor):
    y = 1 + NOISE[0]

    def residuals(m):
        k = eqx.error_if(m["k"], m["k"] <= 0, "as a solver would")
        return (jnp.log(k) + 1 - y) / 0.05

    k = np.exp(y.mean() - 1)
    fit = at({"k": k * factor}, residuals, kind, bounds={"k": (0, None)})
    assert fit.converged == (factor < 2)
    if fit.converged:
        assert fit.stderr["k"] == pytest.approx(k * 0.05 / np.sqrt(80), rel=1e-3)


@KINDS
def test_a_peak_without_height_is_not_ok(kind):
    y = gaussian(X, -0.1, 0, 1, 1) + NOISE[0]
    fit = at(Peak(1e-6, 0.2, 1, y.mean()), lambda peak: (peak(X) - y) / 0.05, kind)
    assert (fit.ok, fit.at_bound["height"], fit.at_bound["centre"]) == (
        False,
        True,
        False,
    )
    assert not fit.stderr["centre"] < 6
    assert not fit.stderr["base"] < 0.999 * 0.05 / np.sqrt(80)


@KINDS
@pytest.mark.parametrize("bounds", [None, {"*": (0, None)}])
def test_tiny_values_beside_huge_ones(kind, bounds):
    y = 3 * X + 2 + NOISE[0]
    values, errors = linear_fit([X, X**0], y)
    sizes = np.array([1e-24, 1e22])
    model = dict(zip("ab", values * sizes, strict=True))
    fit = at(
        model,
        lambda m: (m["a"] * 1e24 * X + m["b"] * 1e-22 - y) / 0.05,
        kind,
        bounds=bounds,
    )
    assert fit.converged
    assert_allclose(list(fit.stderr.values()), errors * sizes, rtol=1e-3)
    assert_allclose(np.diag(fit.covariance), (errors * sizes) ** 2, rtol=2e-3)


@pytest.mark.parametrize("size", [1e-24, 1e22])
def test_the_noise_of_tiny_or_huge_residuals(size):
    y = size * (1 + NOISE[0])
    params, build = jarp.parameters(jnp.array(y.mean()))
    fit = jarp.uncertainty(build, params, residuals=lambda mean: mean - y)
    assert_allclose(fit.stderr[""], y.std(ddof=1) / np.sqrt(80), rtol=1e-3)


@KINDS
def test_converged_means_within_a_tenth_of_an_error(kind):
    y = 1 + NOISE[0]

    @jax.jit
    def fit_at(mean):
        return at({"mean": mean}, lambda m: (m["mean"] - y) / 0.05, kind)

    @given(distance=st.floats(0, 0.08) | st.floats(0.12, 100))
    def law(distance):
        fit = fit_at(y.mean() + distance * 0.05 / np.sqrt(80))
        assert fit.converged == fit.ok == (distance < 0.1)
        assert repr(fit).startswith("NOT CONVERGED") == (distance > 0.1)
        assert ("NOT CONVERGED" in fit._repr_html_()) == (distance > 0.1)

    law()


@pytest.mark.parametrize(
    "nll", [lambda k: k[0] ** 2 - k[1] ** 2, lambda k: k[0] ** 2 + k[1]]
)
def test_a_saddle_or_a_slope_is_no_minimum(nll):
    params, build = jarp.parameters(jnp.zeros(2))
    fit = jarp.uncertainty(build, params, nll=nll)
    assert not fit.converged
    assert not np.isfinite(fit.stderr[""][1])


def test_data_without_noise_converge():
    y = gaussian(X, 2000, 0.3, 0.7, 1)
    fit = errors_at(Peak(2000, 0.3, 0.7, 1), residuals=lambda peak: peak(X) - y)
    assert fit.converged
    assert fit.stderr["height"] < 1e-3


def test_complex_residuals_count_twice():
    y = (1 + 2j) * X + NOISE[0] + 1j * NOISE[1]
    best, covariance = curve_fit(
        lambda x, a: a * x, np.r_[X, 2 * X], np.r_[y.real, y.imag]
    )
    params, build = jarp.parameters(jnp.array(best[0]))
    fit = jarp.uncertainty(build, params, residuals=lambda a: a * (1 + 2j) * X - y)
    assert_allclose(fit.covariance, covariance, rtol=1e-3)


def test_fewer_residuals_than_values():
    residuals = lambda k: jnp.array([k[0] + k[1] - 2, 4 * (k[2] - 1)])  # noqa: E731
    with jax.enable_x64():
        assert_allclose(at(np.ones(3), residuals).stderr[""], [np.inf, np.inf, 0.25])
    params, build = jarp.parameters(jnp.ones(3))
    with pytest.raises(ValueError, match=r"2 residuals cannot.*absolute_sigma=True"):
        jarp.uncertainty(build, params, residuals=residuals)


def test_data_that_a_function_closes_over_may_change():
    def residuals(mean):
        return mean - y

    y = np.zeros(80)
    for y[:] in NOISE - NOISE.mean(axis=1, keepdims=True):
        fit = errors_at(jnp.zeros(()), residuals=residuals)
        assert_allclose(fit.stderr[""], y.std(ddof=1) / np.sqrt(80), rtol=1e-4)
        assert_allclose(fit.propagate(residuals)[0], -y, rtol=1e-6)


def test_many_values_and_residuals_go_in_chunks():
    design = np.random.default_rng(0).normal(size=(20_000, 20))
    fit = at(np.ones(20), lambda k: design @ (k - 1) / 0.05, bounds={"**": (0, None)})
    assert_allclose(fit.stderr[""], linear_fit(design.T, design[:, 0])[1], rtol=1e-4)


@KINDS
def test_a_first_call_with_printing_compiles_two_programs(kind):
    y = gaussian(X, 2, 0.3, 0.7, 1) + NOISE[0]
    params, build = jarp.parameters([Peak(2, 0.3, 0.7, 1)] * 2, tie={"1": "0"})
    residuals = counted(lambda peaks: (peaks[1](X) - y) / 0.05)
    function = {"residuals": residuals, "nll": lambda m: jnp.sum(residuals(m) ** 2)}
    jax.clear_caches()
    with compilations() as seen:
        fit = jarp.uncertainty(build, params, **{kind: function[kind]})
        assert "0.height" in repr(fit)
        assert (fit.model[1].width, fit.stderr["0.base"].shape) == (
            pytest.approx(0.7),
            (),
        )
    assert (len(seen), len(residuals.calls)) == (2, 1)


@KINDS
@pytest.mark.parametrize("size", [3, 60_000])
def test_nothing_is_kept_between_calls(kind, size):
    def call(data):
        fit = at(np.ones(3), lambda k: jnp.tile(k - data, size // 3), kind)
        fit.propagate(lambda k: k * data)

    assert frees(call)


def test_a_batch_compiles_once_and_a_bad_member_spoils_no_other():
    @counted
    def one(values, y):
        return errors_at(Peak(*values), residuals=lambda peak: peak(X) - y)

    y = np.array([gaussian(X, 2, 0.3, 0.7, 1) + noise for noise in NOISE])
    values = np.array([curve_fit(gaussian, X, row, [1, 0, 1, 0])[0] for row in y])
    y[1, 7] = np.nan
    fits = jax.jit(jax.vmap(one))(values, y)
    assert len(one.calls) == 1
    assert fits.ok.tolist() == fits.to_dict()["ok"] == [True, False, True]
    assert np.isnan([fits.stderr["centre"][1], fits.cost[1]]).all()
    alone = one(values[2], y[2])
    assert_allclose(fits.covariance[2], alone.covariance, rtol=1e-2, atol=1e-9)
    assert repr(jarp.tree.take(fits, 2)) == repr(alone)
    assert_allclose(fits.model.width[2], alone.model.width, rtol=1e-4)
    area = lambda peak: peak.height * peak.width  # noqa: E731
    assert_allclose(np.array(fits.propagate(area))[:, 2], alone.propagate(area), 1e-3)
    assert repr(fits).startswith("2 of 3 fits are ok: 1 did not converge")
    columns = fits.to_dict()
    assert {len(column) for column in columns.values()} == {3}
    assert columns["width.stderr"][2] == fits.stderr["width"][2]
    assert repr(pickle.loads(pickle.dumps(fits))) == repr(fits)


@pytest.mark.parametrize("name", ["flat", "likelihood", "batch"])
def test_format_4_opens_with_the_numbers_that_it_had(name):
    stored = ROOT / "tests" / "stored" / "format_4_uncertainty.pickle"
    fit, numbers = pickle.loads(stored.read_bytes())[name]
    propagated = numbers.pop("propagated")
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        for attribute, expected in numbers.items():
            jax.tree.map(assert_allclose, getattr(each, attribute), expected)
        assert np.all(each.ok == (name == "batch"))
        assert "1.011" in repr(each)
    if name == "batch":
        assert_allclose(fit.propagate(lambda m: m["k"].sum()), propagated, rtol=1e-5)
    else:
        errors = fit.propagate(lambda m: jnp.stack([m["a"], m["z"]]))[1]
        assert_allclose(errors, propagated[1, 1::2])


class Secret(jarp.Module):
    pin: jax.Array = jarp.array(repr=False)
    activation: object = jax.nn.relu


def test_the_table():
    model = {
        "<b>": 1234.5678,
        "big": 5.4321e22,
        "s": Secret(4711.0),
        "t": 0.0,
        "z": 1e-9,
    }

    def residuals(m):
        own = m["<b>"] - 1234.5678
        others = (
            (m["big"] - 5.4321e22) / 2.5e20 + own * 4,
            m["s"].pin - 4711,
            m["z"] + 1,
        )
        return jnp.stack([own / 0.126, *others])

    model = jax.tree.map(lambda x: x if callable(x) else jnp.array(x), model)
    params, build = jarp.parameters(model, tie={"t": "<b>"}, bounds={"z": (0, 1)})

    def analyse(best):
        return jarp.uncertainty(build, best, residuals=residuals, absolute_sigma=True)

    fit = jax.jit(analyse)(params)
    assert repr(fit).splitlines() == [
        "name       value     stderr",
        "<b>      1234.57       0.13",
        "big    5.432e+22  0.028e+22",
        "s.pin   <hidden>   <hidden>",
        "t        1234.57       0.13      tied",
        "z          1e-09        1.0  at bound",
        "correlation of <b> and big: -0.45",
    ]
    assert "<b>" not in fit._repr_html_()
    assert "4711" not in fit._repr_html_() + str(fit.to_dict())
    assert list(fit.to_dict()) == [
        "name",
        "value",
        "stderr",
        "at_bound",
        "converged",
        "ok",
    ]
    assert fit.to_dict()["at_bound"] == [False] * 4 + [True]
    assert fit.to_dict()["value"][0] == pytest.approx(1234.5678)
    assert fit.model["s"].activation is jax.nn.relu
    assert "without values" in repr(jax.eval_shape(analyse, params))


class Instrument(eqx.Module):
    k: jax.Array
    gain: float = 2.5
    order: int = 3
    offset: jax.Array = jarp.array(trainable=False, default=0.25)
    pin: jax.Array = jarp.array(trainable=False, repr=False, default=4711.0)
    table: jax.Array = jarp.array(trainable=False, default_factory=lambda: X)


def test_the_table_lists_what_is_fixed_and_rounds_no_value_to_zero():
    params, build = jarp.parameters(Instrument(jnp.array([73.0, 8])), exclude="k[1]")
    fit = jarp.uncertainty(
        build, params, nll=lambda m: ((m.k[0] - 73) / 2.8e5) ** 2 / 2
    )
    assert repr(fit).splitlines()[1:] == [
        "k[0]     73  280000",
        "fixed: k[1] = 8, gain = 2.5 (a Python float), order = 3 (a Python int), "
        "offset = 0.25, pin, table (80 entries)",
        "negative log-likelihood: 0.00",
    ]


@pytest.mark.parametrize(
    ("kind", "adjoint", "needed"),
    [
        ("residuals", "RecursiveCheckpointAdjoint", "ForwardMode"),
        ("nll", "ForwardMode", "DirectAdjoint"),
    ],
)
def test_a_diffrax_solve_that_cannot_be_differentiated(kind, adjoint, needed):
    import diffrax

    def residuals(k):
        term, solver = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.Euler()
        chosen = getattr(diffrax, adjoint)()
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, 1.0, k, adjoint=chosen).ys

    with pytest.raises((TypeError, ValueError), match=f"adjoint=diffrax.{needed}"):
        at(1.0, residuals, kind)


@pytest.mark.parametrize(
    ("model", "functions", "message"),
    [
        (jnp.ones(2), {}, "exactly one of"),
        (jnp.ones(2), {"nll": jnp.sum, "residuals": jnp.abs}, "exactly one of"),
        (jnp.ones(2), {"residuals": abs, "absolute_sigma": 0.05}, "True or False"),
        (jnp.ones(2), {"residuals": jnp.sum}, "not their sum of squares"),
        (jnp.ones(2), {"nll": jnp.abs}, "one real number"),
        (jnp.ones(2), {"nll": jnp.sum, "where": True}, "mask for residuals"),
        (jnp.ones(()), {"residuals": lambda k: k - X, "where": X}, "takes bools"),
        (jnp.ones(()), {"residuals": lambda k: k - X, "where": X[1:] > 0}, "where="),
        (jnp.ones(()), {"residuals": lambda k: [k - X] * 2, "where": X > 0}, "where="),
        (jnp.ones(()), {"residuals": lambda k: X if k > 0 else -X}, "jnp.where"),
        (jnp.ones(2), {"nll": lambda k: 1j * k.sum()}, "one real number"),
        (
            jnp.ones(()),
            {"residuals": lambda k: k - jnp.array([1, np.nan])},
            "1 is nan.*where=",
        ),
        (jnp.ones(()), {"nll": lambda k: jnp.log(-k)}, "log-likelihood is nan"),
        (
            {"k": jnp.zeros(())},
            {"residuals": lambda m: m["k"] ** 0.5 - X},
            "by k is not",
        ),
        ({"z": jnp.array(1j)}, {"nll": abs}, "z is complex64. Make its real"),
        ({"h": jnp.ones(1, "bfloat16")}, {"nll": abs}, "h is bfloat16.*float32"),
        ({"w": jnp.ones((1000, 1000))}, {"nll": abs}, "5,000 at most.*array is w"),
    ],
)
def test_mistakes(model, functions, message):
    params, build = jarp.parameters(model)
    with pytest.raises((TypeError, ValueError), match=message):
        jarp.uncertainty(build, params, **functions)


def test_mistakes_with_the_result():
    params, build = jarp.parameters(Peak(1, 0, 1))
    with pytest.raises(TypeError, match="got a dict first"):
        jarp.uncertainty(params, build, nll=abs)
    with pytest.raises(TypeError, match="takes the dict from"):
        jarp.uncertainty(build, build(params), nll=lambda peak: peak.base)
    fit = at({"k": 1.0}, lambda m: m["k"] - X)
    with pytest.raises(TypeError, match="real and imaginary parts"):
        fit.propagate(lambda m: 1j * m["k"])
    with pytest.raises(TypeError, match="gives real floating arrays; got None"):
        fit.propagate(lambda m: None)
    assert np.isnan(fit.propagate(lambda m: jnp.log(-m["k"]))).all()
    assert eqx.filter_jit(lambda fit: fit.covariance)(fit) == pytest.approx(1 / 80)


@KINDS
def test_a_failed_fit_passes_no_nan_to_the_model(kind):
    @jax.jit
    @jax.vmap
    def fit(y):
        def residuals(k):
            return eqx.error_if(k, jnp.isnan(k), "as a solver would").prod() - y

        return at(np.ones(2), residuals, kind)

    fits = fit(np.array([[0.9, 1.1, 1], [0.9, 1.1, np.nan]]))
    assert fits.converged.tolist() == [True, False]


def test_fits_with_and_without_a_flat_axis_can_be_stacked():
    def fit(x):
        return at(np.ones(2), lambda k: k[0] + k[1] * x - 1 - x)

    fits = jarp.tree.stack([fit(np.array([0.0, 1])), fit(np.array([1.0, 1]))])
    _, errors = fits.propagate(lambda k: k[0])
    assert_allclose(errors, [1, np.inf], rtol=1e-4)
