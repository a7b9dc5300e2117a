"""`parameters` with each kind of tool, against paramax, lmfit and NumPyro."""

import pickle

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import lmfit
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import paramax
import pytest
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.infer.util import potential_energy
from scipy import optimize
from support import assert_same, counted

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def minimised(loss, params, optimiser, steps):
    def step(_, carry):
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimiser.init(params)))[0]


def test_optimistix_leaves_a_fixed_offset_alone():
    class Line(jarp.Module):
        slope: jax.Array = jarp.array()
        offset: jax.Array = jarp.array(trainable=False)

    def residuals(params, build):
        line = build(params)
        return line.slope * t + line.offset - (3 * t + 2)

    t = jnp.arange(5.0)
    params, build = jarp.parameters(Line(1.0, 0.0))
    solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
    line = build(optimistix.least_squares(residuals, solver, params, build).value)
    assert line.offset == 0
    assert line.slope == pytest.approx(3 + 2 * 10 / 30, rel=1e-5)


def test_a_training_run_agrees_with_paramax():
    class Wrapped(eqx.Module):
        amplitude: object
        fraction: object
        offset: object
        __call__ = models.Decay.__call__

    def cost(decay):  # it pulls the amplitude below zero
        return jnp.mean((decay(jnp.arange(4.0)) - 0.3) ** 2)

    wrapped = Wrapped(
        paramax.Parameterize(jnp.exp, jnp.log(0.2)),
        paramax.Parameterize(jax.nn.sigmoid, jnp.float32(0)),
        paramax.non_trainable(jnp.float32(1)),
    )
    raw, rest = eqx.partition(wrapped, eqx.is_array)
    theirs = lambda raw: paramax.unwrap(eqx.combine(raw, rest))  # noqa: E731
    raw = minimised(lambda r: cost(theirs(r)), raw, optax.adam(0.02), 100)
    params, build = jarp.parameters(models.Decay(0.2, 0.5, 1))
    ours = build(minimised(lambda p: cost(build(p)), params, optax.adam(0.02), 100))
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(theirs(raw)), rtol=1e-4)
    assert 0 < ours.amplitude < 0.1


def test_adamw_keeps_a_fixed_array_bit_for_bit_with_one_trace():
    model = models.Decay(offset=np.float32(1 / 3))
    params, build = jarp.parameters(model)
    optimiser = optax.adamw(0.1, weight_decay=0.5)

    @counted
    def step(params, state, build):
        grads = jax.grad(lambda p: (build(p)(1.0) - 3) ** 2)(params)
        updates, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, updates), state, build

    carry = params, optimiser.init(params), build
    for _ in range(100):
        carry = jax.jit(step)(*carry)
    trained = carry[2](carry[0])
    assert np.asarray(trained.offset).tobytes() == np.asarray(model.offset).tobytes()
    assert (trained.amplitude > 1.5, len(step.calls)) == (True, 1)


class Peak(jarp.Module):
    height: jax.Array = jarp.array()
    centre: jax.Array = jarp.array()
    width: jax.Array = jarp.array(bounds=(0, None))

    def __call__(self, x):
        return self.height * jnp.exp(-0.5 * ((x - self.centre) / self.width) ** 2)


def test_adam_fits_a_spectrum_in_metres():
    x, truth = jnp.linspace(4.8e-7, 5.2e-7, 200), Peak(3e3, 5e-7, 4e-9)
    y = truth(x) + np.random.default_rng(0).normal(0, 50, 200)
    chi2 = lambda peak: jnp.sum(((peak(x) - y) / 50) ** 2)  # noqa: E731
    scale = {"height": 3e3, "centre": 5e-7}
    params, build = jarp.parameters(Peak(2e3, 5.03e-7, 6e-9), scale=scale)
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, 2000))
    fitted = build(minimised(lambda p: chi2(build(p)), params, optimiser, 2000))
    assert chi2(fitted) <= chi2(truth) < 250


