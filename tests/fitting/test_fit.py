"""`fit`, against SciPy's `curve_fit`, lmfit and MINUIT, outside jit and under it."""

import collections
import sys

import equinox as eqx
import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Array, Float
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from scipy.optimize import curve_fit
from support import compilations, counted, frees

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

T = np.linspace(0, 6, 50)
NOISE = np.random.default_rng(0).normal(0, 0.05, (4, 50))
Y = 3 * np.exp(-T / 2) + 0.2 + NOISE[0]


class Decay(jarp.Module):
    amplitude: Float[Array, ""] = jarp.array(bounds=(0, None))
    lifetime: Float[Array, ""] = jarp.array(bounds=(0, None))
    offset: Float[Array, ""] = jarp.array(default=0.0)

    def __call__(self, t):
        return self.amplitude * jnp.exp(-t / self.lifetime) + self.offset


def decay(t, amplitude, lifetime, offset):
    return amplitude * np.exp(-t / lifetime) + offset


def jitted_fit(start, **options):
    return eqx.filter_jit(lambda start: jarp.fit(start, **options))(start)


FITS = pytest.mark.parametrize("fit", [jarp.fit, jitted_fit])


def assert_agrees(fit, values, errors, rtol=0.02):
    """The same values to a tenth of an error, and the same errors."""
    assert fit.converged
    columns = fit.to_dict()
    assert_allclose((columns["value"] - np.array(values)) / errors, 0, atol=0.1)
    assert_allclose(columns["stderr"], errors, rtol=rtol)


def test_both_solvers_give_what_curve_fit_gives():
    def fit(start, y):
        return jarp.fit(start, residuals=lambda m: m(T) - y)

    compiled = jax.jit(fit)

    @settings(max_examples=12)
    @given(
        truth=st.tuples(st.floats(1, 30), st.floats(0.5, 3), st.integers(-5, 5)),
        start=st.tuples(st.floats(0.1, 10), st.floats(0.5, 5), st.integers(-1, 1)),
    )
    def law(truth, start):
        y = decay(T, *truth) + NOISE[0]
        values, covariance = curve_fit(decay, T, y, truth)
        for each in (fit, compiled):
            assert_agrees(each(Decay(*start), y), values, np.sqrt(np.diag(covariance)))

    law()


def test_both_solvers_give_what_minuit_gives():
    def fit(counts):
        def nll(m):
            return jnp.sum(m(T) - counts * jnp.log(m(T)))

        return jarp.fit(Decay(1, 1, 1), nll=nll, bounds={"offset": (0, None)})

    compiled = jax.jit(fit)

    @settings(max_examples=8)
    @given(size=st.sampled_from([1, 30, 1e3, 1e5]), seed=st.integers(0, 100))
    def law(size, seed):
        truth = 50 * size, 1, 10 * size
        counts = np.random.default_rng(seed).poisson(decay(T, *truth)).astype(float)

        def theirs(*values):
            mean = decay(T, *values)
            return np.sum(mean - counts + counts * np.log(np.maximum(counts, 1) / mean))

        minuit = iminuit.Minuit(theirs, *truth)
        minuit.errordef = 0.5
        minuit.migrad().hesse()
        for each in (fit, compiled):
            assert_agrees(each(counts), minuit.values, np.array(minuit.errors))

    law()


@FITS
def test_ties_fixed_entries_and_missing_data_against_lmfit(fit):
    y = np.array([decay(T, 3, 2, 0.2), decay(T, 1, 4, 0.3)]) + NOISE[:2]
    y[1, ::7] = np.nan
    theirs = lmfit.create_params(
        a0=1, a1=1, c0={"value": 0.2, "vary": False}, c1=0, k0=1, k1={"expr": "2 * k0"}
    )
    expected = lmfit.minimize(
        lambda p: [decay(T, p[f"a{i}"], p[f"k{i}"], p[f"c{i}"]) for i in "01"] - y,
        theirs,
        nan_policy="omit",
    )

    def residuals(m):
        curves = [m["a"][i] * jnp.exp(-T / m["k"][i]) + m["c"][i] for i in (0, 1)]
        return jnp.stack(curves) - y

    found = fit(
        {"a": np.ones(2), "c": np.array([0.2, 0]), "k": [1, 1]},
        residuals=residuals,
        where=~np.isnan(y),
        exclude="c[0]",
        tie={"k.1": lambda m: 2 * m["k"][0]},
        scale={"a": 10},
    )
    moving = [p for name, p in expected.params.items() if name != "c0"]
    assert_agrees(found, [p.value for p in moving], [p.stderr for p in moving])
    assert (found.dof, found.cost) == (
        expected.nfree,
        pytest.approx(expected.chisqr, 1e-3),
    )
    assert found.model["c"][0] == np.float32(0.2)


