"""Make one tree of several that differ only in their arrays."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import equinox as eqx
from jax.typing import ArrayLike

from jarp_eqx.tree._bridge import flatten_in_order
from jarp_eqx.tree._data import PyTreeDef, flatten, from_numpy
from jarp_eqx.tree._diff import Difference, first_difference
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._skeleton import node_key
from jarp_eqx.tree._walk import leaf_paths, shown

_T = TypeVar("_T")


def merge(
    trees: Sequence[_T], on_arrays: Callable[[list[ArrayLike]], object], advice: str
) -> _T:
    """Apply `on_arrays` to the arrays at each path. Errors end with the `advice`."""
    rows, treedefs = zip(*map(flatten, trees), strict=True)
    key = node_key(treedefs[0])
    for tree, treedef in zip(trees[1:], treedefs[1:], strict=True):
        if treedef != treedefs[0] or node_key(treedef) != key:
            raise ValueError(f"{first_difference(trees[0], tree)}. {advice}")

    def merged(index: int, leaves: Sequence[object]) -> object:
        if any(map(eqx.is_array, leaves)) and all(map(eqx.is_array_like, leaves)):
            try:
                return on_arrays(list(map(from_numpy, leaves)))
            except (TypeError, ValueError) as error:
                place = f"At {shown(leaf_paths(trees[0])[index])}"
                if type(error) in (TypeError, ValueError):
                    raise type(error)(f"{place}: {error}") from None
                error.add_note(f"{place}.")
                raise
        for leaf in leaves[1:]:
            if not same(leaves[0], leaf):
                path = leaf_paths(trees[0])[index]
                difference = Difference(path, "metadata", leaves[0], leaf)
                raise ValueError(f"{difference}. {advice}")
        return leaves[0]

    columns = enumerate(zip(*rows, strict=True))
    spec: PyTreeDef = flatten_in_order(trees[0]).spec
    return spec.unflatten([merged(*column) for column in columns])
