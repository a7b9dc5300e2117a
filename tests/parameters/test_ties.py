import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from support import assert_same

import jarp_eqx as jarp


def scalars(**values):
    return {name: jnp.float32(value) for name, value in values.items()}


def built(tree, tie, **options):
    params, build = jarp.parameters(tree, tie=tie, **options)
    return jax.jit(build)(params)


def test_a_shared_value_is_one_parameter_and_its_gradients_add_up():
    decays = [models.Decay(2, f) for f in (0.5, 0.1, 0.2)]
    params, build = jarp.parameters(decays, tie={"*.fraction": "0.fraction"})
    free = ["0.amplitude", "0.fraction", "1.amplitude", "2.amplitude"]
    assert list(params) == [f"{path}.raw" for path in free]
    assert [d.fraction for d in build(params)] == [0.5] * 3
    gradient = jax.grad(lambda p: sum(d.fraction for d in build(p)))(params)
    assert gradient["0.fraction.raw"] == pytest.approx(3 * 0.25)
    assert build.log_det(params) == pytest.approx(np.log(2**3 * 0.25))


def test_tied_embeddings_are_held_once():
    key = jax.random.key(0)
    tree = {
        "embed": eqx.nn.Embedding(5, 3, key=key),
        "head": eqx.nn.Linear(3, 5, key=key),
    }
    params, build = jarp.parameters(tree, tie={"head.weight": "embed.weight"})
    assert (list(params), jax.tree.leaves(build)) == (["embed.weight", "head.bias"], [])
    assert build(params)["head"].weight is tree["embed"].weight


@pytest.mark.parametrize("source", ["a", lambda m: m["a"]], ids=["path", "function"])
def test_a_subtree_is_tied_array_by_array_but_for_its_fixed_fields(source):
    tree = {"a": models.Decay(2, 0.25, 1), "b": models.Decay(offset=7)}
    assert_same(built(tree, {"b": source})["b"], models.Decay(2, 0.25, 7), rtol=1e-6)


def test_ties_are_filled_in_order_and_a_later_pattern_wins():
    tie = {
        "*": "a",
        "b": lambda m: 2 * m["a"],
        "c": "b",
        "d": lambda m: m["c"] + m["e"],
    }
    tree = scalars(a=1, b=9, c=9, d=9, e=9)
    assert_same(built(tree, tie), scalars(a=1, b=2, c=2, d=3, e=1))


@pytest.mark.parametrize(
    "tie",
    [
        {"b": "c", "c": "a"},
        {"b": lambda m: m["c"], "c": "a"},
        {"b": lambda m: jnp.where(m["c"] > 0, 1.0, 2.0), "c": "a"},
        {"b": lambda m: sum(filter(eqx.is_array, m.values())) - m["b"], "c": "a"},
        {"c": lambda m: 2 * m["c"]},
        {"b": "c", "c": "b"},
    ],
)
def test_a_tie_never_sees_the_old_value(tie):
    with pytest.raises(ValueError, match=r"[bc] is not filled in yet"):
        jarp.parameters(scalars(a=1, b=2, c=3), tie=tie)


def test_a_function_may_read_the_shape_of_its_target_and_gets_real_arrays():
    @jax.tree_util.register_pytree_node_class
    class Picky:
        def __init__(self, x):
            self.x = jnp.asarray(x)

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    tree = [jnp.float32(3), Picky(jnp.ones(2, "bfloat16"))]
    first = jax.jit(lambda m: m[0])
    tied = built(tree, {"1": lambda m: jnp.full(m[1].x.shape, first(m))})[1].x
    assert_same(tied, jnp.full(2, 3, "bfloat16"))


def test_a_function_may_read_a_ref():
    tree = scalars(a=2, b=0) | {"gain": jax.new_ref(jnp.float32(3))}
    params, build = jarp.parameters(tree, tie={"b": lambda m: m["a"] * m["gain"][...]})
    assert build(params)["b"] == 6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bounds", [None, {"k": (-5, 5)}, {"k": None}])
