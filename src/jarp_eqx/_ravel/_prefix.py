"""Spread a prefix tree over the leaves of a full one."""

from typing import Any

import jax
from jaxtyping import PyTree

from jarp_eqx.tree._data import PyTreeDef, flatten
from jarp_eqx.tree._diff import differences
from jarp_eqx.tree._walk import children


def spread(prefix: PyTree, treedef: PyTreeDef) -> list[tuple[Any, int]] | None:
    """For each leaf: its value in `prefix`, and the depth of that. Or `None`."""
    flatten(prefix)  # refuses a cycle
    pairs, outer = jax.tree.flatten_with_path(prefix, lambda node: node is None)
    found, pending, values = [], [(outer, treedef)], iter(pairs)
    while pending:
        ours, theirs = pending.pop()
        if (node := ours.node_data()) is None:
            keys, value = next(values)
            found += [(value, len(keys))] * theirs.num_leaves
        elif node == theirs.node_data() and len(ours.children()) == len(
            theirs.children()
        ):
            pending += reversed([*zip(ours.children(), theirs.children(), strict=True)])
        else:
            return None
    return found


def no_prefix(subject: str, prefix: PyTree, tree: PyTree) -> ValueError:
    found = (
        str(difference)
        for difference in differences(prefix, tree)
        if difference.kind == "structure"
        and difference.left is not None
        and children(difference.left) is not None
    )
    detail = next(found, "its static fields differ")
    return ValueError(f"{subject} is not a prefix of the tree: {detail}.")
