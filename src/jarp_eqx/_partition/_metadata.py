"""The one meaning of "same metadata": same type and same value, all the way down.

It may tell apart more than a value's own `==` and `hash` do, but never less, except
that NaN equals NaN. `fingerprint` gives a value's key, `detach` copies a value that can
change in place, and `Box` carries a value through JAX.
"""

import collections
import dataclasses
import enum
import functools
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import numpy as np

from jarp_eqx._internals import is_generated

_T = TypeVar("_T")


# Two values of one of these types are interchangeable when they are `==`.
EXACT_TYPES = frozenset({str, int, bool, bytes, type(None)})
_LONG = 32  # items, from which on a collection takes the fast paths of `is_flat`
_END = object()  # closes a container in a list of `contents`
_DICTS = (collections.OrderedDict, collections.defaultdict, dict)
_CONTAINERS = (*_DICTS, tuple, list, set, frozenset, slice)
_IMMUTABLE = (
    *(str, int, float, complex, bytes, range, np.dtype),
    *(types.MethodType, types.BuiltinFunctionType),
)


@functools.lru_cache(maxsize=1024)
def _has_own_equality(cls: type) -> bool:
    """Whether a class has an `__eq__` that was written by hand."""
    usual = (*_CONTAINERS, float, complex, eqx.Module, object)
    inherited = any(cls.__eq__ is base.__eq__ for base in usual)
    return not inherited and not is_generated(cls.__eq__)


@functools.lru_cache(maxsize=1024)
def _has_own_hash(cls: type) -> bool:
    """Whether a class has a `__hash__` that may read more than its parts."""
    usual = (*_CONTAINERS, float, complex, object)
    inherited = any(cls.__hash__ is base.__hash__ for base in usual)
    is_whole = issubclass(cls, eqx.Module | np.generic)  # all that it holds is compared
    return not (inherited or is_whole or is_generated(cls.__hash__))


def compares_by_identity(cls: type) -> bool:
    return cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__


@functools.lru_cache(maxsize=1024)
def has_parts(cls: type) -> bool:
    """Whether values of this type are compared by what they hold."""
    if issubclass(cls, eqx.Module):
        return True
    if not issubclass(cls, _CONTAINERS) and not dataclasses.is_dataclass(cls):
        return False
    if cls.__hash__ is None:
        return True
    # A hashable class that says how it is compared is taken at its word.
    return not (_has_own_equality(cls) or cls.__eq__ is object.__eq__)


