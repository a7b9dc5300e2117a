"""The walks that annotations are compiled to, one for each kind of annotation.

A walk reaches every item of a container, where beartype samples one. jaxtyping or
beartype judges each value that we do not look into.
"""

import collections
import typing
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jaxtyping

from jarp_eqx._core._paths import below, parts
from jarp_eqx._internals import ignoring
from jarp_eqx._text import HIDDEN
from jarp_eqx._typecheck._annotations import Hint
from jarp_eqx._typecheck._axes import Axes, Mismatch, Walk


def accept(value: object, path: str, axes: Axes) -> None:
    """The walk of an annotation that says nothing that can be checked."""


def has_shape_and_dtype(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def array_walk(hint: Hint) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        try:
            reason = axes.match(hint, value, path)
        except AttributeError:
            if not isinstance(value, eqx.Module) or has_shape_and_dtype(value):
                raise
            name = type(value).__name__
            fix = f"For a batch of modules, write jarp.Batch[{name}, {hint.dim_str!r}]."
            return Mismatch(path, hint, value, f"{name} is not an array", fix)
        if not reason:
            return None
        return Mismatch(path, hint, value, reason, is_array=eqx.is_array(value))

    return walk


def beartype_walk(hint: Hint) -> Walk:
    # Importing beartype is slow, so it waits for the first check.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException, BeartypeWarning

    conf, known = BeartypeConf(is_pep484_tower=True), hint
    if typing.get_origin(hint) is type and typing.get_args(hint):
        # beartype knows `type[A]` by its text, and would keep the first class named A.
        known = typing.Type[typing.get_args(hint)]  # noqa: UP006

    try:
        # beartype warns about older spellings of a hint when it first sees them.
        with ignoring(BeartypeWarning):
            is_bearable(None, known, conf=conf)
    except BeartypeException:  # a hint that it cannot check, such as a protocol
        return accept
    except Exception:  # a user's validator, which did not expect our `None`
        pass

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        try:
            fits = type(value) is hint or is_bearable(value, known, conf=conf)
        except jaxtyping.AnnotationError as error:  # from inside a `PyTree[...]`
            axes.unresolved.append((hint, error))
            return None
        return None if fits else Mismatch(path, hint, value)

    return walk


COLLECTIONS = (
    *(list, set, frozenset, collections.deque),
    *(abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet),
    *(abc.Collection, abc.Container, abc.Iterable, abc.Reversible),
    *(abc.KeysView, abc.ValuesView, abc.ItemsView, collections.Counter),
)
MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict, collections.ChainMap),
    *(abc.Mapping, abc.MutableMapping),
)

# The items of a container: for each its walk, its value, and its index or key.
_Items = Iterable[tuple[Walk, object, object]]


def _container_walk(hint: Hint, items: Callable[[Any], _Items | None]) -> Walk:
    """`items` returns `None` for a container of the wrong length."""
    origin: Hint = typing.get_origin(hint)

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        found = items(value) if isinstance(value, origin) else None
        if found is None:
            return Mismatch(path, hint, value)
        for walk_item, item, key in found:
            if mismatch := walk_item(item, f"{path}.{key}", axes):
                return mismatch
        return None

    return walk


def collection_walk(hint: Hint, item: Walk) -> Walk:
    def items(value: object) -> _Items:
        if item is accept or not isinstance(value, abc.Collection):
            return ()
        if isinstance(value, Iterator):  # looking at its items would use them up
            return ()
        return ((item, x, index) for index, x in enumerate(value))

    return _container_walk(hint, items)


def mapping_walk(hint: Hint, key: Walk, item: Walk) -> Walk:
    def items(value: abc.Mapping[object, object]) -> _Items:
        for k, x in value.items():
            yield key, k, k
            yield item, x, k

    return _container_walk(hint, items)


def tuple_walk(hint: Hint, declared: Sequence[Walk], repeated: int | None) -> Walk:
    """The walk at index `repeated` stands for any number of items."""

    def items(value: tuple[object, ...]) -> _Items | None:
        walks = list(declared)
        if repeated is not None:
            count = len(value) - len(declared) + 1
            walks[repeated : repeated + 1] = [declared[repeated]] * count
        if len(walks) != len(value):
            return None
        return zip(walks, value, range(len(value)), strict=True)

    return _container_walk(hint, items)


def leaves_walk(leaf: Walk, is_leaf: Callable[[object], bool]) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        for keys, x in jax.tree.leaves_with_path(value, is_leaf):
            if mismatch := leaf(x, below(path, keys), axes):
                if any(part.is_hidden and part.value is x for part in parts(value)):
                    return mismatch._replace(path=path, is_hidden=True)
                return mismatch
        return None

    return walk


def hidden_walk(field: Walk) -> Walk:
    """The walk of a `repr=False` field, whose error shows no value and no dict key."""

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        mismatch = field(value, path, axes)
        if mismatch is None:
            return None
        where = path if mismatch.path == path else f"{path}.{HIDDEN}"
        return mismatch._replace(path=where, is_hidden=True)

    return walk


def all_walk(*walks: Walk) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        for each in walks:
            if mismatch := each(value, path, axes):
                return mismatch
        return None

    return walk


def undone_if_refused(part: Walk) -> Walk:
    """Keep a walk that fails half-way from leaving its axis names bound."""

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        result = axes.attempt(part, value, path)
        return axes.adopt(result) if isinstance(result, Axes) else result

    return walk


def union_walk(hint: Hint, alternatives: Sequence[Walk], is_optional: bool) -> Walk:
    """If no alternative fits, report the one that came nearest."""

    def nearness(mismatch: Mismatch) -> tuple[int, bool, bool]:
        is_size = "size" in mismatch.reason
        return len(mismatch.path), mismatch.is_array, is_size

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        if value is None and is_optional:
            return None
        mismatches = []
        for alternative in alternatives:
            if (mismatch := alternative(value, path, axes)) is None:
                return None
            mismatches.append(mismatch)
        nearest = max(mismatches, key=nearness)
        if nearest.path != path:
            return nearest
        reason = nearest.reason if nearest.is_array else ""
        return nearest._replace(hint=hint, reason=reason)

    return walk
