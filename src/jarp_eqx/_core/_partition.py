"""Partitioning with optree, which unlike JAX keeps the order of dicts.

optree learns each node type that JAX knows when it first sees one.
"""

import collections
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optree
from jax.tree_util import (
    DictKey,
    GetAttrKey,
    KeyPath,
    SequenceKey,
    is_tree_node,
    tree_flatten,
    tree_flatten_with_path,
)
from jaxtyping import PyTree

from jarp_eqx._core._arrays import TOO_DEEP, PyTreeDef
from jarp_eqx._core._metadata import is_trackable, picklable
from jarp_eqx._core._skeleton import Skeleton, module_fields, split_leaves
from jarp_eqx._internals import ignoring
from jarp_eqx._text import short

_NAMESPACE = "jarp_eqx"
_UNORDERED = (dict, collections.defaultdict)
_known = {tuple, list, type(None), collections.OrderedDict, *_UNORDERED}
_lock = threading.Lock()


def flatten_node(node: PyTree) -> tuple[list[PyTree], PyTreeDef, list[Hashable] | None]:
    """A node's children, treedef and keys. A module's keys follow from its class."""
    is_child = itertools.count()  # 0 for the node itself
    if eqx.Module in type(node).__mro__:
        return *tree_flatten(node, lambda _: next(is_child) > 0), None
    pairs, one_level = tree_flatten_with_path(node, lambda _: next(is_child) > 0)
    return [child for _, child in pairs], one_level, [keys[0] for keys, _ in pairs]


def _unflatten_node(one_level: PyTreeDef, children: Iterable[PyTree]) -> PyTree:
    return one_level.unflatten(children)


def _register(cls: type) -> None:
    # optree warns when a named tuple is registered, but JAX may have its own rule.
    with _lock, ignoring(UserWarning, "PyTree type"):
        if cls not in _known:
            optree.register_pytree_node(
                cls,
                flatten_node,
                _unflatten_node,
                path_entry_type=optree.PyTreeEntry,
                namespace=_NAMESPACE,
            )
            _known.add(cls)


class Flat(NamedTuple):
    """JAX's leaves of a tree, with a spec that restores the order of its dicts."""

    leaves: list[Any]
    spec: optree.PyTreeSpec
    dict_keys: list[tuple[Hashable, ...]]
    node_types: set[type]


def flatten_in_order(
    tree: PyTree, stop_at: Callable[[object], bool] | None = None
) -> Flat:
    dict_keys, node_types = [], set()

    def is_leaf(node: PyTree) -> bool:
        cls = type(node)
        if not is_tree_node(cls) or (stop_at is not None and stop_at(node)):
            return True
        node_types.add(cls)
        if cls in _UNORDERED:
            dict_keys.append(tuple(node))
        elif cls not in _known:
            _register(cls)
        return False

    try:
        leaves, spec = optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
    except RecursionError:
        raise RecursionError(TOO_DEEP) from None
    return Flat(leaves, spec, dict_keys, node_types)


def key_paths(spec: optree.PyTreeSpec) -> list[KeyPath]:
    """JAX's key path for each leaf, found without building the tree."""

    def key(entry: optree.PyTreeEntry) -> Hashable:
        if isinstance(entry, optree.MappingEntry):
            return DictKey(entry.entry)
        if issubclass(entry.type, eqx.Module):
            names = [n for n, static in module_fields(entry.type).items() if not static]
            return GetAttrKey(names[entry.entry])
        is_sequence = isinstance(entry, optree.SequenceEntry)
        return SequenceKey(entry.entry) if is_sequence else entry.entry

    return [tuple(map(key, accessor)) for accessor in spec.accessors()]


class Hole(enum.Enum):
    """Where an array was."""

    ARRAY = 0


class Static:
    """The hashable half of a partition: everything but the arrays.

    Its skeleton has optree's spec, which restores the order of dicts. Equality and
    other trees are judged by JAX's `treedef`, which ignores that order.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        treedef: PyTreeDef | None,
        dict_keys: Sequence[Hashable],
    ) -> None:
        self.skeleton = skeleton.snapshot()
        self._treedef = treedef
        self.dict_keys = tuple(dict_keys)

    @functools.cached_property
    def num_arrays(self) -> int:
        return sum(self.skeleton.roles.is_array)

    @functools.cached_property
    def treedef(self) -> PyTreeDef:
        if self._treedef is not None:
            return self._treedef
        return jax.tree.structure(self.skeleton.fill([Hole.ARRAY] * self.num_arrays))

    @functools.cached_property
    def jax_skeleton(self) -> Skeleton:
        return Skeleton(self.treedef, self.skeleton.roles, self.skeleton.metadata)

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.jax_skeleton.key()

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def for_jit(self) -> tuple[Hashable, ...]:
        """What `==` lets pass, but a compiled program could tell apart."""
        may_have_changed = not is_trackable(self.skeleton.metadata)
        return self.dict_keys, object() if may_have_changed else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        metadata = short(list(self.skeleton.metadata))
        return f"Static({self.num_arrays} arrays, metadata={metadata})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Static":
        return self

    def __reduce__(self) -> tuple[Callable[[PyTree], "Static"], tuple[PyTree]]:
        # The tree itself is stored, since the format of a treedef is not ours to keep.
        leaves = self.skeleton.leaves([Hole.ARRAY] * self.num_arrays)
        return load, (self.skeleton.treedef.unflatten(map(picklable, leaves)),)


jax.tree_util.register_pytree_node(
    Static, lambda static: ((), (static, static.for_jit)), lambda data, _: data[0]
)


def load(template: PyTree) -> Static:
    holes = partition_with(template, lambda leaves: [x is Hole.ARRAY for x in leaves])
    return holes[1]


# Pickles name these two there.
Hole.__module__ = load.__module__ = "jarp_eqx.tree._partition"


def partition_with(
    tree: PyTree, also: Callable[[list[Any]], Sequence[bool]] | None
) -> tuple[list[Any], Static]:
    """Partition, counting as arrays `also` the leaves that the function marks."""
    flat = flatten_in_order(tree)
    return partition_flat(tree, flat, also and also(flat.leaves))


def partition_flat(
    tree: PyTree, flat: Flat, also: Sequence[bool] | None
) -> tuple[list[Any], Static]:
    arrays, skeleton = split_leaves(flat.leaves, flat.spec, also)
    # A second flatten can wait, unless doing it later would run a user's constructor.
    can_wait = all(map(_unflattens_plainly, flat.node_types))
    treedef = None if can_wait else jax.tree.structure(tree)
    return arrays, Static(skeleton, treedef, flat.dict_keys)


@functools.lru_cache(maxsize=1024)
def _unflattens_plainly(cls: type) -> bool:
    return cls.__module__ == "builtins" or issubclass(cls, eqx.Module)