@FITS
@pytest.mark.parametrize("counts", [(40, 60, 100), (80, 0, 120)])
def test_shares_on_a_simplex(fit, counts):
    found = fit(
        {"p": jnp.full(3, 1 / 3)},
        nll=lambda m: -jnp.log(m["p"]) @ jnp.array(counts, float),
        transform={"p": biject_to(constraints.simplex)},
    )
    p = np.array(counts) / 200
    assert (found.converged, found.ok) == (True, p.all())
    assert_allclose(found.model["p"], p, atol=3e-3)
    expected = np.where(p, np.sqrt(p * (1 - p) / 200), np.nan)
    assert_allclose(found.stderr["p"], expected, rtol=0.02)


Line = collections.namedtuple("Line", "slope base")


class Scaled(eqx.Module):
    base: jax.Array
    slope: float


def test_numbers_are_starts_in_containers_and_metadata_in_modules():
    slope, base = np.polyfit(T, Y, 1)
    for start in [[1, 0.0], (np.int64(1), jnp.array(0)), Line(1, 0)]:
        found = jarp.fit(start, residuals=lambda m: m[0] * T + m[1] - Y)
        assert type(found.model) is type(start)
        assert_allclose(found.model, [slope, base], rtol=1e-4)
    assert_allclose(jarp.fit(0, residuals=lambda m: m - Y).model, Y.mean(), rtol=1e-5)

    start = {"z": Scaled(jnp.zeros(()), -0.5), "power": 1, "on": True, "name": "a"}
    found = jarp.fit(
        start,
        residuals=lambda m: m["z"].slope * T ** range(5)[m["power"]] + m["z"].base - Y,
        exclude="power",
    )
    assert list(found.model.items())[1:] == list(start.items())[1:]
    assert_allclose(found.model["z"].base, np.mean(Y + T / 2), rtol=1e-5)
    assert "power = 1 (a Python int), z.slope = -0.5 (a Python float)" in repr(found)


def test_a_whole_number_that_jit_has_traced_is_a_start_too():
    found = jax.jit(lambda start: jarp.fit(start, residuals=lambda m: m["c"] - Y))(
        {"c": 0}
    )
    assert_agrees(found, [Y.mean()], [Y.std(ddof=1) / np.sqrt(50)])


@FITS
@pytest.mark.parametrize("offset", [0.2, -0.2])
def test_a_start_on_its_bound(fit, offset):
    y = decay(T, 3, 2, offset) + NOISE[0]
    values, covariance = curve_fit(decay, T, y, [1, 1, 0.1], bounds=(0, np.inf))
    found = fit(
        Decay(0, 1, 0), residuals=lambda m: m(T) - y, bounds={"offset": (0, None)}
    )
    assert_agrees(found, values, np.sqrt(np.diag(covariance)))
    assert found.at_bound["offset"] == (found.model.offset == 0) == (offset < 0)
    assert found.ok == (offset > 0)


@FITS
def test_a_peak_that_is_not_there_converges_and_is_not_ok(fit):
    def residuals(m):
        peak = m["height"] * jnp.exp(-(((T - m["centre"]) / m["width"]) ** 2))
        return peak + 1 - NOISE[0]

    start = {"height": 1, "centre": 3, "width": 1}
    found = fit(start, residuals=residuals, bounds={"height": (0, None)})
    assert (found.converged, found.ok) == (True, False)
    assert found.at_bound["height"] or np.isinf(found.stderr["height"])
    assert np.isinf(found.stderr["centre"])


def test_a_start_outside_its_bounds():
    def fit(start):
        return jarp.fit(
            {"k": start}, residuals=lambda m: m["k"][1] - Y, bounds={"k": (0, 1)}
        )

    with pytest.raises(ValueError, match=r"k\[1\] is 2.0, which is outside its bounds"):
        fit(np.array([1.0, 2]))
    with pytest.raises(RuntimeError, match=r"k\[1\] is outside its bounds"):
        eqx.filter_jit(fit)(jnp.array([1.0, 2]))


