"""The intervals of `fit(profile=)`, against MINOS, lmfit and closed forms."""

import pickle

import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from scipy import optimize, stats

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

T = np.linspace(0, 4, 12)
NOISE = np.random.default_rng(0).normal(0, 0.1, 12)


def normal_nll(xp, data, mu, sigma):
    return xp.sum(((data - mu) / sigma) ** 2 / 2 + xp.log(sigma))


@pytest.mark.parametrize(
    ("size", "confidence"), [(6, 0.6827), (6, 0.99), (200_000, 0.6827)]
)
def test_a_likelihood_against_minos(size, confidence):
    data = np.random.default_rng(0).normal(3, 2, size)
    minuit = iminuit.Minuit(
        lambda *k: normal_nll(np, data, *k), data.mean(), data.std()
    )
    minuit.errordef, minuit.limits[1] = 0.5, (0, None)
    minuit.migrad().minos(cl=confidence)
    fit = jarp.fit(
        {"mu": 0, "sigma": 1},
        nll=lambda m: normal_nll(jnp, data, **m),
        bounds={"sigma": (0, None)},
        profile=["mu", "sigma"],
        confidence=confidence,
    )
    for index, ends in enumerate(fit.interval.values()):
        expected = minuit.merrors[index]
        offsets = np.subtract(ends, minuit.values[index])
        assert_allclose(offsets, [expected.lower, expected.upper], rtol=0.01)
    assert list(fit.interval) == ["mu", "sigma"]


@pytest.mark.parametrize("confidence", [0.6827, 0.95])
def test_estimated_noise_against_lmfit(confidence):
    y = 2 * np.exp(-T / 1.5) + 0.3 + NOISE
    minimizer = lmfit.Minimizer(
        lambda p: p["a"] * np.exp(-T / p["k"]) + p["c"] - y,
        lmfit.create_params(a=1, k=1, c=0),
    )
    expected = lmfit.conf_interval(minimizer, minimizer.minimize(), sigmas=[confidence])
    fit = jarp.fit(
        np.array([1.0, 1, 0]),
        residuals=lambda k: k[0] * jnp.exp(-T / k[1]) + k[2] - y,
        profile="**",
        confidence=confidence,
    )
    ends = np.array([[value for _, value in expected[name]] for name in "akc"])
    offsets = np.transpose(fit.interval[""]) - ends[:, 1:2]
    assert_allclose(offsets, ends[:, ::2] - ends[:, 1:2], rtol=0.01)


def test_single_entries_with_known_noise_and_their_table():
    fit = jarp.fit(
        {"k": np.zeros(3), "fixed": 1.0},
        residuals=lambda m: (m["k"][1] * T + m["k"][2] - NOISE) / 0.1,
        absolute_sigma=True,
        exclude=["k[0]", "fixed"],
        profile="k[2]",
        confidence=0.9,
    )
    values, covariance = np.polyfit(T, NOISE, 1, w=np.full(12, 10), cov="unscaled")
    ends = stats.norm.interval(0.9, values[1], np.sqrt(covariance[1, 1]))
    assert list(fit.interval) == ["k"]
    assert_allclose(fit.interval["k"], np.c_[np.full((2, 2), np.nan), ends], rtol=3e-3)
    header, _, row, *remarks = repr(pickle.loads(pickle.dumps(fit))).splitlines()
    assert header.split()[-2:] == ["lower", "upper"]
    assert row.split()[-2:] == [f"{end:.3f}" for end in ends]
    assert "90.00%" in str(remarks)
    assert_allclose(fit.to_dict()["upper"], [np.nan, ends[1]], rtol=3e-3)


@pytest.mark.parametrize("mean", [0.01, -0.05])
def test_an_interval_that_reaches_a_bound_ends_there(mean):
    y = NOISE - NOISE.mean() + mean
    fit = jarp.fit(
        {"c": 1},
        residuals=lambda m: (m["c"] - y) / 0.1,
        absolute_sigma=True,
        bounds={"c": (0, None)},
        profile="c",
    )
    upper = mean + np.hypot(0.1 / np.sqrt(12), min(mean, 0))
    assert fit.interval["c"] == (0, pytest.approx(upper, rel=3e-3))


def test_a_poisson_mean_without_counts_has_an_upper_limit():
    fit = jarp.fit(
        {"mu": 1}, nll=lambda m: 4 * m["mu"], bounds={"mu": (0, None)}, profile="mu"
    )
    assert fit.interval["mu"] == (0, pytest.approx(1 / 8, rel=3e-3))


@pytest.mark.parametrize("x64", [False, True])
def test_an_interval_that_never_closes_is_infinite(x64):
    """A straight line, which is the limit of a large `k`, fits nearly as well."""
    t = T.copy()
    y = 30 * t / (30 + t) + NOISE - np.polyval(np.polyfit(T, NOISE, 2), T)
    with jax.enable_x64(x64):
        fit = jarp.fit(
            {"v": 1, "k": 1, "unused": 1},
            residuals=lambda m: (m["v"] * t / (m["k"] + t) - y) / 0.3,
            absolute_sigma=True,
            bounds={"k": (0, None)},
            profile=["k", "unused"],
        )

    def chi2(k):
        return np.linalg.lstsq(np.c_[t / (k + t)], y)[1][0] / 0.3**2

    lower, upper = fit.interval["k"]
    assert chi2(1e9) - chi2(30) < 1
    assert (chi2(lower) - chi2(30), upper) == (pytest.approx(1, rel=0.02), np.inf)
    assert fit.interval["unused"] == (-np.inf, np.inf)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("join", [jnp.add, jnp.multiply])
