"""The boundary between arrays and metadata: a tree, less its arrays."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import PyTreeDef, flatten
from jarp_eqx._core._metadata import (
    compares_by_identity,
    detach,
    fingerprint,
    has_parts,
)

_T = TypeVar("_T")


ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
TRACED_TYPES = (*ARRAY_TYPES, jax.Ref)  # what JAX's own transforms always trace


def getter(keys: Sequence[int]) -> Callable[[Sequence[_T]], Sequence[_T]]:
    """`operator.itemgetter`, but giving a sequence for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return operator.itemgetter(slice(keys[0], keys[0] + 1) if keys else slice(0))


class Roles(NamedTuple):
    """Which leaves of a tree are arrays, worked out once for each list of types."""

    is_array: tuple[bool, ...]
    is_metadata: tuple[bool, ...]
    has_metadata: bool
    has_containers: bool
    has_numpy: bool
    # Puts `(*arrays, *metadata)` back in the order of the leaves.
    interleave: Callable[[Sequence[Any]], Sequence[Any]]


@functools.lru_cache(maxsize=512)
def roles_of(leaf_types: tuple[type, ...]) -> Roles:
    is_array = tuple(issubclass(cls, ARRAY_TYPES) for cls in leaf_types)
    is_metadata = tuple(not flag for flag in is_array)
    positions = range(len(leaf_types))
    arrays_first = sorted(positions, key=is_metadata.__getitem__)
    return Roles(
        is_array,
        is_metadata,
        has_metadata=any(is_metadata),
        has_containers=any(map(has_parts, set(leaf_types))),
        has_numpy=any(issubclass(cls, np.ndarray) for cls in leaf_types),
        interleave=getter(sorted(positions, key=arrays_first.__getitem__)),
    )


def node_data(treedef: PyTreeDef) -> list[object]:
    """What the nodes of a tree hold beside their children."""
    found = []

    def visit(_: object, data: object) -> None:
        # A dict's keys are mostly strings, for which `==` is enough.
        if data is not None and not (
            type(data) is list and {*map(type, data)} <= {str}
        ):
            found.append(data)

    treedef.walk(visit, id, range(treedef.num_leaves))
    return found


def node_key(treedef: PyTreeDef) -> Hashable:
    """What `==` on treedefs misses: it takes a static `1` or a key `1` for `1.0`."""
    return tuple(map(fingerprint, node_data(treedef)))


def anchors(leaf: Any) -> tuple[object, ...]:
    """The objects whose identity is all there is to this leaf, such as a function.

    A cache knows them by id, so as not to keep them alive, and watches them die.
    """
    if type(leaf) is types.MethodType:
        parts: tuple[Any, ...] = leaf.__self__, leaf.__func__
    elif type(leaf).__weakrefoffset__ and compares_by_identity(type(leaf)):
        parts = (leaf,)
    else:
        return ()
    return parts if all(type(part).__weakrefoffset__ for part in parts) else ()


def leaf_key(leaf: object) -> Hashable:
    """A fingerprint that keeps no anchor alive, and so holds only while they live."""
    if type(leaf) is str:
        return leaf
    return tuple(map(id, anchors(leaf))) or fingerprint(leaf)


class Skeleton:
    """A tree's definition and metadata, ready to take arrays back in."""

    __slots__ = ("_copies", "_node_key", "metadata", "roles", "treedef")

    def __init__(
        self,
        treedef: PyTreeDef,
        roles: Roles,
        metadata: Sequence[Any],
        copies: bool = False,
    ) -> None:
        self.treedef = treedef
        self.roles = roles
        self.metadata = metadata
        self._copies = copies
        self._node_key: Hashable | None = None

    @property
    def node_key(self) -> Hashable:
        if self._node_key is None:
            self._node_key = node_key(self.treedef)
        return self._node_key

    def leaves(self, arrays: Sequence[object]) -> Sequence[Any]:
        metadata = map(detach, self.metadata) if self._copies else self.metadata
        return self.roles.interleave((*arrays, *metadata))

    def fill(self, arrays: Sequence[object]) -> PyTree:
        return self.treedef.unflatten(self.leaves(arrays))

    def key(self) -> Hashable:
        """Equal for the same nodes and metadata, while the leaves' `anchors` live."""
        leaves = map(leaf_key, self.metadata)
        return self.treedef, self.node_key, self.roles.is_array, *leaves

    def snapshot(self) -> "Skeleton":
        """A skeleton to store: it shares no set or list with any tree, old or new."""
        if not self.roles.has_containers:
            return self
        metadata = tuple(map(detach, self.metadata))
        return Skeleton(self.treedef, self.roles, metadata, copies=True)

    def inspect(
        self, shapes: Sequence[jax.ShapeDtypeStruct], explain: Callable[[PyTree], _T]
    ) -> _T:
        """Call `look` on the tree when its arrays are gone, as for an error message.

        The tree holds tracers, since a node's constructor may refuse any stand-in.
        """
        found = []

        def run(tracers: Sequence[Array]) -> None:
            found.append(explain(self.fill(tracers)))

        jax.eval_shape(run, shapes)
        return found[0]


def split_leaves(
    leaves: Sequence[Any], treedef: PyTreeDef, also: Sequence[bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """Take out of a flattened tree its arrays, and `also` the leaves marked there."""
    leaf_types = map(type, leaves)
    if also is not None:
        pairs = zip(leaf_types, also, strict=True)
        leaf_types = (
            jax.Array if taken and cls is not np.ndarray else cls
            for cls, taken in pairs
        )
    roles = roles_of(tuple(leaf_types))
    metadata = tuple(compress(leaves, roles.is_metadata))
    return list(compress(leaves, roles.is_array)), Skeleton(treedef, roles, metadata)


def split(tree: PyTree) -> tuple[list[Any], Skeleton]:
    """Take the arrays out of a tree."""
    return split_leaves(*flatten(tree))


@functools.lru_cache(maxsize=1024)
def module_fields(cls: type) -> Mapping[str, bool]:
    """The fields of a module, and whether Equinox keeps each in the treedef."""
    return {f.name: bool(f.metadata.get("static")) for f in dataclasses.fields(cls)}
