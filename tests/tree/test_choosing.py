import collections
import fnmatch

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Registered
from support import assert_same

import jarp_eqx as jarp
from jarp_eqx.tree import find, mask

NET = models.net()
Pair = collections.namedtuple("Pair", "left right")


def true_paths(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(k, simple=True, separator=".") for k, v in pairs if v]


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("**.bias", "blocks.0.attn.bias blocks.1.attn.bias head.bias"),
        ("*.bias", "head.bias"),
        ("**.head.**.bias", "head.bias"),
        ("blocks.*", "blocks.0 blocks.1"),
        ("blocks.1.g*n", "blocks.1.gain"),
        ("blocks.*.heads", "blocks.0.heads blocks.1.heads"),
        ("blocks.0.drop.p", "blocks.0.drop.p"),
        ("config.axes.0", "config.axes.0"),
        (["steps", "head.weight"], "head.weight steps"),
    ],
)
def test_find_gives_the_matches_in_tree_order(pattern, paths):
    assert list(find(NET, pattern)) == paths.split()


def test_find_gives_the_very_values_in_every_kind_of_node():
    x = jnp.ones(1)
    tree = {"z": Pair(x, [Registered({3: x}, "a")]), "a.b": x, "net": NET}
    assert find(tree, "z.right.0.meta") == {"z.right.0.meta": "a"}
    for path in ("z.left", "z.right.0.data.3", "a.b"):
        assert find(tree, path)[path] is x
    assert list(find(tree, "a")) == ["a.b"]
    assert find(tree, "net.head")["net.head"] is NET.head


def test_paths_are_those_of_describe_and_slices():
    everything = find(NET, "**")
    assert set(jarp.ravel(NET)[1].slices) <= set(everything)
    assert {row[0] for row in jarp.tree.describe(NET).rows} <= set(everything)