def test_rounding_does_not_close_an_interval(join, x64):
    y = 2 + NOISE
    with jax.enable_x64(x64):
        fit = jarp.fit([1, 1], residuals=lambda k: join(*k) - y, profile="0")
    assert fit.interval["0"][1] == np.inf


@pytest.mark.parametrize("prior", [1e4, np.inf])
def test_a_one_sided_limit_where_the_error_is_huge(prior):
    x = np.array([1, 1, 2, 2.0])
    fit = jarp.fit(
        {"b": 0},
        nll=lambda m: jax.nn.softplus(-m["b"] * x).sum() + (m["b"] / prior) ** 2 / 2,
        profile="b",
    )
    exact = optimize.brentq(lambda b: np.logaddexp(0, -b * x).sum() - 0.5, 0, 9)
    assert fit.interval["b"][0] == pytest.approx(exact, rel=3e-3)


def test_a_lower_limit_for_a_rate_that_is_too_fast_for_the_data():
    t = np.arange(11.0)
    y = 3 * np.exp(-8 * t) + np.random.default_rng(0).normal(0, 0.05, 11)
    fit = jarp.fit(
        {"a": 1, "k": 1},
        residuals=lambda m: (m["a"] * jnp.exp(-m["k"] * t) - y) / 0.05,
        absolute_sigma=True,
        profile="k",
    )
    lower, upper = fit.interval["k"]
    chi2 = np.linalg.lstsq(np.c_[np.exp(-lower * t)], y)[1][0] / 0.05**2
    assert (chi2 - fit.cost, upper) == (pytest.approx(1, rel=0.01), np.inf)


@pytest.mark.parametrize("seed", [0, 2])
def test_a_start_outside_the_support_does_not_end_an_interval(seed):
    data = stats.genpareto.rvs(-0.25, scale=2, size=100, random_state=seed)

    def nll(xp, shape, scale):
        z = 1 + shape * data / scale
        inside = xp.log(scale) + (1 + 1 / shape) * xp.log(xp.where(z > 0, z, 1))
        return xp.where(z > 0, inside, xp.inf).sum()

    fit = jarp.fit([-0.1, 2], nll=lambda k: nll(jnp, *k), profile="0", confidence=0.95)
    for shape in fit.interval["0"]:
        scales = max(-shape * data.max(), 0) + 1e-9, 10
        least = optimize.minimize_scalar(
            lambda s, k=shape: nll(np, k, s), bounds=scales
        )
        assert 2 * (least.fun - fit.cost) == pytest.approx(1.96**2, rel=0.01)


def test_an_interval_ends_with_the_function_but_not_with_its_derivative():
    def fit(extra):
        return jarp.fit(1.5, nll=lambda k: (k - 1.5) ** 2 / 2 + extra(k), profile="**")

    ends = fit(lambda k: jnp.where(k > 1, 0, jnp.inf)).interval[""]
    assert_allclose(ends, [1, 2.5], rtol=2e-3)
    with pytest.raises(RuntimeError, match="derivative is not finite"):
        fit(lambda k: jnp.where(k > 1, 0 * jnp.sqrt(k - 1), 0))


@pytest.mark.parametrize("height", [1e5, 1e6])
def test_a_likelihood_whose_terms_cancel_in_float32(height):
    x = np.linspace(-5, 5, 200)

    def peak(k):
        return k[0] * jnp.exp(-((x - k[1]) ** 2) / 2) + k[2]

    y = np.random.default_rng(0).poisson(peak([height, 0, height / 10])).astype(float)
    fit = jarp.fit(
        np.array([0.8 * height, 0.2, height / 8]),
        nll=lambda k: -jax.scipy.stats.poisson.logpmf(y, peak(k)).sum(),
        profile="**",
    )
    offsets = (np.array(fit.interval[""]) - fit.model) / fit.stderr[""]
    assert_allclose(offsets, [[-1] * 3, [1] * 3], rtol=0.02)


def test_a_profile_that_finds_a_lower_cost():
    with pytest.raises(RuntimeError, match=r"profile of k.*local minimum"):
        jarp.fit(
            {"k": 0.1},
            nll=lambda m: m["k"] ** 2 / 2 - 20 * jnp.exp(-4 * (m["k"] - 2.1) ** 2),
            profile="k",
            confidence=0.95,
        )


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("copy", "copy is tied"),
        ("positive", "positive has a transform"),
        (["free", "fixed"], "'fixed' reaches no free value"),
        ("fre", "'fre'"),
    ],
)
def test_what_has_no_profile(profile, message):
    with pytest.raises(ValueError, match=message):
        jarp.fit(
            dict.fromkeys(["free", "copy", "positive", "fixed"], 1.0),
            nll=lambda m: m["free"] ** 2,
            tie={"copy": "free"},
            transform={"positive": biject_to(constraints.positive)},
            exclude="fixed",
            profile=profile,
        )


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_profile_under_a_transform_is_refused(transform):
    with pytest.raises(TypeError, match=r"profile=.*jit or vmap"):
        transform(lambda y: jarp.fit(0, nll=lambda m: (m - y) ** 2, profile="**"))(T)
