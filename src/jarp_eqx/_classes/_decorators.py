"""`define`, `frozen` and `frozen_static`: a plain class becomes a `Module`."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, TypeVar, dataclass_transform, overload

import equinox as eqx

from jarp_eqx._classes._fields import array, auto, field, static
from jarp_eqx._classes._module import Kind, Module, ModuleMeta, set_kind
from jarp_eqx._internals import is_declared_abstract, is_generated
from jarp_eqx._text import short
from jarp_eqx._typecheck import annotations_of

_T = TypeVar("_T")

# What Python, dataclasses and Equinox derive from a class body, and will again.
_DERIVED = {
    *("__dict__", "__weakref__", "__slots__", "_abc_impl", "__abstractmethods__"),
    *("__abstractvars__", "__abstractclassvars__"),
    *("__dataclass_fields__", "__dataclass_params__", "__replace__"),
}


def _body(cls: type, kw_only: bool) -> dict[str, object]:
    """Recover the namespace that the user wrote for a class."""
    body: dict[str, object] = {"__qualname__": cls.__qualname__}
    for name, value in vars(cls).items():
        is_slot = isinstance(value, types.MemberDescriptorType)
        if name in _DERIVED or is_slot or is_generated(value):
            continue
        if not (name.startswith("__") and hasattr(value, "written_by_user")):
            body[name] = value
        elif value.written_by_user is not None:  # a method that a marker has wrapped
            body[name] = value.written_by_user
    if "__dataclass_fields__" in vars(cls):
        del body["__match_args__"]
        for original in dataclasses.fields(cls):
            if original.name in annotations_of(cls):
                body[original.name] = fresh = copy.copy(original)
                fresh.kw_only = kw_only or original.kw_only
    return body


def _repoint_super(body: dict[str, object], old: type, new: type) -> None:
    """Make `super()` work in the rebuilt class.

    The methods share one closure cell that names the class. Any method that uses
    `super()` leads to that cell, but it may lie behind decorators and properties.
    """
    pending, seen = list(body.values()), set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            cells = zip(
                value.__code__.co_freevars, value.__closure__ or (), strict=True
            )
            for name, cell in cells:
                with contextlib.suppress(ValueError):  # the cell is still empty
                    if name == "__class__" and cell.cell_contents is old:
                        cell.cell_contents = new
                        return
                    pending.append(cell.cell_contents)
        if callable(value) or hasattr(type(value), "__get__"):
            links = ("__wrapped__", "__func__", "func", "fun", "fget", "fset", "fdel")
            pending += [getattr(value, link, None) for link in links]


def _bases(cls: type, body: dict[str, object]) -> tuple[type, ...]:
    """The bases of a class, with `Module` in a place that Equinox and Python accept."""
    bases = [base for base in cls.__bases__ if base not in (object, eqx.Module)]
    if issubclass(cls, Module):
        return tuple(bases)
    # Equinox writes no `__init__` if a plain class with one comes before a module.
    needs_init = "__init__" not in body and not issubclass(cls, eqx.Module)
    if needs_init and any(base.__init__ is not object.__init__ for base in bases):
        return Module, *bases
    at = next((i for i, base in enumerate(bases) if base is Generic), len(bases))
    bases.insert(at, Module)
    return tuple(bases)


@functools.cache
def _metaclass(own: type) -> Callable[..., Any]:
    """Our metaclass, joined with the one that a class has, such as a protocol's."""
    if issubclass(ModuleMeta, own):
        return ModuleMeta
    if issubclass(own, ModuleMeta):
        return own
    return type("Meta", (ModuleMeta, own), {})


def _as_module(cls: type, kw_only: bool) -> type[Module]:
    """Run the class statement again, as if it had derived from `Module`."""
    body = _body(cls, kw_only)
    new = _metaclass(type(cls))(
        cls.__name__,
        _bases(cls, body),
        body,
        kw_only=kw_only,
        is_abstract=is_declared_abstract(cls),
    )
    _repoint_super(body, cls, new)
    return new


def _decorate(kind: Kind, cls: object, kw_only: bool) -> object:
    if cls is None:
        return functools.partial(_decorate, kind, kw_only=kw_only)
    if not isinstance(cls, type):
        raise TypeError(f"@{kind} decorates a class, got {short(cls)}.")
    inherited = getattr(cls, "__jarp_kind__", None)
    if inherited == "frozen_static" and kind != inherited:
        raise TypeError(
            f"{cls.__name__} derives from a frozen_static class, so it cannot be "
            f"@{kind}. Hold that class in a field instead."
        )
    if kw_only or not issubclass(cls, Module):
        cls = _as_module(cls, kw_only)
    set_kind(cls, kind)
    return cls


@overload
def define(cls: type[_T], /, *, kw_only: bool = False) -> type[_T]: ...
@overload
def define(*, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]: ...
@dataclass_transform(
    field_specifiers=(array, static, auto, field, eqx.field, dataclasses.field)
)
def define(cls: type | None = None, /, *, kw_only: bool = False) -> object:
    """Make a class a [`Module`][jarp_eqx.Module] whose fields can be assigned.

    An assigned value is converted and checked, as in the constructor. If it is refused,
    the object stays as it was. Instances are not hashable.

    Like the other decorators, this builds the class a second time. So a base's
    `__init_subclass__` runs twice, the second time without class keywords. If that
    matters, derive from `Module`.

    Examples:
        >>> @jarp.define
        ... class Particle:
        ...     position: Float[Array, "2"] = jarp.array()
        >>> particle = Particle([0.0, 0.0])
        >>> particle.position = [1.0, 2.0]
        >>> particle.position
        Array([1., 2.], dtype=float32)
    """
    return _decorate("define", cls, kw_only)


@overload
def frozen(cls: type[_T], /, *, kw_only: bool = False) -> type[_T]: ...
@overload
def frozen(*, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]: ...
@dataclass_transform(
    field_specifiers=(array, static, auto, field, eqx.field, dataclasses.field)
)
def frozen(cls: type | None = None, /, *, kw_only: bool = False) -> object:
    """Make a class an immutable [`Module`][jarp_eqx.Module].

    Examples:
        >>> @jarp.frozen(kw_only=True)
        ... class Spring:
        ...     stiffness: Float[Array, ""] = jarp.array()
        >>> jarp.replace(Spring(stiffness=1.0), stiffness=2.0).stiffness
        Array(2., dtype=float32)
    """
    return _decorate("frozen", cls, kw_only)


@overload
def frozen_static(cls: type[_T], /, *, kw_only: bool = False) -> type[_T]: ...
@overload
def frozen_static(*, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]: ...
@dataclass_transform(
    field_specifiers=(array, static, auto, field, eqx.field, dataclasses.field)
)
def frozen_static(cls: type | None = None, /, *, kw_only: bool = False) -> object:
    """Make a class an immutable, hashable [`Module`][jarp_eqx.Module] with no leaves.

    Every field is metadata, in subclasses too.

    Examples:
        >>> @jarp.frozen_static
        ... class Config:
        ...     steps: int = 3
        >>> jax.jit(lambda config: jnp.zeros(config.steps))(Config())
        Array([0., 0., 0.], dtype=float32)
    """
    return _decorate("frozen_static", cls, kw_only)
