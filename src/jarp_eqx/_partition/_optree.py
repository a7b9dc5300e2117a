"""Flattening with optree, which unlike JAX restores the order of dicts.

optree learns each node type that JAX knows when it first sees one.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import optree
from jax.tree_util import is_tree_node, tree_flatten
from jaxtyping import PyTree

from jarp_eqx._internals import ignoring
from jarp_eqx._partition._arrays import TOO_DEEP, PyTreeDef

# JAX sorts the keys of these when it flattens them.
SORTED_DICTS = (dict, collections.defaultdict)

_NAMESPACE = "jarp_eqx"
_known_types = {tuple, list, type(None), collections.OrderedDict, *SORTED_DICTS}
_lock = threading.Lock()


def flatten_node(node: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    """A node's children, and the treedef of that one level."""
    visits = itertools.count()  # the first visit is to the node itself
    return tree_flatten(node, is_leaf=lambda _: next(visits) > 0)


def _unflatten_node(one_level: PyTreeDef, children: Iterable[PyTree]) -> PyTree:
    return one_level.unflatten(children)


def _register(cls: type) -> None:
    # optree warns when a named tuple is registered, but JAX may have its own rule.
    with _lock, ignoring(UserWarning, "PyTree type"):
        if cls not in _known_types:
            optree.register_pytree_node(
                cls, flatten_node, _unflatten_node, namespace=_NAMESPACE
            )
            _known_types.add(cls)


def flatten_in_order(
    tree: PyTree, stop_at: Callable[[Any], object] | None = None
) -> tuple[list[Any], PyTreeDef]:
    """JAX's leaves, with a treedef of optree's that keeps the order of dicts.

    `stop_at` is called on each node, and a node that it accepts counts as a leaf.
    """

    def is_leaf(node: PyTree) -> bool:
        cls = type(node)
        if not is_tree_node(cls) or (stop_at is not None and stop_at(node)):
            return True
        if cls not in _known_types:
            _register(cls)
        return False

    try:
        return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
    except RecursionError:
        raise RecursionError(TOO_DEEP) from None
