"""The static half of a `Structure`, and how other trees are read against it."""

import collections
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.tree_util as jtu
import numpy as np

from jarp_eqx._ravel._kept import restore
from jarp_eqx._ravel._plan import Plan, Shape
from jarp_eqx._text import short
from jarp_eqx.tree._data import PyTreeDef, flatten
from jarp_eqx.tree._diff import Difference, differences
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._partition import Static
from jarp_eqx.tree._skeleton import node_key
from jarp_eqx.tree._walk import path_text, shown

MISMATCH = "The tree does not match the one that was ravelled (recorded vs given)"


class Layout:
    def __init__(self, static: Static, selected: tuple[bool, ...], plan: Plan) -> None:
        self.static = static
        self.selected = selected  # for each array of `static`
        self.plan = plan

    def __repr__(self) -> str:
        return f"<layout of {self.plan.size} {self.plan.dtype} entries>"

    def __hash__(self) -> int:
        return hash((self.static, self.plan))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (
            (self.static, self.selected, self.plan)
            == (other.static, other.selected, other.plan)
        )

    @functools.cached_property
    def treedef(self) -> PyTreeDef:
        return flatten(self.static.template)[1]

    @functools.cached_property
    def in_vector(self) -> list[bool]:
        """For each leaf of the tree, whether it is in the vector."""
        selected = iter(self.selected)
        return [flag and next(selected) for flag in self.static.skeleton.roles.is_array]

    @functools.cached_property
    def leaf_paths(self) -> list[str]:
        keys = [keys for keys, _ in jtu.tree_leaves_with_path(self.static.template)]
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

    def _stand_ins(self, kept: Sequence[Any]) -> Sequence[Any]:
        chosen = map(jax.ShapeDtypeStruct, self.plan.shapes, self.plan.dtypes)
        return self.arrays(list(chosen), kept)

    def _node_mismatch(self, tree: Any, kept: Sequence[Any]) -> ValueError:
        recorded = self.static.skeleton.fill(self._stand_ins(kept))
        found = (
            d
            for d in differences(recorded, tree)
            if d.kind in ("structure", "metadata") and d.right is not None
        )
        detail = next(found, f"{self.treedef} vs {flatten(tree)[1]}")
        return ValueError(f"{MISMATCH}: {detail}.")

    def read(self, tree: Any, kept: Sequence[Any]) -> tuple[list[Any], Shape]:
        """Check a tree, and give its selected leaves (or `None`s) and batch axes."""
        try:
            leaves = self.treedef.flatten_up_to(tree)
        except ValueError:
            raise self._node_mismatch(tree, kept) from None
        skeleton, batch, chosen = self.static.skeleton, None, []
        shapes = self.arrays(self.plan.shapes, [np.shape(restore(x)) for x in kept])
        rows = zip(
            skeleton.leaves(shapes),
            leaves,
            skeleton.roles.is_array,
            self.in_vector,
            strict=True,
        )
        for index, (recorded, leaf, is_array, in_vector) in enumerate(rows):
            if in_vector:
                chosen.append(leaf)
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
        if node_key(self.treedef) != node_key(flatten(tree)[1]):
            raise self._node_mismatch(tree, kept)
        return chosen, batch or ()

    def _leaf_mismatch(
        self, index: int, kind: Any, left: Any, right: Any
    ) -> ValueError:
        difference = Difference(self.leaf_paths[index], kind, left, right)
        return ValueError(f"{MISMATCH}: {difference}.")
