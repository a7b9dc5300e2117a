"""The one meaning of "same metadata": same type and same value, all the way down."""

import collections
import copy
import dataclasses
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax

# Two values of one of these types are interchangeable when they are `==`.
EXACT_TYPES = frozenset({str, int, bool, bytes, type(None)})
_CONTAINERS = (tuple, list, dict, set, frozenset, slice)


def is_generated(method: Any) -> bool:
    """Whether `dataclasses` wrote this method."""
    code = (
        getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
    )
    return isinstance(code, types.CodeType) and code.co_qualname.startswith(
        "__create_fn"
    )


@functools.lru_cache(maxsize=1024)
def has_parts(cls: type) -> bool:
    """Whether values of this type are compared by what they hold."""
    if issubclass(cls, eqx.Module):
        return True
    if not issubclass(cls, _CONTAINERS) and not dataclasses.is_dataclass(cls):
        return False
    if cls.__hash__ is None or is_generated(cls.__eq__):
        return True
    return any(cls.__eq__ is base.__eq__ for base in _CONTAINERS)  # else it has its own


def named_parts(value: Any) -> dict[Any, Any]:
    """The parts of a dict, a sequence or a dataclass, by key, index or name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if not dataclasses.is_dataclass(value):
        return {}
    is_module = isinstance(value, eqx.Module)  # whose `==` takes in every field
    names = (f.name for f in dataclasses.fields(value) if f.compare or is_module)
    return {name: getattr(value, name, ...) for name in names}


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):  # in order, since code that iterates can tell
        has_factory = isinstance(value, collections.defaultdict)
        return [value.default_factory if has_factory else None, *value, *value.values()]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, tuple | list | set | frozenset):
        return value
    return named_parts(value).values()


def _is_mutable(cls: Any) -> bool:
    if dataclasses.is_dataclass(cls) and not issubclass(cls, eqx.Module):  # pyright: ignore[reportArgumentType]
        return not cls.__dataclass_params__.frozen  # pyright: ignore[reportAttributeAccessIssue]
    return cls.__hash__ is None


def atoms(value: Any) -> Iterator[Any]:
    """Yield the values inside metadata that are not taken apart any further."""
    if has_parts(type(value)):
        for part in _parts(value):
            yield from atoms(part)
    else:
        yield value


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_trackable(value: Any) -> bool:
    """Whether a change to this metadata would show in its fingerprint."""
    return all(map(is_hashable, atoms(value)))


class _Unhashable:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Unhashable):
            return False
        if self.value is other.value:
            return True
        try:
            return (self.value == other.value) is True
        except (TypeError, ValueError):  # it compares arrays element by element
            return False


def fingerprint(value: Any) -> Hashable:
    """Return a key that is equal exactly for the same metadata."""
    cls = type(value)
    if cls in EXACT_TYPES:
        return cls, value
    if isinstance(value, float):  # the hex form tells 0.0 from -0.0, and has one NaN
        return cls, value.hex()
    if isinstance(value, complex):
        return cls, value.real.hex(), value.imag.hex()
    if cls is types.MethodType:  # by id, so that a cache need not keep the object
        return cls, id(value.__self__), id(value.__func__)
    if has_parts(cls):
        collect = frozenset if isinstance(value, set | frozenset) else tuple
        return cls, collect([fingerprint(part) for part in _parts(value)])
    return cls, value if is_hashable(value) else _Unhashable(value)


def same(a: Any, b: Any) -> bool:
    return a is b or fingerprint(a) == fingerprint(b)


def detach(value: Any) -> Any:
    """Copy the containers in `value` that can change; return it as it is if none."""
    shared: dict[int, Any] = {}

    def can_change(part: Any) -> bool:
        inner = [can_change(p) for p in _parts(part)] if has_parts(type(part)) else None
        if inner is not None and (any(inner) or _is_mutable(type(part))):
            return True
        shared[id(part)] = part
        return False

    return copy.deepcopy(value, shared) if can_change(value) else value


class _ByName:
    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def picklable(value: Any) -> Any:
    """Stand in for functions such as `jax.nn.relu`, which pickle cannot find."""
    if type(value) in (tuple, list):
        return type(value)(map(picklable, value))
    if type(value) is dict:
        return {key: picklable(item) for key, item in value.items()}
    if isinstance(value, eqx.Module):
        return jax.tree.map(picklable, value)
    home = getattr(value, "__module__", None)
    if callable(value) and isinstance(home, str) and not isinstance(value, type):
        for module in ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special", home):
            for name, found in list(
                getattr(sys.modules.get(module), "__dict__", {}).items()
            ):
                if found is value and (module != home or _is_anonymous(value)):
                    return _ByName(f"{module}:{name}")
    return value


def _is_anonymous(fn: Any) -> bool:
    return getattr(fn, "__name__", None) == "<lambda>"


@jax.tree_util.register_static
class Box:
    """Metadata as a PyTree without leaves. Pickles name this class: keep it here."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (picklable(self.value),)

    def __deepcopy__(self, memo: Any) -> "Box":
        return self  # a copied function or object would be different metadata
