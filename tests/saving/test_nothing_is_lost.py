"""`state_dict` saves a value, compares it, or refuses it: in a module or outside."""

import collections
import dataclasses
import enum
import functools
import logging
import pathlib
import random
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import jarp_eqx as jarp
from jarp_eqx import load_state_dict, state_dict

W = jnp.ones(1)
Phase = enum.Enum("Phase", ["WARM", "MAIN"])


class Run(eqx.Module):
    w: jax.Array
    x: object


class Fields(eqx.Module):
    w: jax.Array = jarp.array(default=1.0)
    auto: object = jarp.auto(default=None)
    static: object = jarp.static(default=None)
    hidden: object = eqx.field(default=None, repr=False)


ANYWHERE = pytest.mark.parametrize(
    "hold", [lambda x: {"w": W, "x": x}, lambda x: Run(W, x)], ids=["dict", "module"]
)


class EarlyStopping:
    def __init__(self, best, patience):
        self.best, self.patience = best, patience

    def __call__(self, loss):
        self.best = min(self.best, loss)


@dataclasses.dataclass
class Best:
    loss: float


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    extra: object = dataclasses.field(default=None, compare=False)


class Slotted:
    __slots__ = ("itself",)

    def __init__(self):
        self.itself = self


class Swish:
    def __call__(self, x):
        return jax.nn.swish(x)


