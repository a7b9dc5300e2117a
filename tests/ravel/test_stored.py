"""A `Structure` stays exact, whatever happens to the trees around it."""

import pickle

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from support import assert_same

import jarp_eqx as jarp

BIG = 2**40 + 1


def tree():
    return {
        "model": models.Decay(offset=3.0),
        "key": jax.random.key(1),
        "weak": jnp.sin(0),
    }


@pytest.mark.parametrize(
    "unravel",
    [
        lambda s, x: s.unravel(x),
        lambda s, x: jax.jit(s.unravel)(x),
        lambda s, x: jax.jit(lambda s, x: s.unravel(x))(s, x),
        lambda s, x: jax.vjp(s.unravel, x)[0],
        lambda s, x: jax.checkpoint(s.unravel)(x),
    ],
)
def test_donating_a_tree_deletes_nothing_of_the_structure(unravel):
    original = tree()
    flat, structure = jarp.ravel(original, select="model")
    consume = jarp.filter_jit(lambda t: jax.tree.map(jnp.flip, t), donate="all")
    for donated in (original, unravel(structure, flat)):
        consume(donated)
        assert donated["model"].offset.is_deleted()
    assert_same(structure.unravel(flat), tree())
    assert structure.unravel(flat)["weak"].weak_type


def test_donating_the_bounds_does_no_harm_either():
    structure = jarp.ravel(models.Decay())[1]
    jax.jit(jnp.negative, donate_argnums=0)(structure.upper)
    assert structure.upper.tolist() == [np.inf, 1]


def outcome(call):
    try:
        return int(np.asarray(call()))
    except ValueError as error:
        return "n" if str(error).startswith("n: ") and "64-bit" in str(error) else error


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("value", [BIG, 5])
def test_a_64_bit_structure_used_without_those_types(value, pickled, xp):
    with jax.enable_x64():
        wide = {"n": xp.array(value, "int64"), "x": xp.ones((), "float64")}
        flat, whole = jarp.ravel(wide)
        x, part = jarp.ravel(wide, select="x")
        stored = pickle.dumps((whole, part))
    if pickled:
        whole, part = pickle.loads(stored)
    calls = [
        lambda: whole.unravel(flat)["n"],
        lambda: whole.unravel(np.asarray(flat))["n"],
        lambda: whole.ravel(wide)[0],
        lambda: jarp.ravel(wide)[0][0],
        lambda: part.unravel(x)["n"],
        lambda: jax.jit(lambda s: s)(part).unravel(x)["n"],
    ]
    assert {outcome(call) for call in calls} <= ({5} if value == 5 else {BIG, "n"})
    if value == BIG and not pickled:
        assert outcome(lambda: jax.jit(part.unravel)(np.ones(1, "f4"))["n"]) == "n"


def test_the_other_entries_of_a_64_bit_array_are_not_wrapped():
    with jax.enable_x64():
        tree = {"n": jnp.array([BIG, 7])}
        _, structure = jarp.ravel(tree, select={"n": np.array([False, True])})
    assert outcome(lambda: structure.unravel([7])["n"][0]) == "n"


MASKED = np.ma.array([1.0, 999.0], mask=[0, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: jarp.ravel(MASKED),
        lambda: jarp.ravel({"m": MASKED, "x": jnp.ones(1)}, select="x"),
        lambda: jarp.ravel(jnp.ones(2))[1].unravel(MASKED),
        lambda: jarp.ravel(jnp.ones(2))[1].ravel(MASKED),
        lambda: jarp.ravel([jnp.ones(2)])[1].ravel([MASKED]),
        lambda: jarp.ravel(jnp.ones(2))[1].broadcast(MASKED),
        lambda: jarp.ravel(jnp.ones(2))[1].constrain(MASKED),
        lambda: models.Plain(MASKED),
        lambda: jarp.ravel(jnp.ones(2), bounds={"**": (MASKED, None)}),
        lambda: jarp.load_state_dict([jnp.ones(2)], {"0": MASKED}),
    ],
)
def test_a_masked_array_is_refused(call):
    with pytest.raises(ValueError, match="masked array would lose its mask"):
        call()
