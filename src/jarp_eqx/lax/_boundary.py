"""Which leaves `jax.lax` gets to trace, and how the rest gets past it."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from jarp_eqx._transforms._errors import posing_as
from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx._transforms._signature import positional_names
from jarp_eqx.tree._data import NUMBERS, abstract, flatten, is_shaped
from jarp_eqx.tree._diff import Difference, differences, first_difference
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._skeleton import TRACED_TYPES, same_nodes, split_leaves
from jarp_eqx.tree._walk import leaf_paths

_T = TypeVar("_T")


def is_number(leaf: Any) -> bool:
    """Whether this is a Python number, or the symbolic length that stands for one."""
    return isinstance(leaf, NUMBERS) or jax.export.is_symbolic_dim(leaf)


def _is_traceable(leaf: object) -> bool:
    return isinstance(leaf, TRACED_TYPES) or is_number(leaf)


def is_module(node: object) -> bool:
    return eqx.Module in type(node).__mro__  # far quicker than `isinstance` on an ABC


def traced_mask(tree: PyTree) -> list[bool]:
    """Mark the leaves that are arrays, or Python numbers outside any module."""
    mask = []
    for part in flatten(tree, is_module)[0]:
        if is_module(part):
            mask += [isinstance(leaf, TRACED_TYPES) for leaf in flatten(part)[0]]
        else:
            mask.append(_is_traceable(part))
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


def as_callback(
    fn: Callable[..., object], run: Callable[..., _T], num_arguments: int
) -> Callable[..., _T]:
    """Make JAX's errors about `run` name the user's `fn` and its arguments."""
    return posing_as(fn, run, positional_names(fn, num_arguments))


@dataclasses.dataclass
class TracedLeaves:
    """The traced leaves of a tree, which JAX gets in its place.

    No node of the user's is rebuilt without its metadata, yet errors show their paths.
    """

    leaves: Sequence[Array]
    paths: tuple[str, ...]


jax.tree_util.register_pytree_with_keys(
    TracedLeaves,
    lambda node: (zip(node.paths, node.leaves, strict=True), node.paths),
    lambda paths, leaves: TracedLeaves(list(leaves), paths),
    lambda node: (node.leaves, node.paths),
)


class Boundary:
    """The form of the trees that cross one `jax.lax` boundary, made from the first."""

    def __init__(self, tree: PyTree, promoted: Collection[int] = ()) -> None:
        leaves, treedef = flatten(tree)
        self._mask = [flag or i in promoted for i, flag in enumerate(traced_mask(tree))]
        traced, skeleton = split_leaves(leaves, treedef, self._mask)
        self._skeleton = skeleton.snapshot()
        self._types = list(map(jax.typeof, traced))
        paths = compress(leaf_paths(tree), self._mask)
        self._paths = tuple(path and f".{path}" for path in paths)

    def take(self, tree: PyTree) -> TracedLeaves:
        """The traced leaves of the tree that this boundary was made from."""
        return TracedLeaves(list(compress(flatten(tree)[0], self._mask)), self._paths)

    def fill(self, traced: TracedLeaves) -> PyTree:
        return self._skeleton.fill(traced.leaves)

    def cross(
        self, tree: PyTree, between: str, *, fixed_shapes: bool = False
    ) -> TracedLeaves:
        """Take the traced leaves of another tree, whose metadata must be the same."""
        leaves, treedef = flatten(tree)
        if same_nodes(treedef, self._skeleton.treedef):
            known = self._skeleton.leaves(self._types)
            changed = [
                i
                for i, (old, new) in enumerate(zip(known, leaves, strict=True))
                if not (_is_traceable(new) if self._mask[i] else same(old, new))
            ]
            if not changed:
                return TracedLeaves(list(compress(leaves, self._mask)), self._paths)
            if all(is_number(known[i]) and _is_traceable(leaves[i]) for i in changed):
                raise _Promote(changed)
        raise self._mismatch(tree, between, fixed_shapes)

    def _mismatch(self, tree: PyTree, between: str, fixed_shapes: bool) -> TypeError:
        def explain(ours: PyTree, theirs: PyTree) -> TypeError:
            found = list(differences(ours, theirs))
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
            changes.sort(key=lambda d: is_number(d.left))
            detail = changes[0] if changes else first_difference(ours, theirs)
            return MetadataChanged(f"metadata differs between {between} ({detail})")

        other = Boundary(tree)
        return self._inspect(lambda a: other._inspect(lambda b: explain(a, b)))

    def _inspect(self, explain: Callable[[PyTree], _T]) -> _T:
        return self._skeleton.inspect(list(map(abstract, self._types)), explain)


def _moves_arrays(difference: Difference) -> bool:
    leaves = flatten((difference.left, difference.right))[0]
    return difference.kind == "structure" and any(map(is_shaped, leaves))