def matches(pattern, path):
    """The definition, by recursion on the segments."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[i:]) for i in range(len(path) + 1))
    return (
        bool(path)
        and fnmatch.fnmatchcase(path[0], pattern[0])
        and matches(pattern[1:], path[1:])
    )


@settings(max_examples=150)
@given(
    st.recursive(
        st.just(np.ones(1)),
        lambda inner: st.dictionaries(
            st.sampled_from(["a", "b", "ab"]), inner, min_size=1
        ),
        max_leaves=6,
    ),
    st.lists(
        st.sampled_from(["a", "b", "*", "**", "a*", "*b"]), min_size=1, max_size=3
    ),
)
def test_a_pattern_covers_what_the_definition_says(tree, pattern):
    expected = [
        path
        for path in true_paths(tree)
        for segments in [path.split(".") if path else []]
        if any(matches(pattern, segments[:n]) for n in range(len(segments) + 1))
    ]
    if expected:
        assert true_paths(mask(tree, ".".join(pattern))) == expected
    else:
        with pytest.raises(ValueError, match="matches nothing"):
            mask(tree, ".".join(pattern))


@pytest.mark.parametrize(
    "use",
    [
        lambda p: find(NET, ["head", p]),
        lambda p: mask(NET, p),
        lambda p: mask(NET, exclude=p),
        lambda p: jarp.replace(NET, {p: None}),
    ],
)
def test_a_typo_shows_the_nearest_paths(use):
    with pytest.raises(ValueError, match=r"'\*\*\.gian' matches nothing.*0\.gain"):
        use("**.gian")


def test_what_is_no_rule_is_refused():
    for use in (find, mask):
        with pytest.raises(TypeError, match="takes patterns"):
            use(NET, 3)
    with pytest.raises(ValueError, match="cannot choose some of its entries"):
        mask(NET, exclude="head.weight[0,1]")


def test_two_matches_with_one_path_are_refused():
    with pytest.raises(ValueError, match=r"the path 'a\.b'"):
        find({"a.b": 1, "a": {"b": 2}}, "a.b")


def test_the_default_mask_is_python_bools_at_inexact_arrays():
    tree = [NET, jnp.ones(1, "complex64"), jax.random.key(0), 1.0, "a", None]
    assert_same(mask(tree), jax.tree.map(eqx.is_inexact_array, tree))
    assert mask(np.ones(1, jnp.bfloat16)) is True


def test_patterns_and_exclusions():
    assert true_paths(mask(NET, "**.ga*")) == ["blocks.0.gain", "blocks.1.gain"]
    chosen = mask(NET, select=["blocks.1", "head"], exclude="**.bias")
    assert true_paths(chosen) == [
        "blocks.1.attn.weight",
        "blocks.1.gain",
        "head.weight",
    ]
    assert true_paths(
        jax.tree.map(eqx.is_array, eqx.filter(NET, chosen))
    ) == true_paths(chosen)
    assert_same(eqx.combine(*eqx.partition(NET, chosen)), NET)


def test_optax_decays_only_what_the_mask_names():
    params = eqx.filter(NET, mask(NET))
    decay = optax.add_decayed_weights(1.0, mask=lambda p: mask(p, "**.weight"))
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates, _ = decay.update(zeros, decay.init(params), params)
    assert_same(updates.head.weight, NET.head.weight)
    assert not updates.head.bias.any()


class TestLabel:
    def test_each_array_gets_the_last_pattern_and_metadata_stays(self):
        tree = {"z": models.Decay(), "a": [jnp.arange(2), "m", 0.5, np.ones(1)]}
        labels = jarp.tree.label(tree, {"z": "slow", "**.fraction": "fast", "a.0": 7})
        assert list(labels) == ["z", "a"]
        assert jax.tree.leaves(labels["z"]) == ["slow", "fast", "slow"]
        assert labels["a"] == [7, "m", 0.5, None]

    def test_abstract_arrays_and_an_optimiser_state_take_partition_specs(self):
        params = {"head.weight": jnp.ones((8, 2)), "head.bias": jnp.ones(2)}
        both = jax.eval_shape(lambda: (params, optax.adam(0.1).init(params)))
        specs = jarp.tree.label(both, {"**": jax.P(), "**.weight": jax.P("i")})
        expected = {"head.weight": jax.P("i"), "head.bias": jax.P()}
        assert specs[0] == specs[1][0].mu == expected
        assert specs[1][0].count == jax.P()

    def test_optax_partition_on_a_marked_model(self):
        model = models.net()
        trained = eqx.filter(model, mask(model))
        optimiser = optax.partition(
            {"slow": optax.set_to_zero(), "fast": optax.sgd(1.0)},
            jarp.tree.label(trained, {"**": "slow", "head": "fast"}),
        )
        updates, _ = optimiser.update(trained, optimiser.init(trained))
        assert_same(updates.head.weight, -model.head.weight)
        assert not updates.blocks[0].gain.any()

    def test_bad_input(self):
        with pytest.raises(ValueError, match=r"label: .*nearest paths are 'head'"):
            jarp.tree.label(models.net(), {"haed": 1})
        with pytest.raises(TypeError, match="label takes values by pattern"):
            jarp.tree.label(models.net(), "head")

    def test_replace_points_to_label(self):
        with pytest.raises(TypeError, match=r"Block\.gain.*jarp\.tree\.label"):
            jarp.replace(models.net(), {"**.gain": "slow"})


@pytest.mark.parametrize("pattern", ["*", "head", "**.bias", "head.*", "*.w*", "b"])
def test_a_dotted_key_counts_as_its_parts(pattern):
    one = jnp.ones(())
    nested = {"b": one, "head": {"bias": one, "weight": one}}
    flat = {"b": one, "head.bias": one, "head.weight": one}
    expected = jax.tree.leaves(mask(nested, pattern))
    assert list(mask(flat, pattern).values()) == expected
    assert [key in find(flat, pattern) for key in flat] == expected
    assert list(map(bool, jarp.tree.label(flat, {pattern: 1}).values())) == expected
    assert [x is None for x in jarp.replace(flat, {pattern: None}).values()] == expected


def test_replace_reaches_a_dotted_key():
    assert jarp.replace({"a.w": 1, "b": 2}, {"*": 0}) == {"a.w": 0, "b": 0}
    tree = {"loss": 1, "loss.ema": 2}
    assert jarp.replace(tree, {"loss": 0}) == {"loss": 0, "loss.ema": 2}
    assert jarp.replace(tree, {"*": 0}) == {"loss": 0, "loss.ema": 0}
