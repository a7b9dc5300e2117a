"""Which leaves `jax.lax` gets to trace, and how the rest gets past it."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import equinox as eqx
import jax

from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx.tree._data import NUMBERS, abstract, flatten, is_shaped
from jarp_eqx.tree._diff import Difference, differences
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._skeleton import TRACED_TYPES, same_nodes, split_leaves

_T = TypeVar("_T")

_TRACEABLE = (*TRACED_TYPES, *NUMBERS)


def is_module(node: Any) -> bool:
    return eqx.Module in type(node).__mro__  # far quicker than `isinstance` on an ABC


def traced_mask(tree: Any) -> list[bool]:
    """Mark the leaves that are arrays, or Python numbers outside any module."""
    mask = []
    for part in flatten(tree, is_module)[0]:
        if is_module(part):
            mask += [isinstance(leaf, TRACED_TYPES) for leaf in flatten(part)[0]]
        else:
            mask.append(isinstance(part, _TRACEABLE))
    return mask


class _Promote(Exception):
    """These Python numbers inside a module change, so they have to be traced."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions


def until_stable(attempt: Callable[[set[int]], _T]) -> _T:
    """Repeat an attempt at tracing until it has found every number that changes."""
    promoted: set[int] = set()
    while True:
        try:
            return attempt(promoted)
        except _Promote as found:
            promoted.update(found.positions)


class Boundary:
    """The form of the trees that cross one `jax.lax` boundary.

    JAX gets each tree with `None` for its metadata, so that its errors show paths.
    """

    def __init__(self, tree: Any, promoted: Collection[int] = ()) -> None:
        leaves, treedef = flatten(tree)
        self._mask = [flag or i in promoted for i, flag in enumerate(traced_mask(tree))]
        traced, skeleton = split_leaves(leaves, treedef, self._mask)
        self._skeleton = skeleton.snapshot()
        self._shapes = list(map(_shape_of, traced))

    def hollow(self, tree: Any) -> Any:
        """Drop the metadata of the tree that this boundary was made from."""
        pairs = zip(flatten(tree)[0], self._mask, strict=True)
        return self._skeleton.treedef.unflatten(
            x if keep else None for x, keep in pairs
        )

    def fill(self, hollow: Any) -> Any:
        return self._skeleton.fill(flatten(hollow)[0])

    def cross(self, tree: Any, between: str, *, fixed_shapes: bool = False) -> Any:
        """Drop the metadata of another tree, which must be the same as ours."""
        leaves, treedef = flatten(tree)
        if same_nodes(treedef, self._skeleton.treedef):
            known = self._skeleton.leaves(self._shapes)
            changed = [
                i
                for i, (old, new) in enumerate(zip(known, leaves, strict=True))
                if not (
                    isinstance(new, _TRACEABLE) if self._mask[i] else same(old, new)
                )
            ]
            if not changed:
                return self.hollow(tree)
            if all(
                isinstance(known[i], NUMBERS) and isinstance(leaves[i], _TRACEABLE)
                for i in changed
            ):
                raise _Promote(changed)
        raise self._mismatch(tree, between, fixed_shapes)

    def _mismatch(self, tree: Any, between: str, fixed_shapes: bool) -> TypeError:
        leaves, treedef = flatten(tree)
        pairs = zip(leaves, traced_mask(tree), strict=True)
        shaped = treedef.unflatten(_shape_of(x) if flag else x for x, flag in pairs)
        found = list(differences(self._skeleton.fill(self._shapes), shaped))
        for difference in found:
            if _moves_arrays(difference) or (
                fixed_shapes and difference.kind == "shape"
            ):
                return TypeError(
                    f"The arrays must keep their structure and shapes between "
                    f"{between}, but at {difference}."
                )
        changes = [d for d in found if d.kind in ("structure", "metadata")]
        # A number that changes may be one that could have been traced.
        changes.sort(key=lambda d: isinstance(d.left, NUMBERS))
        detail = changes[0] if changes else f"{self._skeleton.treedef} vs {treedef}"
        return MetadataChanged(f"metadata differs between {between} ({detail})")


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    return abstract(jax.typeof(leaf))


def _moves_arrays(difference: Difference) -> bool:
    leaves = flatten((difference.left, difference.right))[0]
    return difference.kind == "structure" and any(map(is_shaped, leaves))
