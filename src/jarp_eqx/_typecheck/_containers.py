"""Walks made of other walks. They reach every item, where beartype samples one."""

import collections
import typing
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jarp_eqx._typecheck._annotations import Hint
from jarp_eqx._typecheck._axes import Axes, Walk
from jarp_eqx._typecheck._leaves import accept
from jarp_eqx._typecheck._mismatch import Mismatch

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
            if mismatch := walk_item(item, f"{path}[{key!r}]", axes):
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


def tuple_walk(hint: Hint, parts: Sequence[Walk], repeated: int | None) -> Walk:
    """The part at index `repeated` stands for any number of items."""

    def items(value: tuple[object, ...]) -> _Items | None:
        walks = list(parts)
        if repeated is not None:
            count = len(value) - len(parts) + 1
            walks[repeated : repeated + 1] = [parts[repeated]] * count
        if len(walks) != len(value):
            return None
        return zip(walks, value, range(len(value)), strict=True)

    return _container_walk(hint, items)


def leaves_walk(leaf: Walk, is_leaf: Callable[[object], bool]) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        for keys, x in jax.tree.leaves_with_path(value, is_leaf):
            if mismatch := leaf(x, path + jax.tree_util.keystr(keys), axes):
                return mismatch
        return None

    return walk


def all_walk(*parts: Walk) -> Walk:
    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        return next(filter(None, (part(value, path, axes) for part in parts)), None)

    return walk


def undone_if_refused(part: Walk) -> Walk:
    """Keep a walk that fails half-way from leaving its axis names bound."""

    def walk(value: object, path: str, axes: Axes) -> Mismatch | None:
        result = axes.attempt(part, value, path)
        return axes.adopt(result) if isinstance(result, Axes) else result

    return walk


def union_walk(hint: Hint, alternatives: Sequence[Walk], is_optional: bool) -> Walk:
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