@pytest.mark.parametrize("kind", ["residuals", "nll"])
def test_units_do_not_matter(kind):
    def fit(sizes, unit):
        def residuals(k):
            return (Decay(*(k / sizes))(T) - Y) / 0.05

        functions = {
            "residuals": lambda k: residuals(k) * unit,
            "nll": lambda k: jnp.sum(residuals(k) ** 2) / 2,
        }
        start = sizes * jnp.array([1, 1, 0])
        return jarp.fit(start, bounds={"**": (0, None)}, **{kind: functions[kind]})

    plain = fit(np.ones(3), 1).to_dict()
    for each in (fit, jax.jit(fit)):
        for *sizes, unit in [(2e-9, 3e6, 1, 1e-8), (1e12, 1e-15, 1e-9, 1e20)]:
            values, errors = (np.multiply(plain[x], sizes) for x in ("value", "stderr"))
            assert_agrees(each(np.array(sizes), unit), values, errors)


@FITS
def test_a_start_that_is_far_too_small(fit):
    found = fit({"a": 1, "c": 0}, residuals=lambda m: m["a"] * T + m["c"] - 1e12 * Y)
    values, covariance = np.polyfit(T, 1e12 * Y, 1, cov=True)
    assert_agrees(found, values, np.sqrt(np.diag(covariance)))


@FITS
def test_a_poisson_trend_over_calendar_years(fit):
    import statsmodels.api as sm

    year = np.arange(2000.0, 2025)
    counts = np.random.default_rng(0).poisson(200 * np.exp(0.03 * (year - 2000)))
    expected = sm.GLM(counts, sm.add_constant(year), sm.families.Poisson()).fit()

    def nll(k):
        return jnp.sum(jnp.exp(k[0] + k[1] * year) - counts * (k[0] + k[1] * year))

    assert_agrees(fit([0, 0], nll=nll), expected.params, expected.bse)


@FITS
@pytest.mark.parametrize(
    ("centre", "width"), [(5e9, 1e4), (5e9, 2e3), (2460000.5, 0.5)]
)
def test_no_error_is_finer_than_float32_can_place_a_value(fit, centre, width):
    def line(x, height, centre, width):
        return height / (1 + ((x - centre) / width) ** 2)

    x = np.linspace(-5, 5, 400) * width
    y = line(x, 1, 0.137 * width, width) + np.random.default_rng(0).normal(0, 0.01, 400)
    start, shift = np.array([0.8, 0, 1.5 * width]), np.array([0, centre, 0])
    expected = curve_fit(line, x, y, start)[0] + shift
    options = {"residuals": lambda k: (line(x + centre, *k) - y) / 0.01, "throw": False}
    found = fit(start + shift, **options)
    assert found.converged
    assert (abs(np.array(found.model, float) - expected) < found.stderr[""]).all()
    assert "rounding:" in repr(found)
    # A noise that is known cannot be widened.
    found = fit(start + shift, absolute_sigma=True, **options)
    assert not found.converged
    assert "64-bit" in repr(found)


@FITS
def test_data_without_noise(fit):
    found = fit(Decay(1, 1, 1), residuals=lambda m: m(T) - decay(T, 3000, 2, 0))
    assert found.ok
    assert_allclose(jax.tree.leaves(found.model), [3000, 2, 0], rtol=1e-5, atol=1e-3)


def test_a_derivative_that_is_nan_names_its_residual_and_no_innocent_value():
    with pytest.raises(ValueError, match=r"position 0 is not finite.*power"):
        jarp.fit(
            {"c": 0, "half": 1, "slope": 0.9},
            residuals=lambda m: m["c"] + 1 / (1 + (T / m["half"]) ** m["slope"]) - Y,
        )


def test_data_that_changed_give_the_new_fit_even_after_an_error():
    def residuals(mean):
        return mean - y

    y = np.append(Y, np.nan)
    with pytest.raises(ValueError, match=r"position 50 is nan at the start") as kept:
        jarp.fit(0, residuals=residuals)
    for y[-1] in (0, 100):
        assert_allclose(jarp.fit(0, residuals=residuals).model, y.mean(), rtol=1e-5)
    assert "where=" in str(kept.value)


def test_nothing_is_kept_between_calls():
    assert frees(lambda data: jarp.fit(0, residuals=lambda m: m - data, profile="**"))
    assert frees(
        lambda data: jax.jit(lambda: jarp.fit(0, residuals=lambda m: m - data))()
    )


