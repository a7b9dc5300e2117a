from __future__ import annotations

import copy
import dataclasses
import functools
import gc
import pickle
import sys
import types
import weakref
from typing import TYPE_CHECKING, Generic, Protocol, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from jaxtyping import Array, Float, TypeCheckError
from support import assert_same

import jarp_eqx as jarp

if TYPE_CHECKING:
    from decimal import Decimal

T = TypeVar("T")
DECORATORS = pytest.mark.parametrize(
    "decorate", [jarp.define, jarp.frozen, jarp.frozen_static]
)


class Pair(jarp.Module):
    x: Float[Array, "2"] = jarp.array()


def test_wrong_shape_names_the_field_and_both_shapes():
    message = (
        r"Pair\.x: expected Float\[Array, '2'\], got float32\[3\] \(shape \(3,\)\)"
    )
    with pytest.raises(TypeCheckError, match=message):
        Pair([1.0, 2.0, 3.0])
    with jarp.options(typecheck=False):
        assert Pair([1.0, 2.0, 3.0]).x.shape == (3,)


def test_axes_are_shared_between_fields_but_not_with_the_caller():
    with pytest.raises(TypeCheckError, match=r"Layer\.bias"):
        models.Layer(jnp.ones((2, 3)), jnp.ones(3))

    @jarp.typed
    def build(x: Float[Array, " out"]):
        return models.layer()

    assert build(jnp.ones(7)).bias.shape == (2,)


def test_checks_follow_a_custom_init_and_precede_check_init():
    class Custom(jarp.Module):
        edges: Float[Array, " n+1"] = jarp.array()
        x: Float[Array, " n"] = jarp.array()

        def __init__(self, edges):
            self.edges, self.x = edges, [0.0]

        def __check_init__(self):
            if self.edges[1] < 0:
                raise ValueError("negative")

    assert Custom([0.0, 1.0]).x.shape == (1,)
    with pytest.raises(TypeCheckError, match=r"Custom\.edges"):
        Custom(0.0)
    with pytest.raises(TypeCheckError, match=r"Custom\.edges"):
        Custom([0.0, 1.0, 2.0])
    with pytest.raises(ValueError, match="negative"):
        Custom([0.0, -1.0])


def test_an_axis_can_name_another_field():
    class Sized(jarp.Module):
        size: int = jarp.static()
        x: Float[Array, " {size}"] = jarp.array()
        y: Float[Array, " {self.size}"] = jarp.array()

    assert Sized(1, [0.0], [0.0]).size == 1
    for x, y in [([0.0], [0.0, 0.0]), ([0.0, 0.0], [0.0])]:
        with pytest.raises(TypeCheckError, match=r"Sized\.[xy]"):
            Sized(1, x, y)


def test_shape_structs_are_checked_as_arrays():
    assert Pair(jax.ShapeDtypeStruct((2,), "f4")).x.shape == (2,)
    assert jarp.filter_eval_shape(Pair, jnp.ones(2)).x.shape == (2,)
    with pytest.raises(TypeCheckError, match=r"Pair\.x.*\(3,\)"):
        Pair(jax.ShapeDtypeStruct((3,), "f4"))


def test_forward_references_and_unresolvable_names():
    @jarp.frozen
    class Node:
        price: Decimal
        rate: float = 1
        next: Node | None = None
        twin: Self | None = None

    assert Node("anything", next=Node(0), twin=Node(1)).rate == 1
    for name in ("rate", "next", "twin"):
        with pytest.raises(TypeCheckError, match=f"Node.{name}"):
            Node(0, **{name: "bad"})


