import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import jarp_eqx as jarp

INF = np.inf


class Shares:
    """A transform that changes the shape, and is neither hashable nor a PyTree."""

    __hash__ = None

    def __call__(self, u):
        return jax.nn.softmax(jnp.append(u, 0.0))

    def inv(self, x):
        return jnp.log(x[:-1] / x[-1])

    def log_abs_det_jacobian(self, u, x):
        return jnp.log(x).sum()


class Mix(jarp.Module):
    shares: jax.Array = jarp.array(transform=Shares(), default=[0.2, 0.3, 0.5])
    rate: object = jarp.auto(bounds=(0, None), default=np.float32(2))


def test_by_default_it_holds_what_the_mask_marks_and_copies_nothing():
    tree = {"z": models.net(), "key": jax.random.key(0), "a": [np.ones(2, "f4"), 0.5]}
    tree["ref"] = jax.new_ref(jnp.ones(1))
    params, build = jarp.parameters(tree)
    marked = jarp.state_dict(eqx.filter(tree, jarp.tree.mask(tree)))
    del marked["__static__"]
    assert list(params) == [path for path, x in marked.items() if x.ndim]
    assert params["z.head.bias"] is tree["z"].head.bias
    rebuilt = build(params)
    assert list(rebuilt) == list(tree)
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, rebuilt, tree))


def test_the_start_comes_back_and_a_fixed_field_is_no_parameter():
    decay = models.Decay(2, 0.25, 3)
    params, build = jarp.parameters(decay)
    expected = {"amplitude": jnp.log(2.0), "fraction": jnp.log(1 / 3)}
    assert_same(params, expected, rtol=1e-6)
    assert_same(build(params), decay, rtol=1e-6)
    assert list(jarp.parameters(decay, select=["offset", "f*"])[0]) == [
        "fraction",
        "offset",
    ]


def test_a_lone_array_and_a_named_python_float():
    params, build = jarp.parameters(jnp.ones(2), scale={"**": 4})
    assert build({"": params[""] + 1}).tolist() == [5, 5]
    params, build = jarp.parameters({"k": 2.0, "c": 1.0}, select="k")
    assert_same(build(params), {"k": jnp.float32(2), "c": 1.0})


TREE = {
    "mix": Mix(),
    "k": jnp.array([1.0, 2.0, 3.0, 4.0]),
    "centre": jnp.array([[5e-7, 6e-7]]),
    "z": jnp.array(1 + 2j),
}
OPTIONS = {
    "exclude": "k[1]",
    "bounds": {"k": ([0, 0, -INF, -INF], [2, INF, INF, 5])},
    "scale": {"**": 3, "centre": [1e-7, 2e-7]},
}


@given(st.lists(st.floats(-3, 3, width=32), min_size=10, max_size=10))
def test_log_det_against_the_jacobian(values):
    params, build = jarp.parameters(TREE, **OPTIONS)
    _, structure = jarp.ravel(params, split_complex=True)

    def free_values(u):
        tree = build(structure.unravel(u))
        natural = {"exclude": ["k[1]", "mix.shares[2]"], "split_complex": True}
        return jarp.ravel(tree, **natural)[0]

    u = jnp.array(values)
    expected = np.linalg.slogdet(np.asarray(jax.jacfwd(free_values)(u), float))[1]
    assert build.log_det(structure.unravel(u)) == pytest.approx(expected, abs=1e-3)


