import collections
import sys
import typing
from collections import abc
from typing import Annotated, Any, Literal, NewType, TypeVar, TypeVarTuple, Unpack

import jax.numpy as jnp
import numpy as np
import pytest
from beartype import BeartypeConf
from beartype.door import is_bearable
from beartype.vale import Is
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Array, Float, Int, PyTree, TypeCheckError, jaxtyped
from typing_extensions import TypeAliasType

import jarp_eqx as jarp

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Positive = Annotated[int, Is[lambda x: x > 0]]
Vector = Float[Array, " n"]


def checker(hint):
    def f(x): ...

    f.__annotations__ = {"x": hint}
    return jarp.typed(f)


def accepts(hint, value):
    try:
        checker(hint)(value)
    except TypeCheckError:
        return False
    return True


def beartype_accepts(hint, value):
    with jaxtyped("context"):
        return is_bearable(value, hint, conf=BeartypeConf(is_pep484_tower=True))


class Row(list[T]):
    pass


class Ids(Row[int]):
    pass


class Wrong:
    """A value that fits none of the generated hints."""


# Each hint with a value that fits. No two arrays disagree on an axis.
LEAVES = [
    (int, True),
    (float, 1),
    (complex, 1.5),
    (str, "a"),
    (type(None), None),
    (Literal["a", 1], 1),
    (Positive | None, 3),
    (type[int], bool),
    (abc.Callable[[int], int], abs),
    (tuple[()], ()),
    (Vector, jnp.ones(2)),
    (Int[np.ndarray, "n *rest"], np.ones((2, 3), int)),
]


def keyed(make):
    return lambda items: make(dict(zip("abcdef", items, strict=False)))


# Each way to hold any number of items, as a hint and as a value.
CONTAINERS = [
    (lambda h: list[h], list),
    (lambda h: tuple[h, ...], tuple),
    (lambda h: abc.Sequence[h], tuple),
    (lambda h: abc.MutableSequence[h], list),
    (lambda h: abc.Collection[h], list),
    (lambda h: abc.Iterable[h], tuple),
    (lambda h: abc.Reversible[h], list),
    (lambda h: collections.deque[h], collections.deque),
    (lambda h: dict[str, h], keyed(dict)),
    (lambda h: abc.Mapping[str, h], keyed(collections.OrderedDict)),
    (lambda h: collections.ChainMap[str, h], keyed(collections.ChainMap)),
    (lambda h: abc.ValuesView[h], keyed(dict.values)),
    (lambda h: abc.ItemsView[str, h], keyed(dict.items)),
    (lambda h: Row[h], Row),
]
WRAPPERS = [
    lambda h: h | None,
    lambda h: bytes | h,
    lambda h: h | bytes,
    lambda h: Annotated[h, "a note"],
    lambda h: TypeVar("Bound", bound=h),
]


@st.composite
def cases(draw, depth=3):
    """A hint, a value that fits, and one that is wrong in exactly one place."""
    kinds = ["container", "container", "record", "wrapper", "leaf"]
    kind = draw(st.sampled_from(kinds)) if depth else "leaf"
    if kind == "leaf":
        return *draw(st.sampled_from(LEAVES)), Wrong()
    hint, good, bad = draw(cases(depth - 1))
    if kind == "wrapper":
        return draw(st.sampled_from(WRAPPERS))(hint), good, bad
    if kind == "record":
        other, item, _ = draw(cases(depth - 1))
        return tuple[other, hint], (item, good), (item, bad)
    make_hint, make = draw(st.sampled_from(CONTAINERS))
    items = [good] * draw(st.integers(0, 4))
    at = draw(st.integers(0, len(items)))
    return make_hint(hint), make(items), make([*items[:at], bad, *items[at:]])


@settings(max_examples=200)
@given(cases())
def test_we_accept_what_beartype_rightly_does_and_find_every_wrong_item(case):
    hint, good, bad = case
    assert beartype_accepts(hint, good)
    assert accepts(hint, good)
    assert not accepts(hint, bad)


