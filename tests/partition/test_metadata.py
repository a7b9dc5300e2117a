import collections
import copy
import dataclasses

import jax.numpy as jnp
import models
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jarp_eqx as jarp
from jarp_eqx._partition._metadata import detach, fingerprint, same


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


WRAPPERS = [
    lambda v: v,
    lambda v: (v,),
    lambda v: [[v]],
    lambda v: {"k": v},
    lambda v: {v: "k"},
    lambda v: {v},
    lambda v: frozenset([v]),
    lambda v: slice(v),
    Frozen,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_type_and_sign_count_and_nan_is_nan(wrap):
    values = [1, 1.0, True, 1 + 0j, 0, 0.0, -0.0, False, complex(0, -0.0), 0j, "1"]
    assert len({fingerprint(wrap(value)) for value in values}) == len(values)
    assert same(wrap(float("nan")), wrap(float("nan")))


def test_containers_of_different_type_or_order_differ():
    assert not same([1], (1,))
    assert not same({"a": 1, "b": 2}, {"b": 2, "a": 1})
    assert same({1, 9}, {9, 1})


metadata = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.floats() | st.text(max_size=1),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=1), inner, max_size=2)
        | st.builds(Frozen, inner)
    ),
    max_leaves=4,
)


@given(metadata, metadata)
def test_same_agrees_with_repr(a, b):
    assert same(a, b) == (repr(a) == repr(b))
    assert same(a, copy.deepcopy(a))
    assert same(a, detach(a))


def test_detach_copies_what_can_change_and_nothing_else():
    token, fixed = object(), (1, "a")
    value = Frozen([token, fixed])
    copied = detach(value)
    value.value.append(0)
    assert copied.value == [token, fixed]
    assert detach(fixed) is fixed


def test_all_that_code_can_see_counts():
    @jarp.frozen_static
    class Uncompared:
        k: int = jarp.static(compare=False)

    assert not same(Uncompared(1), Uncompared(2))
    assert not same(collections.defaultdict(int), collections.defaultdict(list))


def test_a_dict_that_reads_attributes_as_keys():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    assert same(Settings(k=1), Settings(k=1))
    assert not same(Settings(k=1), Settings(k=1.0))


class Tagged(list):
    def __init__(self, items, unit):
        super().__init__(items)
        self.unit = unit

    def __eq__(self, other):
        return list(self) == list(other) and self.unit == other.unit


def test_a_container_with_its_own_equality_is_never_compared_more_coarsely():
    assert same(Tagged([1], "m"), Tagged([1], "m"))
    assert not same(Tagged([1], "m"), Tagged([1], "km"))
    assert not same(Tagged([1], "m"), Tagged([1.0], "m"))
    tagged = Tagged([1], "m")
    before = fingerprint(tagged)
    tagged.unit = "km"
    assert fingerprint(tagged) != before


class ByKey(dict):
    __getattr__ = dict.__getitem__


class Itself(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@dataclasses.dataclass(slots=True)
class Slotted:
    k: list


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (ByKey, lambda v: v.k),
        (Itself, lambda v: v.k),
        (Slotted, lambda v: v.k),
        (collections.namedtuple("Named", "k"), lambda v: v.k),
        (collections.OrderedDict, lambda v: v["k"]),
        (lambda k: collections.defaultdict(int, k=k), lambda v: v["k"]),
        (lambda k: Tagged([k], "m"), lambda v: v[0]),
        (lambda k: slice(k), lambda v: v.stop),
    ],
)
def test_every_kind_of_container_is_copied_and_can_be_static(make, read):
    value = make(k=[1])
    copied = detach(value)
    assert same(copied, value)
    read(value).append(2)
    assert read(copied) == [1]
    length = jarp.filter_jit(lambda plain: jnp.array(len(read(plain.meta))))
    plain = models.Plain(meta=value)
    assert length(plain) == 2
    read(plain.meta).append(3)
    assert length(plain) == 3