def test_the_source_keeps_what_is_declared_for_its_copies(dtype, bounds):
    decay = models.Decay(fraction=jnp.array(0.5, dtype))
    tree = {"k": jnp.array(0.5), "j": jnp.array(0.5), "d": decay}
    tie = {"j": "k", "d.fraction": "j"}
    params, build = jarp.parameters(tree, tie=tie, bounds=bounds)
    for u in (-50.0, 8.0, 50.0):
        assert 0 < float(jax.jit(build)(params | {"k.raw": u})["d"].fraction) < 1


def test_an_option_replaces_what_a_tied_value_declares():
    decays, tie = [models.Decay()] * 2, {"*.amplitude": "0.amplitude"}
    params, build = jarp.parameters(decays, tie=tie, bounds={"*.amplitude": (-5, 5)})
    assert build(params | {"0.amplitude.raw": -2.0})[1].amplitude < 0


POSITIVE = models.Softplus(np.float32(0))


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"bounds": {"b": (0, None)}}, np.exp(-5)),
        ({"transform": {"b": POSITIVE}}, np.log1p(np.exp(-5))),
        (
            {"transform": {"a": POSITIVE, "b": models.Softplus(np.float32(0))}},
            np.log1p(np.exp(-5)),
        ),
        ({"scale": {"b": 3}}, -15),
        ({"scale": {"*": 2, "b": 3}}, -15),
    ],
)
def test_an_option_for_a_copy_holds(option, expected):
    _, build = jarp.parameters(scalars(a=1, b=1), tie={"b": "a"}, **option)
    assert_same(build({"a.raw": -5.0}), scalars(a=expected, b=expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transform": {"a": POSITIVE}, "bounds": {"b": (0, 2)}},
            "ties b to a has both",
        ),
        (
            {"transform": {"b": POSITIVE}, "bounds": {"a": (0, 2)}},
            "ties a to b has both",
        ),
        (
            {"transform": {"a": POSITIVE, "b": models.Softplus(np.float32(0.5))}},
            "b and a are tied, but have different transforms",
        ),
        ({"bounds": {"a": (0, 2), "b": (3, 4)}}, "lower bound must be below"),
        ({"bounds": {"b": (3, 4)}, "exclude": "a"}, "tied value b is 1.0.*outside"),
    ],
)
def test_a_copy_and_its_source_must_agree(options, message):
    with pytest.raises(ValueError, match=message):
        jarp.parameters(scalars(a=1, b=1, c=1), tie={"b": "a"}, **options)


def test_an_excluded_value_never_follows_a_tie():
    tree = scalars(a=1, b=2, c=3) | {"v": jnp.ones(2), "w": jnp.ones(2)}
    for tie, exclude in [
        ({("b", "c"): "a"}, "c"),
        ({"c": lambda m: m["a"]}, "c"),
        ({"w": "v"}, "w[0]"),
    ]:
        with pytest.raises(ValueError, match=r"exclude= holds [cw] fixed, but tie="):
            jarp.parameters(tree, tie=tie, exclude=exclude)
    stays = built(scalars(a=1, b=2, c=3), {"*": "a", "c": None}, exclude="c")
    assert stays == scalars(a=1, b=1, c=3)


def test_a_profile_over_a_shared_value():
    decays, tie = [models.Decay()] * 2, {"*.fraction": "0.fraction"}
    params, build = jarp.parameters(
        decays, tie=tie, exclude="*.fraction", bounds={"1.fraction": (0, 0.75)}
    )
    assert jarp.replace(build, {"fixed.0.fraction": 0.25})(params)[1].fraction == 0.25
    with pytest.raises(ValueError, match=r"1\.fraction is 0\.8.*outside"):
        jarp.replace(build, {"fixed.0.fraction": 0.8})


def test_a_wildcard_matches_a_whole_key_with_a_dot():
    tree = {0.5: scalars(k=1), 1: scalars(k=2), 2: scalars(k=3)}
    params, build = jarp.parameters(tree, tie={"*.k": "1.k"})
    assert list(params) == ["1.k"]
    assert jax.tree.leaves(build(params)) == [2, 2, 2]


