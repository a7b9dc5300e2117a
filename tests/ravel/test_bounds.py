import pickle

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, primitives

import jarp_eqx as jarp

INF = np.inf
LOWER = [-INF, 0, 5, -INF, -INF, 0, -3, 1e3, -1e-4]
UPPER = [INF, INF, INF, 0, -7, 1, 40, 1001, 0]
SIDES = jarp.ravel(jnp.zeros(9), bounds={"**": (LOWER, UPPER)})[1]


def test_the_fields_declare_the_bounds_and_patterns_override_them():
    tree = {"d": models.Decay(), "w": jnp.ones(2)}
    structure = jarp.ravel(tree)[1]
    assert structure.lower.tolist() == [0, 0, -INF, -INF]
    assert structure.upper.tolist() == [INF, 1, INF, INF]
    bounds = {"**": (-9, 9), "w": (None, [2, 3]), "d.fraction": None}
    other = jarp.ravel(tree, bounds=bounds)[1]
    assert (other.lower.tolist(), other.upper.tolist()) == (
        [-9, -INF, -INF, -INF],
        [9, INF, 2, 3],
    )
    assert other != structure == pickle.loads(pickle.dumps(structure))


def test_the_bounds_follow_select_and_entry_masks():
    tree = {"x": jnp.ones((2, 2)), "d": models.Decay()}
    select = {"x": np.eye(2, dtype=bool), "**.fraction": True}
    structure = jarp.ravel(tree, select=select, bounds={"x": (0, [2, 4])})[1]
    assert structure.upper.tolist() == [1, 2, 4]
    assert structure.constrain(np.zeros(3)).tolist() == [0.5, 1, 2]


def test_without_bounds_all_is_the_identity():
    structure, u = jarp.ravel([jnp.arange(2)])[1], jnp.array([0.5, -1e30])
    assert_same([structure.constrain(u), structure.unconstrain(u)], [u, u])
    assert (structure.log_det(u), structure.lower.tolist()) == (0, [-INF, -INF])


def vectors(limit):
    entries = st.floats(-limit, limit, width=32, allow_subnormal=False)
    return st.lists(entries, min_size=9, max_size=9).map(jnp.array)


@given(vectors(3))
def test_inverse_increasing_and_log_det_against_autodiff(u):
    x, jacobian = SIDES.constrain(u), jax.jacfwd(SIDES.constrain)(u)
    np.testing.assert_allclose(SIDES.unconstrain(x), u, atol=2e-3)
    assert (np.diag(jacobian) > 0).all()
    assert x[0] == u[0]
    expected = np.linalg.slogdet(np.asarray(jacobian, float))[1]
    np.testing.assert_allclose(SIDES.log_det(u), expected, atol=1e-4)


def test_strictly_inside_and_finite_with_finite_gradients_up_to_80():
    u = jnp.linspace(-80, 80, 641)[:, None].repeat(9, 1)
    x = SIDES.constrain(u)
    assert (np.diff(x, axis=0) >= 0).all()
    for f, at in [(SIDES.constrain, u), (SIDES.log_det, u), (SIDES.unconstrain, x)]:
        gradient = jax.jit(jax.vmap(jax.grad(lambda v, f=f: f(v).sum())))(at)
        assert np.isfinite(f(at)).all()
        assert np.isfinite(gradient).all()
    far = np.asarray(SIDES.constrain(jnp.concatenate([u, 1e30 * u])))
    assert ((np.float32(LOWER) < far) & (far < np.float32(UPPER))).all()


def test_the_widest_bounds_stay_finite():
    info, u = jnp.finfo("f4"), jnp.array([[-80.0], [0.0], [5.0], [80.0]])
    structure = jarp.ravel(jnp.ones(1), bounds={"**": (info.min, info.max)})[1]
    x = structure.constrain(u)
    assert np.isfinite(
        [x[:, 0], structure.log_det(u), structure.unconstrain(x)[:, 0]]
    ).all()
    for unconstrain in (structure.unconstrain, jax.jit(structure.unconstrain)):
        assert unconstrain(x)[2, 0] == pytest.approx(5, rel=1e-3)


def test_batch_axes_jit_and_the_structure_as_an_argument():
    u = jnp.linspace(-1, 1, 54).reshape(2, 3, 9)
    for name in ("constrain", "log_det"):
        one = jax.jit(lambda s, v, name=name: getattr(s, name)(v))
        assert_same(getattr(SIDES, name)(u)[1, 2], one(SIDES, u[1, 2]), rtol=1e-6)


@pytest.mark.parametrize("value", [0.0, 1.0, 2.0, np.nan])
def test_unconstrain_names_the_entry(value):
    structure = jarp.ravel(models.Decay())[1]
    with pytest.raises(ValueError, match=rf"fraction is {value}.*\[0.0, 1.0\]"):
        structure.unconstrain([[1.0, 0.5], [1.0, value]])
    with pytest.raises(ValueError, match="fraction is"):
        jax.jit(lambda: structure.unconstrain(np.array([1.0, value])))()


