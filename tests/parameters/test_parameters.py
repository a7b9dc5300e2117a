import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse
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
    weights = [path for path, x in marked.items() if x.dtype == "f4" and x.ndim]
    assert list(params) == sorted(weights)
    assert params["z.head.bias"] is tree["z"].head.bias
    rebuilt = build(params)
    assert list(rebuilt) == list(tree)
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, rebuilt, tree))


def test_the_start_comes_back_and_a_fixed_field_is_no_parameter():
    decay = models.Decay(2, 0.25, 3)
    params, build = jarp.parameters(decay)
    expected = {"amplitude.raw": jnp.log(2.0), "fraction.raw": jnp.log(1 / 3)}
    assert_same(params, expected, rtol=1e-6)
    assert_same(build(params), decay, rtol=1e-6)
    assert list(jarp.parameters(decay, select=["offset", "f*"])[0]) == [
        "fraction.raw",
        "offset",
    ]


def test_a_lone_array_and_a_named_python_float():
    params, build = jarp.parameters(jnp.ones(2), scale={"**": 4})
    assert build({"raw": params["raw"] + 1}).tolist() == [5, 5]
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


def test_log_det_against_the_jacobian():
    params, build = jarp.parameters(TREE, **OPTIONS)
    _, structure = jarp.ravel(params, split_complex=True)

    def free_values(u):
        tree = build(structure.unravel(u))
        natural = {"exclude": ["k[1]", "mix.shares[2]"], "split_complex": True}
        return jarp.ravel(tree, **natural)[0]

    jacobian = jax.jit(jax.jacfwd(free_values))
    log_det = jax.jit(lambda u: build.log_det(structure.unravel(u)))

    @given(st.lists(st.floats(-3, 3, width=32), min_size=10, max_size=10))
    def check(values):
        u = jnp.array(values)
        expected = np.linalg.slogdet(np.asarray(jacobian(u), float))[1]
        assert log_det(u) == pytest.approx(expected, abs=1e-3)

    check()