@pytest.mark.parametrize("kind", ["residuals", "nll"])
def test_a_first_fit_with_intervals_traces_and_compiles_once(kind):
    residuals, start = counted(lambda m: (m(T) - Y) / 0.05), Decay(1, 1)
    functions = {
        "residuals": residuals,
        "nll": lambda m: jnp.sum(residuals(m) ** 2) / 2,
    }
    jax.clear_caches()
    with compilations() as seen:
        found = jarp.fit(start, profile="lifetime", **{kind: functions[kind]})
        assert "lower" in repr(found)
        assert found.model.lifetime.dtype == np.float32
    assert (len(seen), len(residuals.calls)) == (1, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"residuals": lambda m: m(T) - Y, "max_steps": 2},
        {"nll": lambda m: jnp.sum(abs(m(T) - Y)) / 0.05},
        {"nll": lambda m: -m.offset},
    ],
)
def test_a_fit_that_does_not_converge(options):
    with pytest.raises(
        RuntimeError, match=r"(?s)NOT CONV.*lifetime.*smooth.*throw=False"
    ):
        jarp.fit(Decay(1, 1), **options)
    assert not jarp.fit(Decay(1, 1), throw=False, **options).converged
    assert not jitted_fit(Decay(1, 1), **options).ok


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function])
def test_in_a_batch_a_bad_fit_is_not_ok_and_the_others_go_on(jit):
    y = decay(T, 3, 2, 0.2) + NOISE
    y[1, 7], y[2] = np.nan, 1 + T

    def fit(y):
        return jarp.fit(Decay(y.max(), 1), residuals=lambda m: m(T) - y, max_steps=100)

    fits = jit(jax.vmap(fit))(y)
    assert fits.ok.tolist() == [True, False, False, True]
    values, covariance = curve_fit(decay, T, y[3], [3, 2, 0])
    assert_agrees(jarp.tree.take(fits, 3), values, np.sqrt(np.diag(covariance)))


def test_a_tie_that_breaks_its_bounds():
    options = {
        "residuals": lambda m: m["a"] - Y,
        "tie": {"b": lambda m: 1 - 2 * m["a"]},
        "bounds": {"b": (0, 1)},
    }
    with pytest.raises(ValueError, match=r"tied value b is .* outside its bounds"):
        jarp.fit({"a": 0.2, "b": 0.6}, **options)
    assert not jitted_fit({"a": 0.2, "b": 0.6}, **options).ok


def test_without_optimistix_only_a_traced_fit_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "optimistix", None)
    for name in [name for name in sys.modules if name.endswith("._optimistix")]:
        monkeypatch.delitem(sys.modules, name)
    assert jarp.fit(0, residuals=lambda m: m - Y).ok
    with pytest.raises(ImportError, match="pip install optimistix"):
        jitted_fit(0, residuals=lambda m: m - Y)


def test_a_big_endian_start_and_a_pandas_mask():
    start, where = np.zeros(2, ">f8"), pd.Series(T > 1)
    found = jarp.fit(start, residuals=lambda k: k[0] * T + k[1] - Y, where=where)
    assert_allclose(found.model, np.polyfit(T[where], Y[where], 1), rtol=1e-4)


def test_a_fit_is_not_differentiated():
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda y: jarp.fit(0, residuals=lambda m: m - y).model)(Y)


class Peak(jarp.Module):
    centre: jax.Array = jarp.array()


@FITS
@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (1, {"residuals": lambda m: np.exp(m) - Y}, "Apply jax.numpy"),
        (1, {"residuals": lambda m: float(m) - Y}, "Apply jax.numpy"),
        (1, {}, "fit takes exactly one of"),
        (1, {"nll": jnp.square, "max_steps": 0}, "max_steps is an int"),
        (1, {"nll": jnp.square, "confidence": 95}, "such as 0.95"),
        (1j, {"nll": abs}, "is complex64"),
        ({"k": np.array([1, 1]), "c": 0}, {"nll": abs}, r"k is int.*5\.0.*exclude='k'"),
        (1, {"residuals": lambda m: m - pd.Series(Y)}, "np.asarray"),
        (1, {"residuals": lambda m: m - Y.astype(">f8")}, "np.asarray"),
        (np.array([1, 5]), {"nll": abs}, r"5\.0 for 5, or cast it\.(?! If)"),
        ({"a": 1}, {"nll": abs, "exclude": "a"}, "nothing is left to fit"),
        (Peak(5), {"nll": abs}, "centre is int32.*write 5.0"),
    ],
)
def test_mistakes(fit, start, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(start, **options)
