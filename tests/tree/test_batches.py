import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, compilations

import jarp_eqx as jarp
from jarp_eqx.tree import select, stack, take, unstack, where


def member(i, name="m"):
    x = np.full((3, 2), i, "f4")
    return {"z": models.Mesh(x, [i]), "name": name, "key": KEYS[i % 2]}


KEYS = list(jax.random.split(jax.random.key(0)))

BATCH = stack(member(i) for i in range(3))


@pytest.mark.parametrize("count", [1, 32, 33, 70])
def test_stack_agrees_with_numpy_and_unstack_undoes_it(count):
    members = [member(i) for i in range(count)]
    batch = stack(members)
    assert_same(batch["z"].x, np.stack([m["z"].x for m in members]))
    assert (list(batch), batch["name"]) == (["z", "name", "key"], "m")
    assert_same(unstack(batch), members)


def test_a_thousand_members_compile_a_few_small_programs():
    members = [models.Plain(x) for x in jax.device_put(list(np.ones((1000, 7), "i2")))]
    with compilations() as seen:
        assert len(unstack(stack(members))) == 1000
    assert len(seen) <= 4
    jaxpr = jax.make_jaxpr(lambda ms: unstack(stack(ms)))(members)
    assert max(len(e.invars) + len(e.outvars) for e in jaxpr.eqns) < 40


def test_stacked_layers_go_straight_into_scan():
    layers = [eqx.nn.MLP(2, 2, 3, 1, key=key) for key in KEYS]
    x = jnp.ones(2)
    y, _ = jarp.lax.scan(lambda x, layer: (layer(x), None), x, stack(layers))
    assert_same(y, layers[1](layers[0](x)), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stack([member(0), member(1, "km")]), "name: metadata differs"),
        (lambda: stack([models.Plain(meta=1), models.Plain(meta=1.0)]), "meta: meta"),
        (lambda: stack([{"a": jnp.ones(1)}, {"a": jnp.ones(2)}]), r"At a: .*member 1"),
        (lambda: stack([]), "at least one"),
        (
            lambda: unstack({"a": jnp.ones(1), "b": jnp.ones(2)}),
            r"a is .*b is float32\[2",
        ),
        (lambda: take({"a": jnp.ones(())}, 0), r"a is float32\[\]"),
        (lambda: unstack("m"), "needs an array"),
        (
            lambda: where(jnp.ones(3, bool), [KEYS[0]], [KEYS[0]], axis=0),
            "At 0: .*axis 0",
        ),
    ],
)
def test_errors_name_the_path(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(
    st.integers(-5, 4)
    | st.slices(3)
    | st.lists(st.integers(-4, 3), max_size=2)
    | st.lists(st.booleans(), min_size=2, max_size=3).map(np.array)
    | st.integers(-4, 3).map(jnp.array)
)
def test_take_agrees_with_numpy(index):
    try:
        expected = np.asarray(BATCH["z"].x)[index]
    except IndexError:
        with pytest.raises(IndexError, match="batch of 3"):
            take(BATCH, index)
    else:
        assert_same(take(BATCH, index)["z"].x, expected)
        assert_same(take([np.asarray(BATCH["z"].x)], index), [expected])


def test_take_with_a_traced_index_and_a_bad_one():
    assert_same(jarp.filter_jit(take)(BATCH, jnp.array(2)), member(2))
    assert jax.jit(lambda i: take([np.arange(3)], i))(1) == [1]
    for index in (1.0, (0, 1), True):
        with pytest.raises(TypeError, match="take needs an int"):
            take(BATCH, index)


def test_stack_refuses_one_tree():
    with pytest.raises(TypeError, match="a list of trees"):
        stack({"a": jnp.ones(2)})


def test_where_aligns_with_an_axis_only_if_asked():
    ones, zeros, cond = [jnp.ones((3, 3))], [jnp.zeros((3, 3))], jnp.arange(3) == 0
    assert where(cond, ones, zeros, axis=0)[0].sum(1).tolist() == [3, 0, 0]
    assert where(cond, ones, zeros, axis=-1)[0].sum(0).tolist() == [3, 0, 0]
    with jax.numpy_rank_promotion("allow"):
        assert where(cond, ones, zeros)[0].sum(0).tolist() == [3, 0, 0]
    other = take(BATCH, slice(None, None, -1))
    assert_same(
        unstack(where(cond, BATCH, other, axis=0)), [member(i) for i in (0, 1, 0)]
    )


class Status(eqx.Enumeration):
    ok = "ok"
    slow = "slow"
    failed = "failed"


@given(
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=3)
)
def test_select_agrees_with_numpy(conds):
    conds = list(map(np.array, conds))
    values = [np.full(3, i, np.int32) for i in range(len(conds) + 1)]
    trees = [{"v": value, "unit": "m"} for value in values]
    expected = np.select(conds, values[:-1], values[-1])
    assert_same(select(conds, trees[:-1], trees[-1]), {"v": expected, "unit": "m"})


def test_where_on_modules_and_keys_under_jit():
    a = models.Plain(1.0, either=jax.random.key(0))
    b = models.Plain(2.0, either=jax.random.key(1))
    assert_same(jax.jit(where)(True, a, b), a)
    assert_same(jax.jit(where)(False, a, b), b)


def test_enumeration_members():
    classify = jax.jit(
        lambda x: select([x < 1, x < 2], [Status.ok, Status.slow], Status.failed)
    )
    assert [Status[classify(x)] for x in (0, 1, 2)] == ["ok", "slow", "failed"]
    assert where(False, Status.ok, Status.slow) == Status.slow


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ({"a": ["m"]}, {"a": ["s"]}, r"a\.0: metadata differs, 'm' vs 's'"),
        ({"k": 1}, {"k": 1.0}, "k: metadata differs, 1 vs 1.0"),
        (models.Plain(meta=1), models.Plain(meta=2), "meta: metadata differs"),
        ({"a": [1]}, {"a": [1, 2]}, "a: structure differs"),
        ({"a": jnp.ones(1)}, {"a": "m"}, "a: metadata differs"),
    ],
)
def test_differences_are_errors_with_their_path(x, y, message):
    with pytest.raises(ValueError, match=message):
        where(True, x, y)


def test_shapes_that_do_not_broadcast_get_their_path():
    with pytest.raises(ValueError, match=r"At w: "):
        where(True, {"w": jnp.ones(2)}, {"w": jnp.ones(3)})


def test_select_needs_a_choice_for_each_condition():
    with pytest.raises(ValueError, match="2 conditions and 1 choices"):
        select([True, False], [1], 1)


def test_dict_order_is_kept_and_numpy_integers_are_not_wrapped():
    tree = {"z": np.array(1), "a": "m"}
    assert list(where(True, tree, tree)) == ["z", "a"]
    with pytest.raises(ValueError, match=r"At z: .*does not fit int32"):
        where(True, tree | {"z": np.array(2**40)}, tree)


def test_select_chooses_between_the_members_of_a_square_batch():
    a, b, c = ({"x": jnp.full((2, 2), value)} for value in (1.0, 2.0, 3.0))
    first, both = jnp.array([True, False]), jnp.array([True, True])
    chosen = jarp.tree.select([first, both], [a, b], c, axis=0)
    assert chosen["x"].tolist() == [[1, 1], [2, 2]]
    assert_same(chosen, jarp.tree.where(first, a, b, axis=0))