def test_a_scale_is_for_the_entries_with_no_bound():
    params, build = jarp.parameters(TREE, **OPTIONS)
    assert_same(build(params), jax.tree.map(jnp.asarray, TREE), rtol=1e-6)
    np.testing.assert_allclose(params["k"], [0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(params["centre"], [[5, 3]], rtol=1e-6)
    assert params["mix.rate"] == pytest.approx(np.log(2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@given(u=st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_any_real_values_keep_the_bounds_in_the_dtype_of_the_leaf(dtype, u):
    starts = {(0, 1): 0.5, (0, 2e-4): 1e-4, (0, INF): 1000, (-INF, -3): -4}
    tree = [jnp.array(x, dtype) for x in starts.values()]
    bounds = {str(i): pair for i, pair in enumerate(starts)}
    params, build = jarp.parameters(tree, bounds=bounds)
    assert_same(build(params), tree, rtol=1e-6)
    for x, pair in zip(build(dict.fromkeys(params, u)), starts, strict=True):
        lower, upper = np.array(pair, dtype).astype(float)
        assert x.dtype == dtype
        assert lower < float(x) < upper


def test_log_det_over_many_float16_entries():
    params, build = jarp.parameters(jnp.full(50_000, 0.5, "f2"), bounds={"**": (0, 1)})
    assert build.log_det(params) == pytest.approx(50_000 * np.log(0.25), rel=1e-4)


def test_float32_parameters_for_a_bfloat16_model():
    params, build = jarp.parameters({"w": jnp.ones(2, "bfloat16")})
    wide = {"w": params["w"].astype("f4")}
    assert build(wide)["w"].dtype == "bfloat16"
    assert jax.grad(lambda p: build(p)["w"].sum())(wide)["w"].dtype == "float32"


def test_a_partly_free_array_is_one_dimensional():
    mesh = models.Mesh([[1, 2], [3, 4]], [5, 6, 7])
    select = {"x": np.array([False, True]), "k[0]": True}
    params, build = jarp.parameters(mesh, select=select, bounds={"x": (0, [[4], [8]])})
    assert_same(params, {"x": jnp.zeros(2), "k": jnp.array([5.0])})
    moved = build({"x": jnp.log(jnp.array([3.0, 3.0])), "k": jnp.zeros(1)})
    assert_same(moved, models.Mesh([[1, 3], [3, 6]], [0, 6, 7]), rtol=1e-6)


def test_the_options_override_the_fields_and_skip_what_is_not_free():
    tree = {"mix": Mix(), "d": models.Decay(), "n": jnp.arange(2), "name": "a"}
    params, _ = jarp.parameters(
        tree, bounds={"**": (-1, 3), "mix": None}, transform={"**": None}
    )
    assert params["mix.shares"] is tree["mix"].shares
    assert params["d.amplitude"] == 0
    options = {"select": "mix.shares", "transform": {"**": Shares()}}
    assert list(jarp.parameters(tree, scale={"**": 2}, **options)[0]) == ["mix.shares"]


def test_each_fit_of_a_batch_has_its_own_bounds_and_scale():
    def start(upper):
        tree = {"a": jnp.ones(()), "b": jnp.ones(2)}
        options = {"bounds": {"a": (0, upper)}, "scale": {"**": upper.clip(max=8)}}
        return jarp.parameters(tree, **options)

    params, builds = jax.jit(jax.vmap(start))(jnp.array([2.0, 4.0, INF]))
    np.testing.assert_allclose(params["a"], [0, -np.log(3), 0], atol=1e-6)
    trees = jax.vmap(lambda b, p: b(p))(builds, jax.tree.map(jnp.ones_like, params))
    share = jax.nn.sigmoid(1.0)
    np.testing.assert_allclose(trees["a"], [2 * share, 4 * share, np.e], rtol=1e-6)
    assert trees["b"][:, 0].tolist() == [2, 4, 8]
    slope = jax.grad(lambda upper: start(upper)[1]({"a": 0.0, "b": jnp.ones(2)})["a"])
    assert slope(2.0) == 0.5


def test_under_transforms():
    def round_trip(tree):
        params, build = jarp.parameters(tree, **OPTIONS)
        return build(params)

    tree = jax.tree.map(jnp.asarray, TREE)
    assert_same(jax.jit(round_trip)(tree), tree, rtol=1e-6)
    assert_same(jax.jit(lambda: round_trip(tree))(), tree, rtol=1e-6)
    batch = jarp.tree.stack([tree] * 2)
    assert_same(jax.vmap(round_trip)(batch), batch, rtol=1e-6)
    gradient = jax.grad(lambda t: round_trip(t)["k"].sum())(tree)["k"]
    np.testing.assert_allclose(gradient, 1, rtol=1e-6)
    abstract = jax.eval_shape(round_trip, tree)
    params, build = jarp.parameters(abstract, **OPTIONS)
    assert params["mix.shares"].shape == (2,)
    assert jax.eval_shape(lambda b, p: b(p), build, params) == abstract


def unchecked(cls, **fields):
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in fields],
        cls(),
        list(map(jnp.array, fields.values())),
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        (
            [unchecked(models.Decay, fraction=2.0)],
            {},
            r"0\.fraction is 2\.0.*\[0\.0, 1",
        ),
        (models.Decay(0), {}, r"amplitude is 0\.0, which is not strictly inside"),
        (
            {"k": np.array([0, 1, 2.0])},
            {"bounds": {"k": (0, 2)}, "exclude": "k[0]"},
            r"k\[2\] is 2\.0",
        ),
        ({"k": jnp.array(np.nan)}, {"bounds": {"k": (0, None)}}, "k is nan"),
        (Mix([0.4, 0.4, 0.4]), {}, r"shares is \[0\.4.*range of its transform"),
        (Mix([0.0, 0.5, 0.5]), {}, r"shares is \[0\. .*range of its transform"),
    ],
)
def test_a_concrete_start_must_be_inside(tree, options, message, wrap):
    with pytest.raises(ValueError, match=message):
        wrap(lambda: jarp.parameters(tree, **options)[0])()


@pytest.mark.parametrize(
    "option", ["select", "exclude", "bounds", "scale", "transform", "tie"]
)
def test_a_pattern_that_matches_nothing(option):
    given = "rtae" if option in ("select", "exclude") else {"rtae": None}
    with pytest.raises(ValueError, match=rf"\({option}=\).*nearest paths are 'rate'"):
        jarp.parameters(Mix(), **{option: given})


class Frozen(jarp.Module):
    a: jax.Array = jarp.array(trainable=False, default=1.0)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": 1.0, "n": jnp.arange(2)}, {}, "no floating array"),
        (Frozen(), {}, "every floating array is trainable=False"),
        ([Frozen(), jnp.ones(())], {"tie": {"1": "0.a"}}, "is tied"),
        (Mix(), {"exclude": "*"}, r"leave none of \['shares', 'rate'\]"),
        (Mix(), {"bounds": {"shares": (0, 1)}}, r"shares has both.*'shares': None"),
        (Mix(), {"transform": {"rate": Shares()}}, "rate has both"),
        (Mix(), {"select": "shares[0]"}, "shares has a transform, but only a part"),
        (Mix(), {"transform": {"shares": jnp.exp}}, r"shares: a transform .*biject_to"),
        (Mix(), {"scale": {"rate": 0}}, "rate: a scale .* positive"),
        (Mix(), {"scale": {"rate": [1, 2]}}, r"rate: scales of shape \(2,\)"),
        (Mix(), {"scale": 2.0}, r"scale=\) takes values by pattern"),
        (Mix(), {"bounds": {"rate": (3, 1)}}, "rate: the lower bound must be below"),
        (Mix(jnp.ones(())), {}, "That is the transform of shares"),
        ({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}, {}, "have the path 'a.b'"),
    ],
)
def test_bad_input(tree, options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        jarp.parameters(tree, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": Shares(), "bounds": (0, 1)}, r"A\.k has both"),
        ({"transform": Shares}, r"A\.k: a transform is an object"),
    ],
)
def test_a_bad_declaration(options, message):
    with pytest.raises((TypeError, ValueError), match=message):

        class A(jarp.Module):
            k: jax.Array = jarp.field(**options)