def test_assignment_converts_checks_and_decides_auto():
    layer = models.layer()
    layer.bias = [1.0, 2.0]
    assert_same(layer.bias, jnp.array([1.0, 2.0]))
    layer.gain = jnp.ones(())
    assert len(jax.tree.leaves(layer)) == 3
    layer.gain = 2.0
    assert (len(jax.tree.leaves(layer)), layer.gain) == (2, 2.0)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("bias", [1.0, 2.0, 3.0], TypeCheckError),
        ("bias", "a", TypeError),
        ("name", 1, TypeCheckError),
        ("name", jnp.ones(1), TypeError),
        ("typo", 1, AttributeError),
    ],
)
@pytest.mark.parametrize(
    "clone",
    [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
)
def test_a_refused_assignment_changes_nothing(name, value, error, clone):
    layer = clone(models.layer())
    with pytest.raises(error, match=name):
        setattr(layer, name, value)
    assert_same(layer, models.layer())


def test_assignment_is_seen_by_jit_and_works_inside_it():
    @jarp.filter_jit
    def shift(layer):
        layer.bias += 1
        return layer

    layer = models.layer()
    assert shift(layer).bias.tolist() == [1.5, 0.5]
    layer.name = "new"
    assert (shift(layer).name, layer.bias.tolist()) == ("new", [0.5, -0.5])


@pytest.mark.parametrize("obj", [Pair([1.0, 2.0]), models.Config()])
def test_frozen_objects_and_their_copies_refuse_changes(obj):
    name = dataclasses.fields(obj)[0].name
    for clone in (obj, copy.copy(obj), pickle.loads(pickle.dumps(obj))):
        with pytest.raises(dataclasses.FrozenInstanceError, match=r"jarp\.replace"):
            setattr(clone, name, 1)
        with pytest.raises(dataclasses.FrozenInstanceError):
            delattr(clone, name)
        assert_same(clone, obj)


def test_property_setters_and_undecorated_subclasses_assign():
    class Scaled(models.Layer):
        @property
        def offset(self):
            return self.bias[0]

        @offset.setter
        def offset(self, value):
            self.bias = [value, value]

    layer = Scaled(jnp.ones((2, 1)), jnp.zeros(2))
    layer.offset = 3.0
    assert layer.bias.tolist() == [3, 3]


def test_abstract_variables_and_methods_as_trees():
    class Abstract(jarp.Module):
        size: eqx.AbstractVar[int]

    class Concrete(Abstract, kw_only=True):
        size: int = jarp.static()
        x: Array = jarp.array()

        def scale(self, y):
            return self.size * self.x * y

    with pytest.raises(TypeError, match="abstract"):
        Abstract()
    assert jax.jit(lambda f: f(2.0))(Concrete(size=2, x=3.0).scale) == 12


def test_partial_is_equinox_partial():
    assert jarp.partial is eqx.Partial


class Sized(Protocol):
    def size(self) -> int: ...


def test_assignment_drops_cached_properties():
    class Cached(models.Layer):
        @functools.cached_property
        def total(self):
            return self.bias.sum()

    layer = Cached(jnp.ones((1, 1)), [1.0])
    assert layer.total == 1
    layer.bias = [2.0]
    assert layer.total == 2


def test_string_annotations_see_the_names_of_the_enclosing_function():
    class Pair:  # not the module's
        pass

    @jarp.frozen
    class Holder:
        pair: Pair

    @jarp.typed
    def hold(pair: Pair) -> Holder:
        return Holder(pair)

    assert isinstance(hold(Pair()).pair, Pair)
    for check in (hold, Holder):
        with pytest.raises(TypeCheckError, match="pair"):
            check(1)


@DECORATORS
def test_a_generic_module_remembers_its_type_arguments(decorate):
    @decorate
    class Cell(Generic[T]):
        item: T = jarp.static()

    cell = Cell[int](1)
    assert (cell.__orig_class__, Cell[str]("a").__orig_class__) == (
        Cell[int],
        Cell[str],
    )
    assert cell == Cell(1)
    alive = weakref.ref(cell)
    del cell
    gc.collect()
    assert alive() is None
    assert not any(hasattr(Cell(1), "__orig_class__") for _ in range(100))


@pytest.mark.parametrize("base", [eqx.Module, jarp.Module])
def test_post_init_takes_keywords(base):
    with pytest.warns(UserWarning, match="both an `__init__`"):

        class Scaled(base):
            x: Array = jarp.array()

            def __init__(self, a):
                self.x = [1.0, 2.0]
                self.__post_init__(a=a)

            def __post_init__(self, a):
                self.x = a * self.x

    assert Scaled(2.0).x.tolist() == [2, 4]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are eager")
@pytest.mark.parametrize(
    "head",
    [
        "class Node(jarp.Module):",
        "class Node(jarp.Module, kw_only=True):",
        "@jarp.frozen\nclass Node:",
        "@jarp.define(kw_only=True)\nclass Node(jarp.Module):",
    ],
)
def test_deferred_annotations_of_fields(head, monkeypatch):
    source = f"""import jarp_eqx as jarp
{head}
    price: Unknown = 0
    next: Node | None = None
    later: list[Later] | None = None
class Later: ...
"""
    monkeypatch.setitem(sys.modules, "deferred", types.ModuleType("deferred"))
    names = vars(sys.modules["deferred"])
    exec(compile(source, "cell", "exec", dont_inherit=True), names)
    node = names["Node"]
    assert node(price="any", next=node(), later=[names["Later"]()]).next.price == 0
    for name, value in [("next", 1), ("later", [1])]:
        with pytest.raises(TypeCheckError, match=f"Node.{name}"):
            node(**{name: value})
