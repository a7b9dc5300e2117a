"""The one split of a tree: its arrays, and a `Skeleton` that holds all the rest."""

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import PyTreeDef, flatten, is_lookalike
from jarp_eqx._partition._metadata import (
    compares_by_identity,
    detach,
    fingerprint,
    has_parts,
    is_trackable,
    picklable,
)
from jarp_eqx._partition._optree import SORTED_DICTS, flatten_in_order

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
    has_lookalikes: bool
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
        has_lookalikes=any(map(is_lookalike, set(leaf_types))),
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


class Hole(enum.Enum):
    """Stands for an array in a pickled `Skeleton`."""

    ARRAY = 0


class Skeleton:
    """A tree without its arrays: hashable, picklable, and a PyTree with no leaves.

    Two skeletons are equal when they have the same nodes and the same metadata. As in
    JAX, the order of a dict does not count.

    Attributes:
        treedef: JAX's treedef of the whole tree.
        roles: Which leaves are arrays.
        metadata: The other leaves.
    """

    # These are set by `partition`, for a skeleton that is stored or given to a user.
    _ordered_treedef: PyTreeDef | None = None  # restores the order of dicts
    _dict_keys: tuple[Hashable, ...] = ()  # that order
    _copies_metadata = False  # whether each tree gets its own sets and lists
    node_types: frozenset[type] = frozenset()

    def __init__(
        self, treedef: PyTreeDef, roles: Roles, metadata: Sequence[Any]
    ) -> None:
        self.treedef = treedef
        self.roles = roles
        self.metadata = metadata

    @functools.cached_property
    def num_arrays(self) -> int:
        return sum(self.roles.is_array)

    @functools.cached_property
    def node_key(self) -> Hashable:
        return node_key(self.treedef)

    def leaves(self, arrays: Sequence[object]) -> Sequence[Any]:
        """All the leaves of the tree, with these values in the places of its arrays."""
        metadata = self.metadata
        if self._copies_metadata:
            metadata = map(detach, metadata)
        return self.roles.interleave((*arrays, *metadata))

    def unflatten(self, leaves: Iterable[object]) -> PyTree:
        if self._ordered_treedef is None:
            return self.treedef.unflatten(leaves)
        return self._ordered_treedef.unflatten(leaves)

    def fill(self, arrays: Sequence[object]) -> PyTree:
        """The tree, with these values in the places of its arrays."""
        return self.unflatten(self.leaves(arrays))

    def key(self) -> Hashable:
        """A key for a cache. It holds the `id`s of anchors, and keeps none alive."""
        leaves = map(leaf_key, self.metadata)
        return self.treedef, self.node_key, self.roles.is_array, *leaves

    def snapshot(self) -> "Skeleton":
        """A skeleton to store: it shares no set or list with any tree, old or new."""
        if not self.roles.has_containers:
            return self
        stored = Skeleton(self.treedef, self.roles, tuple(map(detach, self.metadata)))
        stored._copies_metadata = True
        return stored

    def inspect(
        self, types: Sequence[jax.ShapeDtypeStruct], look: Callable[[PyTree], _T]
    ) -> _T:
        """Call `look` on the tree when its arrays are gone, as for an error message.

        The tree holds tracers, since a node's constructor may refuse any stand-in.
        """
        results = []

        def run(tracers: Sequence[Array]) -> None:
            results.append(look(self.fill(tracers)))

        jax.eval_shape(run, types)
        return results[0]

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.key()

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def for_jit(self) -> tuple[Hashable, ...]:
        """What `==` lets pass, but a compiled program could tell apart."""
        may_have_changed = not is_trackable(self.metadata)
        return self._dict_keys, object() if may_have_changed else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __repr__(self) -> str:
        return f"Skeleton({self.num_arrays} arrays, {len(self.metadata)} other leaves)"

    def __deepcopy__(self, memo: dict[int, object]) -> "Skeleton":
        return self

    def __reduce__(self) -> tuple[Callable[[PyTree], "Skeleton"], tuple[PyTree]]:
        # The tree itself is stored, since the format of a treedef is not ours to keep.
        leaves = self.leaves([Hole.ARRAY] * self.num_arrays)
        return load, (self.unflatten(map(picklable, leaves)),)


jax.tree_util.register_pytree_node(
    Skeleton,
    lambda skeleton: ((), (skeleton, skeleton.for_jit)),
    lambda data, _: data[0],
)


def load(template: PyTree) -> Skeleton:
    """Open a pickled `Skeleton`."""
    is_hole = [leaf is Hole.ARRAY for leaf in jax.tree.leaves(template)]
    return partition(template, also=is_hole)[1]


# Pickles name these two there.
Hole.__module__ = load.__module__ = "jarp_eqx.tree._partition"


def split_leaves(
    leaves: Sequence[Any], treedef: PyTreeDef, also: Sequence[bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """`split`, for a tree that is already flattened."""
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


def split(
    tree: PyTree, also: Sequence[bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """Take the arrays out of a tree, and `also` each leaf that has a `True` there."""
    return split_leaves(*flatten(tree), also)


def partition(
    tree: PyTree, also: Sequence[bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """`split`, for a skeleton that outlives the call.

    The skeleton is a snapshot, and it gives back each dict in the user's order, where
    JAX's transforms sort the keys.
    """
    nodes: list[PyTree] = []
    leaves, ordered_treedef = flatten_in_order(tree, nodes.append)
    arrays, skeleton = split_leaves(leaves, jax.tree.structure(tree), also)
    skeleton = skeleton.snapshot()
    skeleton.node_types = frozenset(map(type, nodes))
    if not skeleton.node_types.isdisjoint(SORTED_DICTS):
        skeleton._ordered_treedef = ordered_treedef
        skeleton._dict_keys = tuple(
            tuple(node) for node in nodes if type(node) in SORTED_DICTS
        )
    return arrays, skeleton


@functools.lru_cache(maxsize=1024)
def module_fields(cls: type) -> Mapping[str, bool]:
    """The fields of a module, and whether Equinox keeps each in the treedef."""
    return {f.name: bool(f.metadata.get("static")) for f in dataclasses.fields(cls)}