def test_a_class_is_tied():
    norms = [eqx.nn.LayerNorm(2) for _ in range(3)]
    params, _ = jarp.parameters(norms, tie={eqx.nn.LayerNorm: "0"})
    assert list(params) == ["0.bias", "0.weight"]


def test_a_tied_start_must_keep_what_is_declared():
    class Pair(jarp.Module):
        a: jax.Array = jarp.array(default=-1.0)
        b: jax.Array = jarp.array(bounds=(0, None), default=1.0)
        c: jax.Array = jarp.array(transform=models.Softplus(jnp.zeros(())), default=1.0)

    for name, message in [("b", "outside its bounds"), ("c", "transform's range")]:
        with pytest.raises(ValueError, match=rf"tied value {name} is -1.*{message}"):
            jarp.parameters(Pair(), tie={name: lambda m: m.a})
    params, build = jarp.parameters(Pair(1.0), tie={"c": "a"})
    assert jax.jit(build)(params | {"a.raw": -9.0}).c > 0


def test_dotted_keys_are_tied_whole_or_by_their_parts():
    files = {"a.csv": scalars(k=1), "b.csv": scalars(k=2)}
    assert built(files, {"*": "a.csv"})["b.csv"]["k"] == 1
    flat = scalars(**{"in.w": 1, "out.w": 2})
    assert built(flat, {"out": "in"})["out.w"] == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda u: jax.vmap(f)(jnp.array([0.0, u])),
    ],
)
@pytest.mark.parametrize(
    "option",
    [{}, {"bounds": {"fraction": None}, "transform": {"fraction": POSITIVE}}],
)
def test_a_function_that_leaves_the_bounds_is_refused(wrap, option):
    tie = {"fraction": lambda d: 1.5 - d.amplitude}
    _, build = jarp.parameters(models.Decay(), tie=tie, **option)
    run = wrap(lambda u: build({"amplitude.raw": u}).fraction ** 2)
    assert np.isfinite(run(0.0)).all()
    with pytest.raises((ValueError, RuntimeError), match="tied value fraction is"):
        jax.block_until_ready(run(1.0))


def test_an_option_sets_the_bounds_that_a_function_must_keep():
    tie = {"fraction": lambda d: d.amplitude / 2}
    _, build = jarp.parameters(models.Decay(), tie=tie, bounds={"fraction": None})
    assert build({"amplitude.raw": 1.0}).fraction == pytest.approx(np.e / 2)
    with pytest.raises(ValueError, match=r"tied value b is 10\.0.*outside"):
        built(scalars(a=1, b=1), {"b": lambda m: 10 * m["a"]}, bounds={"*": (0, 2)})


@pytest.mark.parametrize(
    ("tie", "message"),
    [
        ({"a": "v"}, r"a is tied to 'v', which gives .*\(2,\).*its shape is \(\)"),
        ({"v": lambda m: m["a"]}, r"v is tied to .* shape is \(2,\)\. Tie it with"),
        ({"n": "a"}, "n is tied to 'a'.* but it is int32"),
        ({"a": "w"}, r"the pattern 'w' matches nothing"),
        ({"a": "rate"}, "a is tied to 'rate', which has no array"),
        ({"a": lambda m: None}, "a is tied to .* has no array"),
        ({"a": lambda m: m["w"]}, "That is the tie of 'a'"),
        ({"a": "a"}, "'a' reaches no array but its own source"),
        ({"rate": "a"}, "'rate' reaches no array"),
        ({"v[1]": "a"}, "Only select= and exclude= take entries"),
        ({"a": 1.0}, "tie 'a' to one path, or to a function"),
        ({"a": "*"}, "tie 'a' to one path"),
    ],
)
def test_bad_ties(tie, message):
    tree = {"a": jnp.ones(()), "v": jnp.ones(2), "n": jnp.array(1), "rate": 0.5}
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        jarp.parameters(tree, tie=tie)
