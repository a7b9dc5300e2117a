"""Spread a prefix tree over the leaves of a full one."""

from typing import Any

from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._diff import differences
from jarp_eqx.tree._walk import children


def spread(prefix: Any, tree: Any, subject: str) -> list[tuple[Any, bool]]:
    """For each leaf of `tree`: its value in `prefix`, and if that is for it alone."""
    values, treedef = flatten(prefix, lambda node: node is None)
    try:
        subtrees = treedef.flatten_up_to(tree)
    except ValueError as error:
        found = (
            difference
            for difference in differences(prefix, tree)
            if difference.kind == "structure"
            and difference.left is not None
            and children(difference.left) is not None
        )
        raise ValueError(
            f"{subject} is not a prefix of the tree: {next(found, error)}"
        ) from None
    return [
        (value, leaf is subtree)
        for value, subtree in zip(values, subtrees, strict=True)
        for leaf in flatten(subtree)[0]
    ]
