"""One language for choosing parts: patterns, classes and predicates, everywhere."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import python_calls

import jarp_eqx as jarp
from jarp_eqx.tree import find, label, mask

KEY, ONE = jax.random.key(0), jnp.ones(())


class Adapter(eqx.Module):
    weight: jax.Array


class Wide(eqx.nn.Linear):
    pass


NET = {
    "first": eqx.nn.Linear(2, 2, key=KEY),
    "norm": eqx.nn.LayerNorm(2),
    "drop": eqx.nn.Dropout(0.5),
    "last": Wide(2, 1, key=KEY),
    "adapter": Adapter(jnp.ones(3)),
}


def chosen(flags):
    pairs = jax.tree.leaves_with_path(flags)
    return [jax.tree_util.keystr(k, simple=True, separator=".") for k, x in pairs if x]


def test_labels_by_class_and_the_later_rule_wins():
    rules = {"**": "decay", eqx.nn.LayerNorm: "none", "**.bias": "none"}
    assert find(label(NET, rules), ["*.weight", "*.bias"]) == {
        "adapter.weight": "decay",
        "first.weight": "decay",
        "first.bias": "none",
        "last.weight": "decay",
        "last.bias": "none",
        "norm.weight": "none",
        "norm.bias": "none",
    }


def test_a_class_matches_its_subclasses_and_the_root():
    assert find(NET, eqx.nn.Linear) == {"first": NET["first"], "last": NET["last"]}
    assert list(find(NET, {eqx.nn.Linear: True, Wide: False})) == ["first"]
    assert list(find(NET["last"], Wide)) == [""]


def test_a_predicate_is_about_arrays():
    def is_matrix(x):
        return x.ndim > 1

    matrices = ["first.weight", "last.weight"]
    assert chosen(mask(NET, is_matrix)) == list(find(NET, is_matrix)) == matrices
    assert list(jarp.parameters(NET, select=is_matrix)[0]) == matrices
    assert list(jarp.ravel(NET, select=is_matrix)[1].slices) == matrices


def test_a_class_is_never_called_as_a_predicate():
    assert list(jarp.parameters(NET, select=Adapter)[0]) == ["adapter.weight"]


@pytest.mark.parametrize(
    "use",
    [
        lambda rule: jarp.parameters(NET, exclude=rule),
        lambda rule: jarp.ravel(NET, select=rule),
        lambda rule: find(NET, ["first", rule]),
        lambda rule: mask(NET, exclude=rule),
        lambda rule: label(NET, {rule: 1}),
    ],
)
def test_a_rule_that_matches_nothing_is_refused(use):
    with pytest.raises(ValueError, match=r"sees only leaves.*pass the class"):
        use(lambda x: isinstance(x, eqx.nn.LayerNorm))
    with pytest.raises(ValueError, match="the class Conv matches nothing"):
        use(eqx.nn.Conv)


def test_a_list_is_a_union_and_a_nested_dict_is_for_what_is_below_its_key():
    assert chosen(mask(NET, [Adapter, "norm.bias", lambda x: x.shape == (1,)])) == [
        "adapter.weight",
        "last.bias",
        "norm.bias",
    ]
    nested = {eqx.nn.Linear: {"*": True, "bias": False}, "norm": {"bias": True}}
    assert chosen(mask(NET, nested)) == ["first.weight", "last.weight", "norm.bias"]
    assert label(NET, {(Wide, Adapter): {"weight": 1}})["adapter"].weight == 1
    with pytest.raises(ValueError, match="the pattern 'bias' in Adapter matches noth"):
        mask(NET, {Adapter: {"bias": True}})


def test_a_key_is_not_the_start_of_its_neighbour():
    tree = {"pH7": ONE, "pH7.5": ONE, "pH8": ONE}
    assert list(jarp.parameters(tree, exclude="pH7")[0]) == ["pH7.5", "pH8"]
    assert list(jarp.parameters(tree, exclude="pH7.5")[0]) == ["pH7", "pH8"]


@pytest.mark.parametrize("keys", [(0.5, 1, 2), ("pH7.5", "1", "pH8")])
def test_a_star_matches_a_whole_key(keys):
    tree = {key: {"k": ONE} for key in keys}
    assert len(find(tree, "*.k")) == 3


def test_a_number_as_a_key_has_no_parts():
    tree = {0.5: {"k": ONE}, 1: {"k": ONE}}
    assert chosen(mask(tree, {0.5: True})) == chosen(mask(tree, "0.5")) == ["0.5.k"]
    with pytest.raises(ValueError, match="'0' matches nothing"):
        mask(tree, "0")


@pytest.mark.parametrize("rule", ["{}.*", "**.{}.w", "{}.w[0]"])
def test_a_rule_for_each_leaf_takes_linear_work(rule):
    def calls(count):
        tree = [{"w": jnp.ones(1)}] * count
        rules = [rule.format(i) for i in range(count)]
        return python_calls(lambda: mask(tree, rules))

    assert calls(400) < 11 * calls(40)


@pytest.mark.parametrize(
    "decayed",
    [
        lambda params: mask(params, "**.weight"),
        lambda params: mask(params, "first", exclude="**.bias"),
        lambda params: mask(params, lambda x: x.ndim > 1),
    ],
)
def test_a_mask_function_inside_optax_partition(decayed):
    params, _ = jarp.parameters({"first": NET["first"]})
    decay = optax.add_decayed_weights(1.0, mask=decayed)
    optimiser = optax.partition(
        {"matrices": decay, "others": decay},
        label(params, {"**": "others", "**.weight": "matrices"}),
    )
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates, _ = optimiser.update(zeros, optimiser.init(params), params)
    assert (updates["first.weight"] == params["first.weight"]).all()
    assert not updates["first.bias"].any()