@ANYWHERE
@pytest.mark.parametrize(
    "value",
    [
        np.random.default_rng(2),
        random.Random(2),
        collections.deque([W]),
        collections.Counter("ab"),
        {1, 2},
        EarlyStopping(1.0, 3),
        Best(1.0),
        Frozen([W]),
        Frozen(1, extra=W),
        Slotted(),
        types.SimpleNamespace(params=W),
        threading.Lock(),
        b"bytes",
        pathlib.Path("runs"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_on_saving(hold, value):
    tree = hold(value)
    with pytest.raises(TypeError, match=rf"x would .*{type(value).__name__}.*exclude="):
        state_dict(tree)
    assert list(state_dict(tree, exclude="x")) == ["w"]
    w, kept = jax.tree.leaves(load_state_dict(tree, {"w": 2 * W}))
    assert (w, kept is value) == (2, True)


@pytest.mark.parametrize("value", [random.Random(2), [random.Random(2)] * 300])
def test_only_a_static_field_may_hold_any_object(value):
    for name in ("auto", "hidden"):
        with pytest.raises(TypeError, match=rf"{name}\S* would not be saved"):
            state_dict(Fields(**{name: value}))
    with pytest.raises(TypeError, match="would not be saved"):
        state_dict(value)
    model = Fields(static=[value, logging.getLogger()])
    assert_same(load_state_dict(model, state_dict(model)), model)


@ANYWHERE
def test_functions_classes_and_dtypes_are_passed_over(hold):
    code = [
        *(jit(jnp.sin) for jit in (jax.jit, eqx.filter_jit, jarp.filter_jit)),
        *(jax.nn.relu, jnp.add, np.tanh, len, lambda x: x, "".join, Swish()),
        *(functools.partial(jax.nn.gelu, approximate=False), optax.adam(0.1)),
        *(jax.jit(functools.partial(jnp.sum, axis=0)), Frozen(jnp.sin)),
        *(Run, float, jnp.bfloat16, np.dtype("f4")),
    ]
    assert_same(load_state_dict(hold(code), state_dict(hold(code))), hold(code))


@ANYWHERE
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("stage2", "stage1"),
        ("stage2", None),
        ("stage2", 2),
        (None, "stage1"),
        (None, 128),
        (Phase.MAIN, Phase.WARM),
        (Frozen(1), Frozen(2)),
        ([2.0], [1.0, 1.0]),
        ([], [1.0]),
        (None, [1.0]),
        (["a", "b"], 2),
        ({"a": 2.0}, {"a": 1.0, "b": 1.0}),
        ({"length": 2.0}, {"width": 1.0}),
        ({"loss": (2.0,)}, {"loss": (1.0, 1.0)}),
    ],
)
def test_what_no_array_holds_is_compared(hold, saved, other):
    state = state_dict(hold(saved))
    assert_same(load_state_dict(hold(saved), state), hold(saved))
    with pytest.raises(ValueError, match=r"x\S*: the static value is"):
        load_state_dict(hold(other), state, strict=False)
    assert_same(load_state_dict(hold(other), state, exclude="x"), hold(other))


@pytest.mark.parametrize(("saved", "other"), [([2.0], [1.0, 1.0]), ("b", "a")])
def test_so_is_the_root(saved, other):
    with pytest.raises(ValueError, match="the static value is"):
        load_state_dict(other, state_dict(saved))


@pytest.mark.parametrize(
    ("saved", "other", "path"),
    [
        ({"w": W}, {"w": W, "step": 0}, "step"),
        ([W], [W, 1.0], "1"),
        (Fields(auto=[W]), Fields(auto=[W, 1.0]), "auto.1"),
        ([Fields(), eqx.nn.Identity()], [Fields(), eqx.nn.Dropout()], "1"),
        (Run("a", jnp.tanh), Run("a", 0.5), "x"),
    ],
)
def test_a_number_that_was_not_saved_is_missing(saved, other, path):
    state = state_dict({"w": W, "tree": saved})
    other = {"w": W, "tree": other}
    with pytest.raises(ValueError, match=rf"tree\.{path}\S*: missing"):
        load_state_dict(other, state)
    with pytest.warns(UserWarning, match=rf"tree\.{path}\S*: missing"):
        assert_same(load_state_dict(other, state, strict=False), other)
    assert_same(load_state_dict(other, state, exclude=f"tree.{path}"), other)


def test_a_record_speaks_only_for_the_keys_with_its_prefix():
    ours = {f"a.{key}": x for key, x in state_dict(Fields()).items()}
    like = {"a": Fields(), "b": Run(W, eqx.nn.Dropout(0.5))}
    assert_same(load_state_dict(like, ours | {"b.w": W}), like)


def test_only_a_misfit_in_an_optimisers_state_points_to_its_migration():
    def run(phase, w):
        return {"phase": phase, "optim": optax.adam(0.1).init(w)}

    for other, is_named in [(run("b", W), False), (run("a", jnp.ones(2)), True)]:
        with pytest.raises(ValueError, match="does not fit") as error:
            load_state_dict(other, state_dict(run("a", W)))
        assert ("0.2.0" in str(error.value)) == is_named


def test_a_key_that_only_one_dict_has_can_be_excluded():
    short, long = {"a": 1}, {"a": 2, "b": 3}
    assert load_state_dict(long, state_dict(short), exclude="b") == {"a": 1, "b": 3}
    assert load_state_dict(short, state_dict(long), exclude="b") == {"a": 2}
    assert load_state_dict(short, state_dict(long, exclude="b")) == {"a": 2}


def test_a_filtered_model_loads_into_one_that_is_filtered_alike():
    model = Run(W, eqx.nn.Dropout(0.5))
    arrays = eqx.filter(model, eqx.is_array)
    with pytest.raises(ValueError, match=r"x\.p: .*filter this tree"):
        load_state_dict(model, state_dict(arrays))
    assert_same(load_state_dict(arrays, state_dict(arrays)), arrays)
    assert_same(load_state_dict(model, state_dict(arrays), exclude="__static__"), model)


LEAVES = st.sampled_from([None, 1, 2, 0.5, True, "a", "b", *Phase])
KEYS = st.sampled_from(["a", "length"])
LISTS = st.recursive(LEAVES, lambda x: st.lists(x, max_size=2), max_leaves=3)
DICTS = st.recursive(LEAVES, lambda x: st.dictionaries(KEYS, x), max_leaves=3)


@ANYWHERE
@given(pair=st.tuples(LISTS, LISTS) | st.tuples(DICTS, DICTS))
def test_loading_gives_what_was_saved_or_an_error(hold, pair):
    saved, other = pair
    state = state_dict(hold(saved))
    assert_same(load_state_dict(hold(saved), state), hold(saved))
    try:
        loaded = load_state_dict(hold(other), state)
    except ValueError:
        return
    assert_same(loaded, hold(saved))


def test_the_state_of_pythons_generator_comes_back():
    rng, resumed = random.Random(2), random.Random()
    resumed.setstate(load_state_dict(resumed.getstate(), state_dict(rng.getstate())))
    assert resumed.random() == rng.random()


def test_the_entries_of_a_state_need_paths():
    def norm():
        return eqx.nn.BatchNorm(2, "batch", mode="batch")

    tree = {"w": W, "stats": eqx.nn.State(Run(norm(), norm()))}
    with pytest.raises(ValueError, match=r"stats .*make_with_state"):
        state_dict(tree)
    assert list(state_dict(tree, exclude="stats")) == ["w"]
    assert state_dict(eqx.nn.State(W)) == {}
    model, stats = eqx.nn.make_with_state(Run)(norm(), norm())
    assert_same(load_state_dict([model, stats], state_dict([model, stats]))[1], stats)