def test_a_tied_global_fit_agrees_with_lmfit():
    sets, centres = 8, (-2.0, 0.0, 2.0)  # which with the widths are shared by all
    x, rng = np.linspace(-4, 4, 80), np.random.default_rng(0)
    start = [[Peak(2.0, c + 0.1, 0.6) for c in centres]] * sets
    truth = [[Peak(rng.uniform(1, 3), c, 0.5) for c in centres] for _ in range(sets)]

    def spectra(model):
        return jnp.stack([sum(peak(x) for peak in peaks) for peaks in model])

    y = np.asarray(spectra(truth)) + rng.normal(0, 0.05, (sets, len(x)))
    theirs = lmfit.Parameters()
    for i, j in np.ndindex(sets, 3):
        theirs.add(f"height{i}{j}", 2)
        theirs.add(
            f"centre{i}{j}", centres[j] + 0.1, expr=(i and f"centre0{j}") or None
        )
        theirs.add(f"width{i}{j}", 0.6, min=0, expr=(i and f"width0{j}") or None)

    def their_residuals(p):
        h, c, w = np.array(p).reshape(sets, 3, 3, 1).transpose(2, 0, 1, 3)
        return (h * np.exp(-0.5 * ((x - c) / w) ** 2)).sum(1) - y

    expected = lmfit.minimize(their_residuals, theirs).params.values()
    with jax.enable_x64():
        start = jax.tree.map(lambda v: v.astype(float), start)
        tie = {
            f"*.{j}.{k}": f"0.{j}.{k}" for j in range(3) for k in ("centre", "width")
        }
        params, build = jarp.parameters(start, tie=tie)
        u, structure = jarp.ravel(params)
        model = lambda u: build(structure.unravel(u))  # noqa: E731
        residuals = jax.jit(lambda u: (spectra(model(u)) - y).ravel())
        fit = optimize.least_squares(residuals, u, jax.jit(jax.jacfwd(residuals)))
        natural = jax.jit(lambda u: jarp.ravel(model(u))[0])
        values, slopes = map(np.asarray, (natural(fit.x), jax.jacfwd(natural)(fit.x)))
    assert len(u) == 3 * sets + 6
    covariance = np.linalg.inv(fit.jac.T @ fit.jac) * 2 * fit.cost / (y.size - len(u))
    errors = np.sqrt(np.diag(slopes @ covariance @ slopes.T))
    np.testing.assert_allclose(values, [p.value for p in expected], atol=1e-5)
    np.testing.assert_allclose(errors, [p.stderr for p in expected], rtol=1e-3)


class Mixture(jarp.Module):
    weights: jax.Array = jarp.array(transform=biject_to(constraints.simplex))
    means: jax.Array = jarp.array(transform=biject_to(constraints.ordered_vector))
    covariance: jax.Array = jarp.array(
        transform=biject_to(constraints.positive_definite)
    )


MIXTURE = Mixture([0.2, 0.3, 0.5], [-1.0, 0.0, 2.0], [[2.0, 0.5], [0.5, 1.0]])


def test_a_mixture_has_the_density_that_numpyro_gives_it():
    data = np.random.default_rng(0).normal(size=(20, 1, 2))

    def log_p(weights, means, covariance):
        each = dist.MultivariateNormal(means[:, None] * jnp.ones(2), covariance)
        return jax.nn.logsumexp(each.log_prob(data) + jnp.log(weights), 1).sum()

    def theirs():
        supports = constraints.simplex, constraints.ordered_vector
        values = [
            numpyro.sample(name, dist.ImproperUniform(support, (), value.shape))
            for (name, value), support in zip(
                vars(MIXTURE).items(),
                (*supports, constraints.positive_definite),
                strict=True,
            )
        ]
        numpyro.factor("data", log_p(*values))

    @jax.jit
    def densities(p, build):
        ours = log_p(**vars(build(p))) + build.log_det(p)
        by_site = {key.removesuffix(".raw"): u for key, u in p.items()}
        return ours, -potential_energy(theirs, (), {}, by_site)

    params, build = jarp.parameters(MIXTURE)
    assert [u.shape for u in params.values()] == [(3,), (3,), (2,)]
    assert_same(build(params), MIXTURE, rtol=1e-5)
    for shift in (0, 0.7, -1.3):
        ours, expected = densities(jax.tree.map(lambda u: u + shift, params), build)  # noqa: B023
        assert ours == pytest.approx(float(expected), rel=1e-5)


def test_the_posterior_of_shares_from_blackjax_is_numpyros_dirichlet():
    counts = jnp.array([3.0, 1.0, 8.0])
    params, build = jarp.parameters(MIXTURE, select="weights")
    density = lambda p: counts @ jnp.log(build(p).weights) + build.log_det(p)  # noqa: E731
    sampler = blackjax.hmc(density, 0.2, jnp.ones(2), 5)

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.vmap(build)(jax.lax.scan(step, sampler.init(params), keys)[1]).weights
    exact = dist.Dirichlet(counts + 1)
    np.testing.assert_allclose(draws.mean(0), exact.mean, rtol=0.03)
    np.testing.assert_allclose(draws.var(0), exact.variance, rtol=0.1)


