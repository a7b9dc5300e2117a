"""Teach optree the node types that JAX knows, each when it is first seen."""

import collections
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import optree
from jax.tree_util import is_tree_node, tree_flatten

from jarp_eqx.tree._data import TOO_DEEP, PyTreeDef

_NAMESPACE = "jarp_eqx"
_UNORDERED = (dict, collections.defaultdict)
_known = {tuple, list, type(None), collections.OrderedDict, *_UNORDERED}
_lock = threading.Lock()


def _flatten_node(node: Any) -> tuple[list[Any], PyTreeDef]:
    is_child = itertools.count()  # 0 for the node itself
    return tree_flatten(node, lambda _: next(is_child) > 0)


def _unflatten_node(one_level: PyTreeDef, children: Any) -> Any:
    return one_level.unflatten(children)


def _register(cls: type) -> None:
    # optree warns when a named tuple is registered, but JAX may have its own rule.
    with _lock, warnings.catch_warnings(action="ignore"):
        if cls not in _known:
            optree.register_pytree_node(
                cls,
                _flatten_node,
                _unflatten_node,
                namespace=_NAMESPACE,
            )
            _known.add(cls)


def flatten_in_order(
    tree: Any, stop_at: Callable[[Any], bool] | None = None
) -> tuple[list[Any], optree.PyTreeSpec, list[Any]]:
    """Give JAX's leaves, a spec that restores dict order, and each dict's keys."""
    dict_keys = []

    def is_leaf(node: Any) -> bool:
        cls = type(node)
        if not is_tree_node(cls) or (stop_at is not None and stop_at(node)):
            return True
        if cls in _UNORDERED:
            dict_keys.append(tuple(node))
        elif cls not in _known:
            _register(cls)
        return False

    try:
        leaves, spec = optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
    except RecursionError:
        raise RecursionError(TOO_DEEP) from None
    return leaves, spec, dict_keys
