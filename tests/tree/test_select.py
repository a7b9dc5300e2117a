import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

from jarp_eqx.tree import select, where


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