def test_numpyros_transforms_are_checked_shared_and_pickled():
    shares, traced = {"w": jnp.full(3, 1 / 3)}, counted(lambda build, p: build(p))
    for _ in range(2):
        transform = {"w": biject_to(constraints.simplex)}
        params, build = jarp.parameters(shares, transform=transform)
        for each in (build, pickle.loads(pickle.dumps(build))):
            assert_same(jax.jit(traced)(each, params), shares, rtol=1e-6)
    assert len(traced.calls) == 1
    with pytest.raises(ValueError, match=r"w\[2\] is 0\.4.*comes back as 0\.(2|19)"):
        jarp.parameters({"w": jnp.full(3, 0.4)}, transform=transform)
    with pytest.raises(TypeError, match=r"pass biject_to\(constraint\)"):
        jarp.parameters(shares, transform={"w": constraints.simplex})


@pytest.mark.parametrize("x", [0.0, 0.01])
@pytest.mark.parametrize(
    "support", [constraints.interval(-0.5, 3.0), constraints.greater_than(-100.0)]
)
def test_a_start_near_zero_is_in_the_range_of_its_transform(x, support):
    params, build = jarp.parameters([jnp.array(x)], transform={"0": biject_to(support)})
    assert build(params)[0] == pytest.approx(x, abs=1e-4)


@pytest.mark.parametrize(
    ("x", "support", "entry"),
    [
        (3.0, constraints.greater_than(-1e9), "w"),
        (0.0, constraints.interval(-1e9, 1e9), "w"),
        (0.0, constraints.positive, "w"),
        (0.0, constraints.unit_interval, "w"),
        ([0.5, 0.5, 0], constraints.simplex, r"w\[2\]"),
        ([0, 0.5, 0.5], constraints.simplex, r"w\[0\]"),
        ([0.6, 0.4, 1e-9], constraints.simplex, r"w\[2\]"),
        ([0.125] * 8 + [1e-9], constraints.simplex, r"w\[8\]"),
        ([1.0, 1.0], constraints.ordered_vector, r"w\[\d\]"),
    ],
)
def test_a_start_that_a_transform_loses_is_refused(x, support, entry):
    @jax.jit
    def start(w):
        return jarp.parameters({"w": w}, transform={"w": biject_to(support)})

    with pytest.raises((ValueError, RuntimeError), match=rf"{entry} is .*transform"):
        jax.block_until_ready(start(jnp.array(x)))


class Cube(transforms.Transform):
    """As users write one: it has no `tree_flatten`."""

    def __call__(self, u):
        return u**3

    def _inverse(self, x):
        return jnp.cbrt(x)

    def log_abs_det_jacobian(self, u, x, intermediates=None):
        return jnp.log(3 * u**2)


@pytest.mark.parametrize(
    ("x", "transform"),
    [
        (np.full(2000, 1 / 2000), biject_to(constraints.simplex)),
        (np.array([1e-9, 0.6, 0.4]), biject_to(constraints.simplex)),
        (np.eye(3), biject_to(constraints.corr_cholesky)),
        (np.zeros(2), transforms.AffineTransform(0.0, 1e6)),
        (np.array([8.0, -1]), Cube()),
        (
            np.array([8.0]),
            transforms.ComposeTransform([transforms.ExpTransform(), Cube()]),
        ),
    ],
)
def test_a_valid_start_comes_back(x, transform):
    params, build = jarp.parameters({"w": jnp.array(x)}, transform={"w": transform})
    for each in (build, pickle.loads(pickle.dumps(build))):
        back = jax.jit(lambda build: build(params)["w"])(each)
        np.testing.assert_allclose(back, x, rtol=5e-3, atol=1e-6)
    assert np.isfinite(build.log_det(params))
    assert f"by {type(transform).__name__}" in repr(build)


def test_a_fit_within_wide_bounds():
    params, build = jarp.parameters({"x": jnp.zeros(())}, bounds={"x": (-1e9, 1e9)})
    solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
    best = optimistix.least_squares(lambda p, _: build(p)["x"] - 3, solver, params)
    assert build(best.value)["x"] == pytest.approx(3, rel=1e-5)


def test_what_paramax_fixes_stays_fixed():
    tree = {"w": jnp.ones(2), "frozen": paramax.non_trainable(models.net())}
    assert list(jarp.parameters(tree)[0]) == ["w"]
    assert jarp.ravel(tree, select=eqx.is_inexact_array)[1].size == 2
