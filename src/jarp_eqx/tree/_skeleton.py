"""The boundary between arrays and metadata: a tree, less its arrays."""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from jarp_eqx._text import short
from jarp_eqx.tree._data import PyTreeDef, flatten
from jarp_eqx.tree._metadata import (
    EXACT_TYPES,
    Box,
    compares_by_identity,
    detach,
    fingerprint,
    has_parts,
)

ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
TRACED_TYPES = (*ARRAY_TYPES, jax.Ref)  # what JAX's own transforms always trace


def _is_anchor(cls: type) -> bool:
    """Whether a cache can know values of this type by id, and watch them die."""
    return compares_by_identity(cls) and cls.__weakrefoffset__ != 0


def _needs_fingerprint(cls: type) -> bool:
    """Whether `==` alone could take two different values of this type for the same."""
    return not (cls in EXACT_TYPES or compares_by_identity(cls) or issubclass(cls, Box))


class Roles(NamedTuple):
    """All that follows from the types of a tree's leaves, as masks for `compress`."""

    signature: tuple[type | None, ...]
    is_array: tuple[bool, ...]
    is_metadata: tuple[bool, ...]
    # These three divide the metadata.
    by_value: tuple[bool, ...]
    by_id: tuple[bool, ...]
    by_fingerprint: tuple[bool, ...]
    has_metadata: bool
    has_containers: bool
    has_numpy: bool
    interleave: Callable[[Sequence[Any]], Sequence[Any]]


@functools.lru_cache(maxsize=512)
def roles_of(leaf_types: tuple[type, ...]) -> Roles:
    is_array = tuple(issubclass(cls, ARRAY_TYPES) for cls in leaf_types)
    is_metadata = tuple(not flag for flag in is_array)
    metadata_types = list(compress(leaf_types, is_metadata))
    by_id = tuple(map(_is_anchor, metadata_types))
    by_fingerprint = tuple(map(_needs_fingerprint, metadata_types))
    positions = range(len(leaf_types))
    arrays_first = sorted(positions, key=is_metadata.__getitem__)
    order = sorted(positions, key=arrays_first.__getitem__)
    return Roles(
        tuple(None if a else t for t, a in zip(leaf_types, is_array, strict=True)),
        is_array,
        is_metadata,
        tuple(not (a or b) for a, b in zip(by_id, by_fingerprint, strict=True)),
        by_id,
        by_fingerprint,
        has_metadata=bool(metadata_types),
        has_containers=any(map(has_parts, set(metadata_types))),
        has_numpy=any(issubclass(cls, np.ndarray) for cls in leaf_types),
        interleave=operator.itemgetter(*order) if len(order) > 1 else tuple,
    )


def _node_values(treedef: PyTreeDef) -> list[Any]:
    values: list[Any] = []

    def visit(_: Any, data: Any) -> None:
        if type(data) is tuple or type(data) is list:
            values.extend(data)
        elif data is not None:
            values.append(data)

    treedef.walk(visit, id, range(treedef.num_leaves))
    return values


@functools.lru_cache(maxsize=512)
def _fingerprint_mask(value_types: tuple[type, ...]) -> tuple[bool, ...]:
    return tuple(map(_needs_fingerprint, value_types))


def node_key(treedef: PyTreeDef) -> Hashable:
    """What `==` on treedefs misses: it takes a static `1` or a key `1` for `1.0`."""
    values = _node_values(treedef)
    value_types = tuple(map(type, values))
    delicate = compress(values, _fingerprint_mask(value_types))
    return value_types, tuple(map(fingerprint, delicate))


def needs_node_key(treedef: PyTreeDef) -> bool:
    return any(
        isinstance(value, int) or _needs_fingerprint(type(value))
        for value in _node_values(treedef)
    )


def same_nodes(a: PyTreeDef, b: PyTreeDef) -> bool:
    return a == b and node_key(a) == node_key(b)