def test_a_scale_is_for_the_entries_with_no_bound():
    params, build = jarp.parameters(TREE, **OPTIONS)
    assert_same(build(params), jax.tree.map(jnp.asarray, TREE), rtol=1e-6)
    np.testing.assert_allclose(params["k.raw"], [0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(params["centre.raw"], [[5, 3]], rtol=1e-6)
    assert params["mix.rate.raw"] == pytest.approx(np.log(2))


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
    assert_same(params, {"x.raw": jnp.zeros(2), "k": jnp.array([5.0])})
    moved = build({"x.raw": jnp.log(jnp.array([3.0, 3.0])), "k": jnp.zeros(1)})
    assert_same(moved, models.Mesh([[1, 3], [3, 6]], [0, 6, 7]), rtol=1e-6)


def test_the_options_override_the_fields_and_skip_what_is_not_free():
    tree = {"mix": Mix(), "d": models.Decay(), "n": jnp.arange(2), "name": "a"}
    params, _ = jarp.parameters(
        tree, bounds={"**": (-1, 3), "mix": None}, transform={"**": None}
    )
    assert params["mix.shares"] is tree["mix"].shares
    assert params["d.amplitude.raw"] == 0
    options = {"select": "mix.shares", "transform": {"**": Shares()}}
    params, _ = jarp.parameters(tree, scale={"**": 2}, **options)
    assert list(params) == ["mix.shares.raw"]


def test_each_fit_of_a_batch_has_its_own_bounds_and_scale():
    def start(upper):
        tree = {"a": jnp.ones(()), "b": jnp.ones(2)}
        options = {"bounds": {"a": (0, upper)}, "scale": {"**": upper.clip(max=8)}}
        return jarp.parameters(tree, **options)

    params, builds = jax.jit(jax.vmap(start))(jnp.array([2.0, 4.0, INF]))
    np.testing.assert_allclose(params["a.raw"], [0, -np.log(3), 0], atol=1e-6)
    trees = jax.vmap(lambda b, p: b(p))(builds, jax.tree.map(jnp.ones_like, params))
    share = jax.nn.sigmoid(1.0)
    np.testing.assert_allclose(trees["a"], [2 * share, 4 * share, np.e], rtol=1e-6)
    assert trees["b"][:, 0].tolist() == [2, 4, 8]
    middle = {"a.raw": 0.0, "b.raw": jnp.ones(2)}
    slope = jax.grad(lambda upper: start(upper)[1](middle)["a"])
    assert slope(2.0) == 0.5


def test_under_transforms():
    def round_trip(tree):
        params, build = jarp.parameters(tree, **OPTIONS)
        return build(params)

    tree = jax.tree.map(jnp.asarray, TREE)
    assert_same(jax.jit(round_trip)(tree), tree, rtol=1e-6)
    assert_same(jax.jit(lambda: round_trip(tree))(), tree, rtol=1e-6)
    batch = jarp.tree.stack([tree] * 2)
    assert_same(jax.jit(jax.vmap(round_trip))(batch), batch, rtol=1e-6)
    gradient = jax.jit(jax.grad(lambda t: round_trip(t)["k"].sum()))(tree)["k"]
    np.testing.assert_allclose(gradient, 1, rtol=1e-6)
    abstract = jax.eval_shape(round_trip, tree)
    params, build = jarp.parameters(abstract, **OPTIONS)
    assert params["mix.shares.raw"].shape == (2,)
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
        (Mix([0.4, 0.4, 0.4]), {}, r"shares\[0\] is 0\.4.*transform's range"),
        (Mix([0.0, 0.5, 0.5]), {}, r"shares\[0\] is 0\.0.*transform's range"),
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
        ({"a": 1.0, "n": jnp.arange(2)}, {}, r"nothing is left.*jnp\.array\(1\.0\)"),
        (Frozen(), {}, "nothing is left.*trainable=False field needs its name"),
        ([Frozen(), jnp.ones(())], {"tie": {"1": "0.a"}}, "nothing is left.*tied"),
        (Mix(), {"exclude": "*"}, "nothing is left.*excluded"),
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


def test_abstract_params_keep_their_sharding_and_cannot_be_built():
    sharding = jax.device_put(0, jax.devices("cpu")[1]).sharding
    tree = {"a": jax.ShapeDtypeStruct((2,), "bfloat16", sharding=sharding)}
    params, build = jarp.parameters(tree, bounds={"a": (0, None)})
    assert params == {"a.raw": jax.ShapeDtypeStruct((2,), "f4", sharding=sharding)}
    with pytest.raises(ValueError, match="'a\\.raw' has no values"):
        build(params)


def test_unconstrained_and_natural_values_cannot_be_mixed_up():
    model = models.Decay(3.0)
    params, build = jarp.parameters(model, select="**")
    assert params["amplitude.raw"] == pytest.approx(np.log(3))
    with pytest.raises(ValueError, match=r"takes 'amplitude\.raw'.*natural.*changelog"):
        build(jarp.state_dict(model))
    for strict in (True, False):
        with pytest.raises(ValueError, match=r"\.raw"):
            jarp.load_state_dict(model, params, strict=strict)


def test_patterns_cover_a_raw_key_and_can_single_it_out():
    params, _ = jarp.parameters({"d": models.Decay(), "w": jnp.ones(2)})
    for pattern in ("d.fraction", "**.fraction"):
        chosen = jarp.tree.mask(params, pattern)
        assert [key for key in params if chosen[key]] == ["d.fraction.raw"]
    decay = optax.add_decayed_weights(1.0, jarp.tree.mask(params, exclude="**.raw"))
    ones, zeros = (jax.tree.map(f, params) for f in (jnp.ones_like, jnp.zeros_like))
    updates, _ = decay.update(zeros, decay.init(params), ones)
    assert [key for key in params if updates[key].any()] == ["w"]


def test_params_are_in_the_order_of_their_vector():
    params, _ = jarp.parameters([jnp.float32(i) for i in range(11)])
    assert {k: int(x) for k, x in zip(params, jarp.ravel(params)[0], strict=True)} == {
        str(i): i for i in range(11)
    }


NAMES = st.sampled_from(["a", "b", "pH7", "pH7.5", "a.csv", "k"])
TREES = st.recursive(
    st.just(np.ones((), "f4")),
    lambda inner: st.dictionaries(NAMES, inner, min_size=1, max_size=3),
    max_leaves=6,
).filter(lambda tree: isinstance(tree, dict))
PATTERNS = st.lists(NAMES | st.sampled_from(["*", "**", "p*"]), min_size=1, max_size=3)


@given(TREES, PATTERNS.map(".".join))
def test_a_pattern_means_the_same_on_params_as_on_the_model(tree, pattern):
    def chosen(tree):
        try:
            return jarp.tree.mask(tree, pattern)
        except ValueError:
            return jax.tree.map(lambda _: False, tree)

    params, build = jarp.parameters(tree)
    on_params = build(jax.tree.map(np.float32, chosen(params)))
    assert jax.tree.map(bool, on_params) == chosen(tree)


def test_options_take_classes_and_predicates():
    tree = {"norm": eqx.nn.LayerNorm(2), "w": jnp.ones((2, 2)), "v": jnp.ones(2)}
    params, _ = jarp.parameters(
        tree,
        bounds={eqx.nn.LayerNorm: {"weight": (0, None)}},
        scale={(lambda x: x.ndim > 1): 4},
    )
    assert list(params) == ["norm.bias", "norm.weight.raw", "v", "w.raw"]


class Loose(jarp.Module):
    x: jax.Array = jarp.array(default=1.0)
    k: object = jarp.auto(default=2.0)


@pytest.mark.parametrize(
    "option", [{"bounds": (0, None)}, {"scale": 2.0}, {"transform": Shares()}]
)
@pytest.mark.parametrize(
    ("tree", "rule"),
    [
        ({"x": jnp.ones(()), "k": 2.0}, "k"),
        ({"x": jnp.ones(()), "k": 2}, "k"),
        ({"x": jnp.ones(()), "k": jnp.array(2)}, "k"),
        ({"x": jnp.ones(()), "k": [2.0, 3.0]}, "k"),
        ({"x": jnp.ones(()), "k": 2.0}, "k*"),
        (Loose(), "k"),
        ([{"k": jnp.ones(())}, {"k": 2.0}], "*.k"),
    ],
)
def test_an_option_for_what_cannot_be_fitted_is_refused(tree, rule, option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=r"make it a parameter, write jnp\.array"):
        jarp.parameters(tree, **{name: {rule: value}})


def test_ravel_refuses_bounds_for_a_float_that_it_leaves_out():
    with pytest.raises(ValueError, match="names k, but that is a Python float"):
        jarp.ravel({"x": jnp.ones(()), "k": 2.0}, bounds={"k": (0, None)})


def test_a_scale_that_reaches_only_bounded_values_is_refused():
    tree = {"k": jnp.array(1e-7), "c": jnp.array(1e-7)}
    with pytest.raises(ValueError, match="'k' reaches only values that have bounds"):
        jarp.parameters(tree, bounds={"k": (0, None)}, scale={"k": 1e-7})
    params, _ = jarp.parameters(tree, bounds={"k": (0, None)}, scale={"*": 1e-7})
    assert params["c.raw"] == pytest.approx(1)


def test_one_dict_of_options_serves_a_whole_profile():
    tree = {"a": jnp.ones(()), "b": jnp.ones(()), "c": 2.0, "d": models.Decay()}
    options = {
        "bounds": {"a": (0, 2), "c": (0, 9), "d.offset": (-1, 1)},
        "scale": {"b": 3},
    }
    for held, free in [
        ("a", "b.raw c.raw"),
        ("b", "a.raw c.raw"),
        ("c", "a.raw b.raw"),
    ]:
        params, _ = jarp.parameters(
            tree, select=["a", "b", "c"], exclude=held, **options
        )
        assert list(params) == free.split()


def batch_norm():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    return {"norm": norm, "state": state, "fresh": eqx.nn.StateIndex(jnp.ones(3))}


def half_fixed(take_apart):
    tree = {"a": jnp.ones(2), "b": jnp.ones(3)}
    return take_apart(tree, exclude="b", bounds={"a": (0, 5)})[1]


class NonTrainable(eqx.Module):
    __module__ = "paramax.wrappers"
    tree: object


@pytest.mark.parametrize(
    "tree",
    [
        batch_norm(),
        {"norm": eqx.nn.LayerNorm(2), "w": NonTrainable(jnp.ones(3))},
        {"norm": eqx.nn.LayerNorm(2), "build": half_fixed(jarp.parameters)},
        {"norm": eqx.nn.LayerNorm(2), "structure": half_fixed(jarp.ravel)},
    ],
)
def test_what_is_no_weight_is_no_parameter(tree):
    def paths(tree):
        return [path for path, x in jarp.tree.find(tree, eqx.is_array).items()]

    def loss(tree):
        return sum(x.sum() for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x))

    weights = ["norm.weight", "norm.bias"]
    params, build = jarp.parameters(tree)
    assert list(params) == sorted(weights)
    assert_same(build(params), tree)
    assert list(jarp.ravel(tree)[1].slices) == weights
    assert paths(eqx.filter(tree, jarp.tree.mask(tree))) == weights
    assert paths(jarp.filter_grad(loss)(tree)) == weights


def test_the_entries_of_a_state_have_the_paths_of_a_state_dict():
    tree = batch_norm()
    saved = [key for key, x in jarp.state_dict(tree).items() if x.dtype == "f4"]
    statistics = [key for key in saved if key.startswith("state.")]
    assert statistics
    assert list(jarp.parameters(tree, select=statistics)[0]) == sorted(statistics)
    assert list(jarp.ravel(tree, select=statistics)[1].slices) == statistics


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_bounds_on_a_sparse_matrix_are_for_its_values(kind):
    class Graph(jarp.Module):
        weights: object = jarp.auto(bounds=(0, None))

    graph = Graph(kind.fromdense(jnp.array([[0.0, 2.0], [3.0, 0.0]])))
    params, build = jarp.parameters(graph)
    moved = build(jax.tree.map(lambda u: u - 5, params)).weights.todense()
    np.testing.assert_allclose(
        moved, graph.weights.todense() * np.exp(-5.0).item(), 1e-5
    )
    lower = jarp.ravel(graph)[1].lower
    assert lower[:2].tolist() == [0, 0]
    assert np.isinf(lower[2:]).all()
