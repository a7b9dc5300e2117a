"""`uncertainty`, against lmfit, iminuit's HESSE, SciPy and closed forms."""

import pickle

import equinox as eqx
import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import Array, Float
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from scipy.optimize import curve_fit
from support import counted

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


def fitted(model, residuals, absolute_sigma=False, **options):
    @jax.jit  # which is quicker than compiling each operation
    def fit(params, build):
        solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
        best = optimistix.least_squares(
            lambda p, _: residuals(build(p)), solver, params, throw=False
        ).value
        return jarp.uncertainty(
            build, best, residuals=residuals, absolute_sigma=absolute_sigma
        )

    return fit(*jarp.parameters(model, **options))


def at(model, residuals, kind="residuals", jit=jax.jit, **options):
    """The errors at given values, from residuals that are divided by their noise."""
    params, build = jarp.parameters(jax.tree.map(jnp.asarray, model), **options)
    given = {"residuals": residuals, "absolute_sigma": True}
    if kind == "nll":
        given = {"nll": lambda m: jnp.sum(residuals(m) ** 2) / 2}
    return jit(lambda build, best: jarp.uncertainty(build, best, **given))(
        build, params
    )


def eagerly(function):
    return function


KINDS = pytest.mark.parametrize("kind", ["residuals", "nll"])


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
    fit = fitted(Peak(1, 0, 1), lambda peak: (peak(X) - y) / 0.1, absolute_sigma)
    assert fit.converged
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
    fit = fitted(
        [Peak(1, 0, 0.6, 1), Peak(1, 0, 1)],
        lambda peaks: [peak(X) - row for peak, row in zip(peaks, y, strict=True)],
        tie={"1.centre": "0.centre", "1.width": lambda m: 2 * m[0].width},
        exclude="0.base",
        scale={"1.base": 10},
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


@jax.jit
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
@pytest.mark.parametrize(("short_by", "repeats"), [(0, 2000), (0.03, 1), (-0.03, 1)])
def test_what_the_data_cannot_tell_apart(kind, short_by, repeats):
    x = np.tile(X + 3, repeats)
    y = 0.06 * x + 1 + np.tile(NOISE[0], repeats)
    (slope, c), errors = linear_fit([x, x**0], y)
    model = {"a": 0.3, "b": (slope + short_by * errors[0]) / 0.3, "c": c, "unused": 1.0}
    fit = at(model, lambda m: (m["a"] * m["b"] * x + m["c"] - y) / 0.05, kind)
    assert fit.converged
    assert_allclose(
        list(fit.stderr.values()), [np.inf, np.inf, errors[1], np.inf], 1e-2
    )
    assert fit.propagate(lambda m: m["a"] * m["b"])[1] == pytest.approx(errors[0], 1e-2)
    assert np.isinf(fit.covariance[0, 0])
    assert "cannot tell it from" in repr(fit)


@pytest.mark.parametrize(
    ("kind", "offsets"), [("residuals", (1e4, 3e5, 6e5)), ("nll", (30, 2000, 1e5))]
)
def test_an_error_that_depends_on_an_unresolved_slope_is_infinite(kind, offsets):
    """Far from the origin, float32 cannot tell a slope from an intercept."""
    x, y = X / 2 + 2, 1 + NOISE[0]

    @jax.jit
    def errors(values, shifted):
        def residuals(k):
            return (k[0] * shifted + k[1] + k[2] * x**2 - y) / 0.05

        return at(values, residuals, kind).stderr[""]

    curvature_errors = []
    for offset in offsets:
        values, _ = linear_fit([x, x**0, x**2], y)
        values[1] -= values[0] * offset
        curvature_errors.append(errors(values, x + offset)[2])
    expected = linear_fit([x, x**0, x**2], y)[1][2]
    assert_allclose(curvature_errors, [expected, np.inf, np.inf], rtol=0.02)


@KINDS
def test_a_slope_that_is_no_more_than_rounding_still_counts(kind):
    """Unix times in float32 come in steps of two minutes."""
    u = np.linspace(0, 1, 80)
    (constant, curvature), _ = linear_fit([u**0, u**2], 1 + NOISE[0])
    # `apart` has a residual of its own, so its error does not depend on the slope.
    model = {"a": 0.0, "c": constant, "curvature": curvature, "apart": 1.0, "idle": 1.0}

    @jax.jit
    @jax.vmap
    def errors(time):
        def line(m):
            return m["a"] * time + m["c"]

        def residuals(m):
            misfit = line(m) + m["curvature"] * u**2 - 1 - NOISE[0]
            return jnp.append(misfit, m["apart"] - 1) / 0.05

        fit = at(model, residuals, kind)
        return fit.stderr["curvature"], fit.propagate(line)[1], fit.stderr["apart"]

    spans = np.array([300, 1200, 3600, 7200])
    of_curvature, of_line, of_apart = errors(1.8e9 + spans[:, None] * u)
    assert np.isinf(of_curvature).all()
    assert np.isinf(of_line[:, -1]).all()
    assert_allclose(of_apart, 0.05, rtol=1e-4)


@pytest.mark.parametrize("jit", [jax.jit, eagerly])
def test_the_band_of_a_line_through_unix_times(jit):
    time, y = np.float32(1.8e9 + 150 * X), 1 + NOISE[0]
    fit = at(
        np.array([0, y.mean()]), lambda k: (k[0] * time + k[1] - y) / 0.05, jit=jit
    )
    _, band = fit.propagate(lambda k: k[0] * time + k[1])
    assert np.isinf(band[np.array([0, -1])]).all()


@KINDS
def test_rounding_is_not_taken_for_a_slope(kind):
    """With few distinct `x`, their rounding errors do not average out.

    Rarely, the rounding repeats by chance and gives a needless infinite error. Among
    many fits, one would be likely to meet that, so we try only a few.
    """
    rng = np.random.default_rng(0)
    x, factors = np.tile(rng.uniform(0, 4, (10, 4)), 20), rng.uniform(0.3, 3, (10, 2))

    @jax.jit
    @jax.vmap
    def error_of_c(x, factors):
        y = factors.prod() * x + 1
        fit = at(
            jnp.append(factors, 1),
            lambda k: (k[0] * (k[1] * x) + k[2] - y) / 0.05,
            kind,
        )
        return fit.stderr[""][2]

    expected = [linear_fit([each, each**0], each)[1][1] for each in x]
    assert_allclose(error_of_c(x, factors), expected, rtol=1e-2)


def test_missing_data_take_no_part_in_the_noise():
    @jax.jit
    @jax.vmap
    def fit(y):
        params, build = jarp.parameters({"mean": jnp.nanmean(y)})
        return jarp.uncertainty(
            build, params, residuals=lambda m: jnp.where(jnp.isnan(y), 0, m["mean"] - y)
        )

    sizes = 80, 10, 1
    fits = fit(np.where(np.arange(80) < np.c_[list(sizes)], NOISE[0], np.nan))
    expected = [NOISE[0, :n].std(ddof=1) / np.sqrt(n) for n in sizes[:2]]
    assert_allclose(fits.stderr["mean"], [*expected, np.nan], rtol=1e-4)
    assert fits.converged.tolist() == [True, True, False]


def test_an_undetermined_value_takes_no_degree_of_freedom():
    y = 2 * X + 1 + NOISE[0]
    fit = fitted(jnp.ones(3), lambda k: k[0] * k[1] * X + k[2] - y)
    expected = np.sqrt(np.polyfit(X, y, 1, cov=True)[1][1, 1])
    assert fit.stderr[""][2] == pytest.approx(expected, rel=1e-4)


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
def test_a_value_pressed_against_its_bound(kind, option, slope):
    x = X + 5
    y = 1 - 0.01 * x + NOISE[0]
    (c,), (error,) = linear_fit([x**0], y - slope * x)
    model = {"a": slope, "b": slope, "c": c}
    fit = at(
        model,
        lambda m: (m["b"] * x + m["c"] - y) / 0.05,
        kind,
        tie={"b": "a"},
        **option,
    )
    assert fit.converged
    assert fit.at_bound == {"a": True, "b": True, "c": False}
    assert_allclose(list(fit.stderr.values()), [np.nan, np.nan, error], rtol=1e-3)
    assert fit.propagate(lambda m: m["a"] + m["c"])[1] == pytest.approx(error, rel=1e-3)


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
@pytest.mark.parametrize("seed", range(3))
def test_a_peak_without_height_has_no_centre_or_width(kind, seed):
    y = gaussian(X, -0.1, 0, 1, 1) + NOISE[seed]
    fit = at(
        Peak(1e-6, 0.2, 1, y.mean()), lambda peak: (peak(X) - y) / 0.05, kind, eagerly
    )
    assert fit.converged
    assert [bool(flag) for flag in fit.at_bound.values()] == [True, False, False, False]
    expected = [np.nan, np.inf, np.inf, 0.05 / np.sqrt(80)]
    assert_allclose(list(fit.stderr.values()), expected, rtol=1e-3)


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
@given(distance=st.floats(0, 0.08) | st.floats(0.12, 100))
def test_converged_means_within_a_tenth_of_an_error(kind, distance):
    y = 1 + NOISE[0]
    mean = y.mean() + distance * 0.05 / np.sqrt(80)
    fit = at({"mean": mean}, lambda m: (m["mean"] - y) / 0.05, kind, eagerly)
    assert fit.converged == (distance < 0.1)
    assert repr(fit).startswith("NOT CONVERGED") == (distance > 0.1)
    assert ("NOT CONVERGED" in fit._repr_html_()) == (distance > 0.1)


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
    fit = fitted(Peak(1500, 0, 1), lambda peak: peak(X) - y)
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
    assert_allclose(at(np.ones(3), residuals).stderr[""], [np.inf, np.inf, 0.25], 1e-5)
    params, build = jarp.parameters(jnp.ones(3))
    with pytest.raises(ValueError, match=r"2 residuals cannot.*absolute_sigma=True"):
        jarp.uncertainty(build, params, residuals=residuals)


def test_data_that_a_function_closes_over_may_change():
    def residuals(mean):
        return mean - y

    params, build = jarp.parameters(jnp.zeros(()))
    for y in NOISE - NOISE.mean(axis=1, keepdims=True):
        fit = jarp.uncertainty(build, params, residuals=residuals)
        assert_allclose(fit.stderr[""], y.std(ddof=1) / np.sqrt(80), rtol=1e-4)


def test_many_values_and_residuals_go_in_chunks():
    design = np.random.default_rng(0).normal(size=(20_000, 20))
    fit = at(np.ones(20), lambda k: design @ (k - 1) / 0.05, bounds={"**": (0, None)})
    assert_allclose(fit.stderr[""], linear_fit(design.T, design[:, 0])[1], rtol=1e-4)


def test_a_batch_compiles_once_and_a_bad_member_spoils_no_other():
    @counted
    def one(y):
        return fitted(Peak(1, 0, 1, y.min()), lambda peak: peak(X) - y)

    y = np.array([gaussian(X, 2, 0.3, 0.7, 1) + noise for noise in NOISE] * 2)
    y[4, 7], y[5] = np.nan, 1 + X**2 / 100
    fits = jax.jit(jax.vmap(one))(y)
    assert len(one.calls) == 1
    assert fits.converged.tolist()[:5] == [True] * 4 + [False]
    assert np.isnan(fits.stderr["centre"][4])
    alone = jax.jit(one)(y[2])
    assert_allclose(fits.covariance[2], alone.covariance, rtol=1e-2, atol=1e-9)
    assert repr(jarp.tree.take(fits, 2)) == repr(alone)
    assert_allclose(fits.model.width[2], alone.model.width, rtol=1e-4)
    area = lambda peak: peak.height * peak.width  # noqa: E731
    assert_allclose(np.array(fits.propagate(area))[:, 2], alone.propagate(area), 1e-3)
    failed, bounded = np.sum(~fits.converged), np.sum(sum(fits.at_bound.values()) > 0)
    assert repr(fits).startswith(
        f"6 fits: {failed} did not converge, {bounded} sit on a bound"
    )
    columns = fits.to_dict()
    assert {len(column) for column in columns.values()} == {6}
    assert columns["width.stderr"][2] == fits.stderr["width"][2]
    assert repr(pickle.loads(pickle.dumps(fits))) == repr(fits)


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
        "z          1e-09        nan  at bound",
        "at bound: the other errors are those with this value held there.",
        "correlation of <b> and big: -0.45",
        "reduced χ²: 1",
    ]
    assert "<b>" not in fit._repr_html_()
    assert "4711" not in fit._repr_html_() + str(fit.to_dict())
    assert list(fit.to_dict()) == ["name", "value", "stderr", "at_bound", "converged"]
    assert fit.to_dict()["at_bound"] == [False] * 4 + [True]
    assert fit.to_dict()["value"][0] == pytest.approx(1234.5678)
    assert fit.model["s"].activation is jax.nn.relu
    assert "without values" in repr(jax.eval_shape(analyse, params))


