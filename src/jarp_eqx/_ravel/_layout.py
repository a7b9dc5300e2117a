"""The static half of a `Structure`, and how other trees are read against it."""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
import jax.tree_util as jtu
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._ravel._join import is_on_device
from jarp_eqx._ravel._kept import restore
from jarp_eqx._ravel._plan import Plan, Shape
from jarp_eqx._text import short
from jarp_eqx.tree._bridge import key_paths
from jarp_eqx.tree._diff import Difference, differences
from jarp_eqx.tree._guard import Guard, guard_for
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._partition import Static
from jarp_eqx.tree._skeleton import node_key, roles_of
from jarp_eqx.tree._walk import path_text, shown

_T = TypeVar("_T")

MISMATCH = "The tree does not match the one that was ravelled (recorded vs given)"


_shape_of = operator.attrgetter("aval.shape")  # quicker than `shape`, a Python property


class Layout:
    """Which tree a `Structure` is about, and which of its arrays are in the vector.

    The `Plan` is kept apart because JAX's caches hold it, and must hold no metadata.
    """

    def __init__(
        self,
        static: Static,
        array_shapes: tuple[Shape, ...],
        selected: tuple[bool, ...],
        plan: Plan,
    ) -> None:
        self.static = static
        self.array_shapes, self.selected = array_shapes, selected  # for each array
        self.plan = plan
        self._reads = 0
        self._known: tuple[Guard, tuple[Shape, ...], list[bool]] | None = None

    def __repr__(self) -> str:
        return f"<layout of {self.plan.size} {self.plan.dtype} entries>"

    def __hash__(self) -> int:
        return hash((self.static, self.plan))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (
            (self.static, self.array_shapes, self.selected, self.plan)
            == (other.static, other.array_shapes, other.selected, other.plan)
        )

    @functools.cached_property
    def in_vector(self) -> list[bool]:
        """For each leaf of the tree, whether it is in the vector."""
        selected = iter(self.selected)
        return [flag and next(selected) for flag in self.static.skeleton.roles.is_array]

    @functools.cached_property
    def leaf_paths(self) -> list[str]:
        keys = key_paths(self.static.skeleton.treedef)
        texts = list(map(path_text, keys))
        counts = collections.Counter(texts)  # a dict key may itself hold a dot
        pairs = zip(texts, keys, strict=True)
        return [text if counts[text] == 1 else jtu.keystr(k) for text, k in pairs]

    @functools.cached_property
    def paths(self) -> list[str]:
        return list(compress(self.leaf_paths, self.in_vector))

    def path_of(self, index: int) -> str:
        return shown(self.paths[index])

    def arrays(self, chosen: Sequence[Any], kept: Sequence[Any]) -> Sequence[Any]:
        if not kept:
            return chosen
        sources = map(restore, kept), iter(chosen)
        return [next(sources[flag]) for flag in self.selected]

    def inspect(self, look: Callable[[PyTree], _T]) -> _T:
        """Call `look` on a tree like the recorded one, for an error message."""
        return self.static.skeleton.inspect(self._types, look)

    def _node_mismatch(self, tree: PyTree) -> ValueError:
        def detail(recorded: PyTree) -> str:
            found = (
                d
                for d in differences(recorded, tree)
                if d.kind in ("structure", "metadata") and d.right is not None
            )
            return str(next(found, "what a node holds beside its children differs"))

        return ValueError(f"{MISMATCH}: {self.inspect(detail)}.")

    @functools.cached_property
    def _types(self) -> list[jax.ShapeDtypeStruct]:
        dtypes = iter(self.plan.dtypes)
        return [
            jax.ShapeDtypeStruct(shape, next(dtypes) if flag else np.float32)
            for shape, flag in zip(self.array_shapes, self.selected, strict=True)
        ]

    @functools.cached_property
    def _node_key(self) -> Hashable:
        return node_key(self.static.treedef)

    def read(self, tree: PyTree) -> tuple[list[Any], Shape]:
        """Check a tree, and give its selected leaves (or `None`s) and batch axes."""
        if self._known is not None:
            guard, shapes, in_vector = self._known
            found = guard(tree)
            if (
                found
                and is_on_device(found[0])
                and tuple(map(_shape_of, found[0])) == shapes
            ):
                return list(compress(found[0], in_vector)), ()
        try:
            leaves = self.static.treedef.flatten_up_to(tree)
        except ValueError:
            raise self._node_mismatch(tree) from None
        batch = self._check_leaves(leaves)
        if self._node_key != node_key(jax.tree.structure(tree)):
            raise self._node_mismatch(tree)
        chosen = list(compress(leaves, self.in_vector))
        self._reads += 1
        # A guard takes longer to write than a tree to check, so it waits for a repeat.
        if (
            self._reads > 1
            and self._known is None
            and not batch
            and is_on_device(chosen)
        ):
            self._remember(tree, leaves)
        return chosen, batch

    def _remember(self, tree: PyTree, leaves: Sequence[Any]) -> None:
        is_array = roles_of(tuple(map(type, leaves))).is_array
        if guard := guard_for(tree):  # its anchors are ours, and so stay alive
            shapes = tuple(leaf.shape for leaf in compress(leaves, is_array))
            self._known = guard, shapes, list(compress(self.in_vector, is_array))

    def _check_leaves(self, leaves: Sequence[Any]) -> Shape:
        skeleton, batch = self.static.skeleton, None
        rows = zip(
            skeleton.leaves(self.array_shapes),
            leaves,
            skeleton.roles.is_array,
            self.in_vector,
            strict=True,
        )
        for index, (recorded, leaf, is_array, in_vector) in enumerate(rows):
            if leaf is None:
                continue
            if not is_array:
                if not same(recorded, leaf):
                    raise self._leaf_mismatch(index, "metadata", recorded, leaf)
                continue
            if not eqx.is_array_like(leaf):
                raise TypeError(
                    f"{MISMATCH}: {shown(self.leaf_paths[index])} was an array of "
                    f"shape {recorded}, but is {short(leaf)}."
                )
            shape = getattr(leaf, "shape", ())
            leading = shape[: max(len(shape) - len(recorded), 0)]
            if in_vector and batch is None:
                batch = leading
            expected = (*(batch if in_vector else leading), *recorded)  # pyright: ignore[reportOptionalIterable]
            if shape != expected:
                raise self._leaf_mismatch(index, "shape", expected, shape)
        return batch or ()

    def _leaf_mismatch(
        self,
        index: int,
        kind: Literal["shape", "metadata"],
        left: object,
        right: object,
    ) -> ValueError:
        difference = Difference(self.leaf_paths[index], kind, left, right)
        return ValueError(f"{MISMATCH}: {difference}.")