@st.composite
def single_item_values(draw, depth=3):
    if not depth or draw(st.integers(0, 3)) == 0:
        return draw(st.sampled_from(LEAVES))[1]
    return draw(st.sampled_from(CONTAINERS))[1]([draw(single_item_values(depth - 1))])


@settings(max_examples=200)
@given(cases(depth=2), st.lists(single_item_values(), min_size=5, max_size=5))
def test_we_agree_with_beartype_where_it_has_nothing_to_sample(case, values):
    for value in values:
        ours, theirs = accepts(case[0], value), beartype_accepts(case[0], value)
        assert ours == theirs


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (tuple[int, *tuple[str, ...]], (1, "a", "b"), (1, "a", 2)),
        (tuple[int, *tuple[str, ...]], (1,), ()),
        (tuple[int, Unpack[tuple[str, ...]], int], (1, "a", 2), (1, "a")),  # noqa: UP044
        (tuple[*tuple[int, str], int], (1, "a", 2), (1, "a", 2, 3)),
        (tuple[int, *Ts], (1, "a", None), ("a",)),
        (Ids, Ids([1]), Ids([*range(50), "a"])),
        (set[int], {1, 2}, {*range(50), "a"}),
        (collections.Counter[str], collections.Counter("ab"), collections.Counter([1])),
        (NewType("Ids", list[int]), [1], [*range(50), "a"]),
        (TypeVar("Either", list[int], str), "a", [*range(50), "a"]),
        (Annotated[list[int], Is[lambda x: len(x) > 1]], [1, 2], [1]),
        (TypeAliasType("Two", tuple[T, T], type_params=(T,))[int], (1, 2), (1, "a")),
        (PyTree[Vector, "T"], {"a": jnp.ones(2), "b": None}, {"a": jnp.ones(())}),
        (tuple[PyTree[int, "T"] | str, PyTree[int, "T"]], ([1], [2]), ([1], [2, 3])),
        (typing.Final[list[int]], [1], [1, "a"]),
    ],
)
def test_hints_of_every_kind(hint, good, bad):
    assert accepts(hint, good)
    assert not accepts(hint, bad)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="no type statement")
def test_type_statements():
    names = {}
    exec("type L = list[int]\ntype Tree[T] = T | list[Tree[T]]\ntype U = Nope", names)
    ints = names["L"]

    class Holder(jarp.Module):
        v: ints

    for _ in range(50):
        with pytest.raises(TypeCheckError, match=r"Holder\.v\.1: expected int"):
            Holder([1, "a"])
    checker(names["Tree"][int])([1, [2, [3, []]]])
    with pytest.raises(TypeCheckError, match=r"x\.1\.1\.1"):
        checker(names["Tree"][int])([1, [2, [3, "a"]]])
    assert accepts(names["U"], "anything")


def test_an_iterator_is_not_used_up():
    items = iter([1, "a"])
    assert accepts(abc.Iterable[int], items)
    assert list(items) == [1, "a"]


@pytest.mark.parametrize(
    "first", [tuple[Vector, int], list[Vector] | tuple[Vector, ...], PyTree[Vector]]
)
def test_an_alternative_that_fails_binds_no_axis(first):
    hint = tuple[first | tuple[Float[Array, " m"], Any], Vector, Float[Array, " m"]]
    assert accepts(hint, ((jnp.ones(2), "a"), jnp.ones(3), jnp.ones(2)))
    assert not accepts(hint, ((jnp.ones(2), "a"), jnp.ones(3), jnp.ones(3)))


def test_an_alternative_that_passes_sees_and_binds_axes():
    either = tuple[Vector] | tuple[str]
    for hint, order in [(tuple[either, Vector], 1), (tuple[Vector, either], -1)]:
        assert accepts(hint, ((jnp.ones(2),), jnp.ones(2))[::order])
        assert not accepts(hint, ((jnp.ones(2),), jnp.ones(3))[::order])


def test_type_of_a_class_that_was_defined_again():
    old, new = type("A", (), {}), type("A", (), {})
    assert accepts(type[old], old)
    assert accepts(type[new], new)
    assert not accepts(type[new], old)
