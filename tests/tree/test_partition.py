import collections
import functools
import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import Registered
from support import assert_same, counted

import jarp_eqx as jarp
from jarp_eqx.tree import combine, is_data, partition

Point = collections.namedtuple("Point", "x y")


class Backwards(collections.namedtuple("Backwards", "a b")):
    pass


jax.tree_util.register_pytree_node(
    Backwards, lambda t: ((t.b, t.a), None), lambda _, c: Backwards(c[1], c[0])
)

MLP = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
TREES = {
    "module": MLP,
    "optax": optax.adam(0.1).init(eqx.filter(MLP, eqx.is_array)),
    "marked": models.layer(gain=jnp.float32(2)),
    "registered": Registered([jnp.ones(1), "a"], 3),
    "namedtuple": Point(np.ones(1), 2.0),
    "own rule": Backwards(jnp.zeros(1), jnp.ones(2)),
    "ordered": collections.OrderedDict(z=jnp.ones(1), a=jnp.ones(2)),
    "default": collections.defaultdict(list, z=jnp.ones(1), a=jnp.ones(2)),
    "leaves for JAX": [collections.deque([1]), {1, 2}, jax.random.key(0)],
    "partial": jax.tree_util.Partial(jnp.add, jnp.ones(1)),
    "array": jnp.ones(2),
    "none": None,
}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_round_trip_in_jax_order(tree):
    arrays, static = partition(tree)
    expected = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]
    assert list(map(id, arrays)) == list(map(id, expected))
    assert jax.tree.leaves(static) == []
    assert hash(static) == hash(partition(tree)[1])
    assert static == partition(tree)[1]
    assert_same(combine(arrays, static), tree)


@pytest.mark.parametrize("name", ["module", "optax", "marked", "registered", "default"])
def test_static_half_pickles(name):
    arrays, static = partition(TREES[name])
    loaded = pickle.loads(pickle.dumps(static))
    assert loaded == static
    assert_same(combine(arrays, loaded), TREES[name])


trees = st.recursive(
    st.sampled_from([None, 1, 2.0, "a", np.float32(1), np.ones(2), jnp.ones(1)]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from("zyx"), inner)
        | st.builds(Point, inner, inner)
        | st.builds(Registered, inner, st.integers(0, 1))
    ),
    max_leaves=8,
)


@given(trees)
def test_combine_undoes_partition(tree):
    assert repr(combine(*partition(tree))) == repr(tree)


def test_optree_learns_our_types_in_a_private_namespace():
    partition(MLP)
    assert not optree.tree_is_leaf(MLP, namespace="jarp_eqx")
    assert optree.tree_is_leaf(MLP)


def test_both_halves_pass_through_plain_jit_and_keep_dict_order():
    body = counted(lambda arrays, static: partition(combine(arrays, static)))
    f = jax.jit(body)
    for keys in ["za", "za", "az"]:
        tree = dict.fromkeys(keys, jnp.ones(1)) | {"m": "meta"}
        assert list(combine(*f(*partition(tree)))) == [*keys, "m"]
    assert len(body.calls) == 2


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: {v: None}, lambda v: Registered(None, v)]
)
def test_static_halves_follow_the_meaning_of_same(wrap):
    assert len({partition(wrap(value))[1] for value in (1, 1.0, True, 0.0, -0.0)}) == 5


def test_a_later_change_to_the_tree_does_not_reach_the_static_half():
    tree = [{1}]
    halves = partition(tree)
    tree[0].add(2)
    assert combine(*halves) == [{1}]


def test_combine_refuses_the_wrong_arguments():
    arrays, static = partition([jnp.ones(1)])
    with pytest.raises(ValueError, match="expected 1 arrays, got 2"):
        combine(arrays * 2, static)
    with pytest.raises(TypeError, match="in their order"):
        combine(static, arrays)


def cyclic():
    tree = {"list": []}
    tree["list"].append(Registered(tree, 0))
    return tree


def cyclic_module():
    module = models.Plain(either=[])
    module.either.append(module)
    return module


def module_in_itself():
    module = models.Plain()
    vars(module)["either"] = module
    return module


def deep():
    tree = 0
    for _ in range(100_000):
        tree = [tree]
    return tree


@pytest.mark.parametrize("make", [cyclic, cyclic_module, module_in_itself, deep])
@pytest.mark.parametrize(
    "use",
    [
        partition,
        is_data,
        jarp.ravel,
        jarp.tree.describe,
        jarp.filter_jit(lambda tree: 0),
        lambda tree: jarp.tree.diff(tree, tree),
        lambda tree: jarp.tree.where(True, tree, tree),
        lambda tree: jarp.lax.fori_loop(0, 1, lambda i, c: c, tree),
        lambda tree: jarp.replace(models.Plain(), x=tree),
        lambda tree: jarp.replace(models.Plain(), meta=tree),
        lambda tree: jarp.replace(models.Plain(), either=tree),
    ],
)
def test_a_cyclic_or_very_deep_tree_is_an_error_that_does_no_harm(make, use):
    with pytest.raises(RecursionError, match="contains itself"):
        use(make())
    assert is_data(functools.reduce(lambda inner, _: [inner], range(500), None))


def test_an_unhashable_leaf_that_changes_is_not_stale_under_jit():
    f, config = jax.jit(lambda a, s: combine(a, s).k), types.SimpleNamespace()
    for config.k in (1, 2):
        assert f(*partition(config)) == config.k


@pytest.mark.parametrize(
    "value",
    [
        jnp.ones(1),
        np.ones(1),
        np.int8(1),
        jax.ShapeDtypeStruct((), "f4"),
        None,
        [],
        MLP,
    ],
)
def test_data(value):
    assert is_data(value)


@pytest.mark.parametrize("value", [1, 1.0, "a", jnp.sin, (1, None), {1: 1, "a": 2}])
def test_metadata(value):
    assert not is_data(value)