@pytest.mark.parametrize(
    ("model", "functions", "message"),
    [
        (jnp.ones(2), {}, "exactly one of"),
        (jnp.ones(2), {"nll": jnp.sum, "residuals": jnp.abs}, "exactly one of"),
        (jnp.ones(2), {"residuals": abs, "absolute_sigma": 0.05}, "True or False"),
        (jnp.ones(2), {"residuals": jnp.sum}, "not their sum of squares"),
        (jnp.ones(2), {"nll": jnp.abs}, "one real number"),
        (jnp.ones(2), {"nll": lambda k: 1j * k.sum()}, "one real number"),
        (jnp.ones(()), {"residuals": lambda k: k - jnp.array([1, np.nan])}, "1 is nan"),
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
        jarp.uncertainty(build, build(params), nll=abs)
    fit = at({"k": 1.0}, lambda m: m["k"] - X)
    with pytest.raises(TypeError, match="real and imaginary parts"):
        fit.propagate(lambda m: 1j * m["k"])
    with pytest.raises(TypeError, match="gives real floating arrays; got None"):
        fit.propagate(lambda m: None)
    assert np.isnan(fit.propagate(lambda m: jnp.log(-m["k"]))).all()
    assert eqx.filter_jit(lambda fit: fit.covariance)(fit) == pytest.approx(1 / 80)


def test_a_failed_fit_passes_no_nan_to_the_model():
    @jax.jit
    @jax.vmap
    def fit(y):
        def residuals(k):
            return eqx.error_if(k, jnp.isnan(k), "as a solver would").prod() - y

        params, build = jarp.parameters(jnp.ones(2))
        return jarp.uncertainty(build, params, residuals=residuals)

    fits = fit(np.array([[0.9, 1.1, 1], [0.9, 1.1, np.nan]]))
    assert fits.converged.tolist() == [True, False]


def test_fits_with_and_without_a_flat_axis_can_be_stacked():
    def fit(x):
        return at(np.ones(2), lambda k: k[0] + k[1] * x - 1 - x, jit=eagerly)

    fits = jarp.tree.stack([fit(np.array([0.0, 1])), fit(np.array([1.0, 1]))])
    _, errors = fits.propagate(lambda k: k[0])
    assert_allclose(errors, [1, np.inf], rtol=1e-4)


def test_a_branch_beside_a_flat_axis_needs_where():
    y = X + 1 + NOISE[0]
    (slope, base), covariance = np.polyfit(X, y, 1, cov="unscaled")
    params, build = jarp.parameters({"k": jnp.array([slope, 1, base])})

    def fit(rectify):
        return jarp.uncertainty(
            build,
            params,
            residuals=lambda m: m["k"][:2].prod() * X + rectify(m["k"][2]) - y,
            absolute_sigma=True,
        )

    with pytest.raises(jax.errors.TracerBoolConversionError):
        fit(lambda base: base if base > 0 else 0.0)
    errors = fit(lambda base: jnp.where(base > 0, base, 0.0)).stderr["k"]
    assert_allclose(errors, [np.inf, np.inf, np.sqrt(covariance[1, 1])], rtol=1e-4)
