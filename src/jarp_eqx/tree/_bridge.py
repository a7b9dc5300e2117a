"""Teach optree the node types that JAX knows, each when it is first seen."""

import collections
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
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

from jarp_eqx.tree._data import TOO_DEEP, PyTreeDef
from jarp_eqx.tree._walk import module_fields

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
    with _lock, warnings.catch_warnings(action="ignore"):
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