class Skeleton:
    """A tree's definition and metadata, ready to take arrays back in."""

    __slots__ = ("_metadata", "roles", "treedef")

    def __init__(self, treedef: Any, roles: Roles, metadata: tuple[Any, ...]) -> None:
        self.treedef = treedef
        self.roles = roles
        self._metadata = metadata

    def metadata(self) -> tuple[Any, ...]:
        """The metadata leaves, copied where the caller could change them."""
        if self.roles.has_containers:
            return tuple(map(detach, self._metadata))
        return self._metadata

    def leaves(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.roles.interleave((*arrays, *self.metadata()))

    def fill(self, arrays: Sequence[Any]) -> Any:
        return self.treedef.unflatten(self.leaves(arrays))

    def key(self) -> Hashable:
        """With `node_key`, this identifies the skeleton while its `anchors` live."""
        roles, metadata = self.roles, self._metadata
        return (
            self.treedef,
            roles.signature,
            *compress(metadata, roles.by_value),
            *map(id, compress(metadata, roles.by_id)),
            *map(fingerprint, compress(metadata, roles.by_fingerprint)),
        )

    def anchors(self) -> list[Any]:
        """The functions and objects that `key` knows by id and does not keep alive."""
        return [anchor for value in self._metadata for anchor in _anchors(value)]

    def snapshot(self) -> "Skeleton":
        """A copy that is safe to store: later changes to the tree do not reach it."""
        return Skeleton(self.treedef, self.roles, self.metadata())

    def weakened(self, anchor_ids: Collection[int]) -> "WeakSkeleton":
        """A snapshot that does not keep the given anchors alive."""
        metadata = (
            _Weak(value) if any(id(a) in anchor_ids for a in _anchors(value)) else value
            for value in self.metadata()
        )
        return WeakSkeleton(self.treedef, self.roles, tuple(metadata))


def _anchors(value: Any) -> list[Any]:
    if type(value) is types.MethodType:
        parts = [value.__self__, value.__func__]
        return parts if all(type(part).__weakrefoffset__ for part in parts) else []
    return [value] if _is_anchor(type(value)) else []


class Freed:
    """Stands where a weakly held function was, and looks as it did."""

    def __init__(self, look: str) -> None:
        self.look = look

    def __repr__(self) -> str:
        return self.look

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ReferenceError(
            f"JAX called {self.look} after it was freed. Keep it in a variable."
        )


class _Weak:
    __slots__ = ("freed", "parts")

    def __init__(self, value: Any) -> None:
        self.parts = list(map(weakref.ref, _anchors(value)))
        self.freed = Freed(short(value))

    def get(self) -> Any:
        parts: list[Any] = [part() for part in self.parts]
        if any(part is None for part in parts):
            return self.freed
        return parts[0] if len(parts) == 1 else types.MethodType(*parts[::-1])


@jax.tree_util.register_static
class WeakSkeleton(Skeleton):
    """A skeleton for caches. Having no leaves, it also carries metadata out of jit."""

    __slots__ = ("_has_weak",)

    def __init__(self, treedef: Any, roles: Roles, metadata: tuple[Any, ...]) -> None:
        super().__init__(treedef, roles, metadata)
        self._has_weak = _Weak in map(type, metadata)

    def metadata(self) -> tuple[Any, ...]:
        metadata = super().metadata()
        if self._has_weak:
            return tuple(v.get() if type(v) is _Weak else v for v in metadata)
        return metadata


def split_leaves(
    leaves: Sequence[Any], treedef: Any, also: Sequence[bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """Take out of a flattened tree its arrays, and `also` the leaves marked there."""
    leaf_types = map(type, leaves)
    if also is not None:
        pairs = zip(leaf_types, also, strict=True)
        leaf_types = (jax.Array if taken else cls for cls, taken in pairs)
    roles = roles_of(tuple(leaf_types))
    metadata = tuple(compress(leaves, roles.is_metadata))
    return list(compress(leaves, roles.is_array)), Skeleton(treedef, roles, metadata)


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """Take the arrays out of a tree."""
    return split_leaves(*flatten(tree))
