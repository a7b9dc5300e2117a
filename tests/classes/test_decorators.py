from __future__ import annotations

import abc
import dataclasses
import re
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from jaxtyping import Array, Float, TypeCheckError

import jarp_eqx as jarp

if TYPE_CHECKING:
    pass

T = TypeVar("T")
DECORATORS = pytest.mark.parametrize(
    "decorate", [jarp.define, jarp.frozen, jarp.frozen_static]
)


def test_frozen_static_is_hashable_and_has_no_leaves():
    class More(models.Config):
        rates: list = dataclasses.field(default_factory=list)
        extra: object = jarp.auto(default=None)

    assert jax.tree.leaves(More(rates=[1.0])) == []
    assert len({More(extra=1), More(extra=1), More(extra=1.0), More(rates=[1])}) == 3
    assert jax.jit(lambda c: c.steps * 2, static_argnums=0)(More()) == 6
    with pytest.raises(TypeError, match=r"More\.extra is metadata"):
        More(extra=jnp.ones(1))


def test_frozen_static_refuses_array_fields_and_mutable_subclasses():
    with pytest.raises(TypeError, match=r"Bad\.x is array\(\)"):

        @jarp.frozen_static
        class Bad:
            x: Array = jarp.array()

    with pytest.raises(TypeError, match="derives from a frozen_static"):

        @jarp.define
        class Worse(models.Config):
            pass


def test_define_is_unhashable_and_a_frozen_subclass_is_not():
    @jarp.define
    class Open:
        k: int = jarp.static()

    @jarp.frozen
    class Closed(Open):
        pass

    with pytest.raises(TypeError, match="unhashable"):
        hash(Open(1))
    assert hash(Closed(1)) == hash(Closed(1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        Closed(1).k = 2


@DECORATORS
def test_inheritance_super_properties_and_match(decorate):
    class Greeter(abc.ABC):
        @abc.abstractmethod
        def total(self): ...

        @classmethod
        def kind(cls):
            return "greeter"

    @decorate
    class Base(Greeter):
        """A docstring."""

        a: int = jarp.static()
        count: ClassVar[int] = 5

        def total(self):
            return self.a

        @property
        @jarp.typed
        def label(self) -> str:
            return super().kind() + "!"

    @decorate
    class Child(Base):
        b: int = 2

        def total(self):
            return super().total() + self.b

    class Undecorated(Child):
        c: str = jarp.auto(default="c")

    obj = Undecorated(1)
    assert isinstance(obj, jarp.Module)
    assert (obj.total(), obj.label, obj.count) == (3, "greeter!", 5)
    assert (Base.__doc__, Base.__name__) == ("A docstring.", "Base")
    match obj:
        case Undecorated(a, b, c):
            assert (a, b, c) == (1, 2, "c")
        case _:
            pytest.fail("no match")
    with pytest.raises(TypeCheckError, match=r"Undecorated\.c"):
        Undecorated(1, 2, 3)


@DECORATORS
def test_keyword_only_after_inherited_defaults(decorate):
    @decorate()
    class Base:
        a: int = 1

        def __check_init__(self):
            if self.a < 0:
                raise ValueError("negative")

    @decorate(kw_only=True)
    class Child(Base):
        b: int = jarp.static()
        c: int = 3

        def __repr__(self):
            return "my " + super().__repr__()

    assert re.fullmatch(r"my .*Child\(a=2, b=5\)", repr(Child(2, b=5)))
    with pytest.raises(TypeError, match="positional"):
        Child(1, 2)
    with pytest.raises(ValueError, match="negative"):
        Child(-1, b=0)


@DECORATORS
def test_generics_and_post_init(decorate):
    @decorate
    class Cell(Generic[T]):
        item: T = jarp.auto()
        scale: dataclasses.InitVar[int] = 1
        label: str = jarp.static(init=False)

        def __post_init__(self, scale):
            self.label = str(self.item) * scale

    assert Cell[int](1, 2).label == "11"
    assert jax.tree.structure(Cell[int](1)) == jax.tree.structure(Cell(1))


def test_decorating_equinox_modules_and_dataclasses():
    @jarp.define
    class FromEquinox(eqx.Module):
        x: Float[Array, ""] = jarp.array(default=1.0)
        k: int = eqx.field(static=True, default=2)

    @jarp.frozen
    @dataclasses.dataclass
    class FromDataclass:
        x: Float[Array, ""] = jarp.array(default=1.0)

    obj = FromEquinox()
    obj.k = 3
    assert (obj.k, jax.tree.leaves(obj)) == (3, [1.0])
    assert repr(FromDataclass(2.0)).endswith("FromDataclass(x=f32[])")
    with pytest.raises(TypeError, match="decorates a class"):
        jarp.define(len)


class Sized(Protocol):
    def size(self) -> int: ...


class WithInit:
    def __init__(self):
        raise NotImplementedError


@dataclasses.dataclass(kw_only=True)
class Labelled:
    label: str = "label"


@DECORATORS
@pytest.mark.parametrize("base", [Sized, WithInit, Labelled])
def test_plain_base_classes(decorate, base):
    @decorate
    class Child(base):
        k: int = jarp.static()

    assert Child(1).k == 1
    assert Child(1) == Child(1) != Child(2)


@DECORATORS
@pytest.mark.parametrize("base", [eqx.Module, jarp.Module])
@pytest.mark.parametrize("kw_only", [False, True])
def test_a_class_declared_abstract_stays_so(decorate, base, kw_only):
    class Abstract(base, is_abstract=True):
        k: int = 1

    class Concrete(Abstract):
        def __new__(cls, **kwargs):
            made.append(cls)
            return super().__new__(cls)

    made = []
    with pytest.raises(TypeError, match="abstract"):
        decorate(kw_only=kw_only)(Abstract)()
    concrete = decorate(kw_only=kw_only)(Concrete)
    assert made == []
    assert concrete(k=2).k == 2
    assert made == [concrete]
    assert "__new__" in vars(Concrete)
    assert "__new__" not in vars(Abstract)
