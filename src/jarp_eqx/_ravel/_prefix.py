"""Spread a prefix tree over the leaves of a full one."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import jax
from jaxtyping import PyTree

from jarp_eqx.tree._data import PyTreeDef, flatten
from jarp_eqx.tree._diff import differences
from jarp_eqx.tree._walk import children


def spread(prefix: PyTree, treedef: PyTreeDef) -> list[tuple[Any, int]] | None:
    """For each leaf, its value in `prefix` and that value's depth, or `None`."""
    flatten(prefix)  # refuses a cycle
    pairs, outer = jax.tree.flatten_with_path(prefix, lambda node: node is None)
    found, pending, values = [], [(outer, treedef)], iter(pairs)
    while pending:
        ours, theirs = pending.pop()
        if (node := ours.node_data()) is None:
            keys, value = next(values)
            found += [(value, len(keys))] * theirs.num_leaves
            continue
        inside = ours.children(), theirs.children()
        if node != theirs.node_data() or len(inside[0]) != len(inside[1]):
            return None
        pending += reversed([*zip(*inside, strict=True)])
    return found


def is_by_pattern(given: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether a value that is no prefix tree can be read as `{pattern: value}`."""
    return isinstance(given, Mapping) and all(
        isinstance(key, str) and not isinstance(value, Mapping)
        for key, value in given.items()
    )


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