@pytest.mark.parametrize(
    ("tree", "bounds", "message"),
    [
        ({"a": 1.0}, {"a": (1, 1)}, "a: the lower bound must be below"),
        ({"a": 1.0}, {"a": (1, 1 + 1e-9)}, "a: the lower bound must be below"),
        ({"a": 1.0}, {"*": (np.nan, 1)}, "a: the lower bound must be below"),
        ({"a": [1.0] * 2}, {"a": ([0] * 3, None)}, r"a: bounds of shape \(3,\)"),
        ({"a": 1}, {"*": (0, 1)}, "a has bounds, but is int32"),
        ({"a": 1j}, {"a": (0, 1)}, "a has bounds, but is complex64"),
        ({"a": 1.0}, {"b": (0, 1)}, "'b' matches nothing"),
        ({"a": 1.0}, {"a": 0}, "a: bounds are a pair"),
        ({"a": 1.0}, (0, 1), r"bounds=\) takes values by pattern"),
    ],
)
def test_bad_bounds(tree, bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jarp.ravel({k: jnp.array(v) for k, v in tree.items()}, bounds=bounds)


def test_bad_vectors():
    with pytest.raises(ValueError, match="vector of 9 entries"):
        SIDES.constrain(jnp.ones(1))
    tree = {"c": jnp.array(1j), "r": jnp.ones(())}
    flat, structure = jarp.ravel(tree, bounds={"r": (0, None)})
    with pytest.raises(TypeError, match="split_complex=True"):
        structure.constrain(flat)
    split = jarp.ravel(tree, bounds={"r": (0, None)}, split_complex=True)[1]
    assert split.lower.tolist() == [-INF, -INF, 0]


def test_table():
    flat, structure = jarp.ravel({"<b>": jnp.array([1 / 3, 2e7]), "k": jnp.ones(())})
    table = structure.table(value=flat, stderr=np.array([0.5, 1, np.nan]))
    assert repr(table).splitlines() == [
        "name       value  stderr",
        "<b>[0]  0.333333     0.5",
        "<b>[1]     2e+07       1",
        "k              1     nan",
    ]
    assert "&lt;b&gt;[1]" in table._repr_html_()
    assert "<b>" not in structure.table(**{"<b>": ["<b>"] * 3})._repr_html_()
    with pytest.raises(ValueError, match="'stderr' needs one value for each of the 3"):
        structure.table(stderr=[1.0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("beside", ["bfloat16", "float32", "float64"])
def test_strictly_inside_in_the_dtype_of_the_leaf(dtype, beside):
    pairs = [(0, 1), (0, 2e-4), (0, None), (None, -3), (100, 104)]
    with jax.enable_x64(beside == "float64"):
        tree = [*(jnp.ones((), dtype) for _ in pairs), jnp.ones((), beside)]
        bounds = {str(i): pair for i, pair in enumerate(pairs)}
        structure = jarp.ravel(tree, bounds=bounds)[1]
        u = np.array([-6e4, -200, -30, -9, -1, 0, 1, 9, 30, 200, 6e4])
        leaves = structure.unravel(structure.constrain(u[:, None].repeat(6, 1)))
        sides = np.array([structure.lower, structure.upper], float).T
    for leaf, (lower, upper) in zip(leaves[:-1], sides, strict=False):
        x = np.asarray(leaf, float)
        assert ((lower < x) & (x < upper)).all()
        assert x[4] < x[5] < x[6]


def test_log_det_over_many_float16_entries():
    flat, structure = jarp.ravel(jnp.zeros(50_000, "f2"), bounds={"**": (0, 1)})
    assert structure.log_det(flat) == pytest.approx(50_000 * np.log(0.25), rel=1e-4)


def test_long_runs_and_scattered_entries_against_numpy():
    tree = [jnp.zeros((600, 2) if i % 3 else (3,)) for i in range(60)]
    pairs = [(0, None), ([1, 2], 5), None, None, (None, [-1, INF]), (0, 1), (2, 3)]
    bounds = {str(i): pairs[i % 7] for i in range(60) if i % 3} | {"0": (1, 4)}
    structure = jarp.ravel(tree, bounds=bounds)[1]
    low, high = np.array([structure.lower, structure.upper], float)
    assert (low[3:7].tolist(), high[:4].tolist()) == ([1, 2, 1, 2], [4, 4, 4, 5])
    u = np.random.default_rng(0).normal(size=(2, structure.size))
    cases = [np.isfinite(low) & np.isfinite(high), np.isfinite(low), np.isfinite(high)]
    with np.errstate(invalid="ignore"):
        share = 1 / (1 + np.exp(-u))
        x = [low + (high - low) * share, low + np.exp(u), high - np.exp(-u)]
        slopes = [np.log((high - low) * share * (1 - share)), u, -u]
    x, log_det = np.select(cases, x, u), np.select(cases, slopes).sum(1)
    np.testing.assert_allclose(structure.constrain(u), x, rtol=1e-5)
    np.testing.assert_allclose(structure.unconstrain(x), u, atol=1e-4)
    np.testing.assert_allclose(structure.log_det(u), log_det, rtol=1e-4)


def test_the_program_does_not_grow_with_the_leaves():
    def equations(count):
        bounds = {str(i): (0, i + 1) for i in range(0, count, 2)}
        flat, structure = jarp.ravel([jnp.ones(())] * count, bounds=bounds)
        return len(primitives(structure.constrain, flat))

    assert equations(300) == equations(6)


def test_few_bounded_entries_far_apart():
    tree = [jnp.ones(2), jnp.ones(20_000), jnp.ones(())]
    structure = jarp.ravel(tree, bounds={"0": (0, [2, 4]), "2": (None, 3)})[1]
    u = jnp.zeros((2, structure.size))
    x = structure.constrain(u)
    assert x[1, np.array([0, 1, 2, -1])].tolist() == [1, 2, 0, 2]
    assert_same(structure.unconstrain(x), u)
    np.testing.assert_allclose(structure.log_det(u), np.log(0.5 * 1), rtol=1e-6)