def test_a_structure_cannot_map_a_field_with_a_transform():
    flat, structure = jarp.ravel(Mix())
    for use in (
        lambda: structure.lower,
        lambda: structure.upper,
        lambda: structure.constrain(flat),
        lambda: structure.unconstrain(flat),
        lambda: structure.log_det(flat),
        lambda: copy.copy(structure).lower,
    ):
        with pytest.raises(ValueError, match=r"shares has a trans.*jarp\.parameters"):
            use()
    assert jarp.ravel(Mix(), exclude="shares")[1].lower.tolist() == [0]


@pytest.mark.parametrize(("x", "bounds"), [(1.0, (-1e9, 1e9)), (5e-7, (-1e3, None))])
def test_bounds_too_wide_to_resolve_the_start_warn(x, bounds):
    with pytest.warns(UserWarning, match="bounds of a are so far.*Write None"):
        jarp.parameters({"a": jnp.array(x)}, bounds={"a": bounds})
    jarp.parameters({"a": jnp.zeros(2)}, bounds={"a": (-1, 3)})


def test_abstract_params_keep_their_sharding_and_cannot_be_built():
    sharding = jax.device_put(0, jax.devices("cpu")[1]).sharding
    tree = {"a": jax.ShapeDtypeStruct((2,), "bfloat16", sharding=sharding)}
    params, build = jarp.parameters(tree, bounds={"a": (0, None)})
    assert params == {"a": jax.ShapeDtypeStruct((2,), "f4", sharding=sharding)}
    with pytest.raises(ValueError, match="'a' has no values"):
        build(params)