def named_parts(value: object) -> dict[Hashable, object]:
    """The parts of a dict, a sequence or a dataclass, by key, index or name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if not dataclasses.is_dataclass(value):
        return {}
    is_module = isinstance(value, eqx.Module)  # whose `==` takes in every field
    names = (
        f.name for f in dataclasses.fields(value) if f.compare or f.hash or is_module
    )
    return {name: getattr(value, name, ...) for name in names}


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, dict):  # in order, since code that iterates can tell
        has_factory = isinstance(value, collections.defaultdict)
        return [value.default_factory if has_factory else None, *value, *value.values()]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, tuple | list | set | frozenset):
        return value
    return named_parts(value).values()


def is_flat(value: Any) -> bool:
    """Whether this is a long collection of words and integers, as a vocabulary is.

    Those may be huge, and are handled without a Python call for each item.
    """
    is_long = type(value) in (tuple, list, dict, set, frozenset) and len(value) > _LONG
    return is_long and EXACT_TYPES.issuperset(map(type, _parts(value)))


def has_same_items(a: Any, b: Any) -> bool:
    """Whether two collections hold the very same objects."""
    if len(a) != len(b) or not all(map(operator.is_, a, b)):
        return False
    return type(a) is not dict or all(map(operator.is_, a.values(), b.values()))


def atoms(value: object) -> Iterator[object]:
    """Yield the values inside metadata that could be unhashable, or could change."""
    if is_flat(value):
        return
    if has_parts(type(value)):
        for part in _parts(value):
            yield from atoms(part)
    else:
        yield value


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_trackable(value: object) -> bool:
    """Whether a change to this metadata would show in its fingerprint."""
    return all(map(is_hashable, atoms(value)))


class _OwnEquality:
    """Compares a value by its own `==`, and by the hash that it had when it was seen.

    The hash is what tells an object from the same object after a change.
    """

    __slots__ = ("hash", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.hash = hash(value) if is_hashable(value) else 0

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _OwnEquality) or self.hash != other.hash:
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (TypeError, ValueError):  # it compares arrays element by element
            return False


def fingerprint(value: object) -> Hashable:
    """Return a key that is equal exactly for the same metadata, and never changes."""
    cls = type(value)
    if cls is Box:  # the commonest case, and it has kept its key
        return value
    if cls in EXACT_TYPES or compares_by_identity(cls):
        return cls, value
    if type(value) is float:  # the hex form tells 0.0 from -0.0, and has one NaN
        return cls, value.hex()
    if isinstance(value, Box):
        return value
    if is_flat(value):
        items = tuple(_parts(value))
        if cls in (set, frozenset):
            return cls, frozenset(zip(map(type, items), items, strict=True))
        return cls, tuple(map(type, items)), items
    if isinstance(value, float | complex):
        key = cls, float(value.real).hex(), float(value.imag).hex()
    elif has_parts(cls):
        collect = frozenset if isinstance(value, set | frozenset) else tuple
        key = cls, collect([fingerprint(part) for part in _parts(value)])
    else:
        return cls, _OwnEquality(value)
    if _has_own_equality(cls) and not isinstance(value, eqx.Module | np.generic):
        return key, _OwnEquality(detach(value))  # it may look at more than the parts
    if _has_own_hash(cls) and is_hashable(value):
        return key, hash(value)
    return key


def same(a: object, b: object) -> bool:
    return a is b or fingerprint(a) == fingerprint(b)


def _holds_mutable_container(value: object) -> bool:
    cls: Any = type(value)
    if not has_parts(cls):
        return False
    if dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module):  # pyright: ignore[reportArgumentType]
        is_mutable = not cls.__dataclass_params__.frozen  # pyright: ignore[reportAttributeAccessIssue]
    else:
        is_mutable = cls.__hash__ is None or issubclass(cls, dict | list | set)
    if is_mutable or is_flat(value):
        return is_mutable
    return any(map(_holds_mutable_container, _parts(value)))


def can_change(value: object) -> bool:
    """Whether the fingerprint of this very object may be another one later."""
    return _holds_mutable_container(value) or has_changing_atoms(value)


def has_changing_atoms(value: object) -> bool:
    """Whether a fingerprint may change although the `contents` are the same objects."""
    return not all(map(_is_constant, atoms(value)))


def _is_constant(atom: object) -> bool:
    cls = type(atom)
    if atom is None or cls is Box or compares_by_identity(cls):
        return True
    if isinstance(atom, enum.Enum | type):
        return True
    # A subclass of `int` or `str` may have attributes that its own `==` reads.
    return isinstance(atom, _IMMUTABLE) and cls.__dictoffset__ == 0


def detach(value: _T) -> _T:
    """Copy the containers in `value` that can change; return it as it is if none.

    None of the class's own code runs. `copy.deepcopy` would ask the object for hooks,
    which a dict that reads attributes as keys answers with a `KeyError`.
    """
    if not _holds_mutable_container(value):
        return value
    cls: Any = type(value)
    if is_flat(value):
        return cls(value)
    base: Any = next((b for b in _CONTAINERS if issubclass(cls, b)), object)
    if isinstance(value, slice):
        return cast(_T, slice(*map(detach, _parts(value))))
    copy: Any
    if isinstance(value, tuple | frozenset):
        copy = base.__new__(cls, map(detach, value))
    else:
        copy = base.__new__(cls)
    if isinstance(value, dict):
        for key, item in base.items(value):
            base.__setitem__(copy, key, detach(item))
    elif isinstance(value, list | set):
        base.__init__(copy, map(detach, base.__iter__(value)))
    for name, attribute in attributes_of(value).items():
        object.__setattr__(copy, name, detach(attribute))
    if cls.__dictoffset__ and vars(value) is value:  # a dict that is its own `__dict__`
        object.__setattr__(copy, "__dict__", copy)
    return copy


def contents(value: Any) -> list[object]:
    """Every object that `detach` would put into a copy, in order and with its place.

    Unlike a fingerprint, it takes in `compare=False` fields and other attributes. While
    it lists the very same objects, a copy that was made earlier is still true.
    """
    if not _holds_mutable_container(value):
        return [value]
    is_container = isinstance(value, _CONTAINERS)
    items = [*_parts(value)] if is_container else []
    if type(value) not in _CONTAINERS:
        attributes = attributes_of(value)
        items += [*attributes, *attributes.values()]
    if not EXACT_TYPES.issuperset(map(type, items)):
        items = [inner for item in items for inner in contents(item)]
    return [type(value), *items, _END]


def attributes_of(value: object) -> dict[str, object]:
    """What an object holds beside its items: its `__dict__` and its slots."""
    attributes = {}
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    if type(value).__dictoffset__ and vars(value) is not value:
        attributes |= vars(value)
    state = object.__getstate__(value)
    if isinstance(state, tuple):  # the second item holds the slots
        attributes |= state[1]
    return attributes


@jax.tree_util.register_static
class Box:
    """Metadata as a PyTree without leaves, equal when it is the same metadata.

    JAX would compare the bare value with `==`.
    """

    __module__ = "jarp_eqx.tree._metadata"  # where pickles name it
    __slots__ = ("_hash", "key", "value")
    is_nested = False  # whether `value` is a snapshot with parts that could change

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = fingerprint(value)
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and (
            self.key is other.key or self.key == other.key
        )

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.key)
        return self._hash

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (picklable(self.value),)

    def __deepcopy__(self, memo: dict[int, object]) -> "Box":
        return self  # a copied function or object would be different metadata


_JAX_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special")


class _ByName:
    """Unpickles as the object that has this public name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (self.name,)


def picklable(value: object) -> object:
    """Give `value` with a stand-in for each function that pickle cannot find.

    Pickle looks a function up by its `__qualname__`. For `jax.nn.relu` and its like,
    and for a lambda, that leads to another object or to none.
    """
    if type(value) is tuple or type(value) is list:
        return type(value)(map(picklable, value))
    if type(value) is dict:
        return {key: picklable(item) for key, item in value.items()}
    if isinstance(value, eqx.Module):
        return jax.tree.map(picklable, value)
    if not callable(value) or isinstance(value, type):
        return value
    modules: list[str] = list(_JAX_MODULES)
    if getattr(value, "__name__", None) == "<lambda>":
        modules.append(value.__module__)
    for module in modules:
        names = getattr(sys.modules.get(module), "__dict__", {})
        for name, candidate in list(names.items()):
            if candidate is value:
                return _ByName(f"{module}:{name}")
    return value
