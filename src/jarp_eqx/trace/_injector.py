"""The values of one `inject` block, and whether each fits its checkpoint."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx.trace._site import Site, unwrap_key
from jarp_eqx.tree._data import NUMBERS, abstract, flatten, is_key, is_numeric
from jarp_eqx.tree._diff import differences
from jarp_eqx.tree._walk import leaf_paths, shown


class _Prepared(NamedTuple):
    """A value to inject: its leaves with keys unwrapped, and its tree of shapes."""

    leaves: list[Any]
    shapes: list[Any]
    treedef: Any


def _prepare(value: Any) -> _Prepared:
    def unwrapped(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return unwrap_key(leaf)
        with jax.core.eval_context():
            return np.array(unwrap_key(leaf))

    leaves, treedef = flatten(value)
    shapes = [abstract(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves]
    return _Prepared(list(map(unwrapped, leaves)), shapes, treedef)


def _cast(leaf: Any, like: Any, given: Any) -> Any:
    """Give a leaf the dtype of the checkpoint, or `None` if its value would change."""
    if is_key(like) or is_key(given):
        return leaf if given.dtype == like.dtype else None
    if isinstance(leaf, jax.core.Tracer):
        rule = "same_kind" if jnp.issubdtype(like.dtype, jnp.inexact) else "safe"
        fits = np.can_cast(leaf.dtype, like.dtype, rule)
        return leaf.astype(like.dtype) if fits else None
    leaf = np.asarray(leaf)
    if not is_numeric(leaf.dtype) or (
        leaf.dtype.kind == "c" and like.dtype.kind != "c"
    ):
        return None
    with np.errstate(all="ignore"):
        cast = leaf.astype(like.dtype)
    return (
        cast
        if jnp.issubdtype(like.dtype, jnp.inexact) or (cast == leaf).all()
        else None
    )


def uncountable(key: Hashable, place: str) -> RuntimeError:
    return RuntimeError(
        f"inject inside a traced function cannot count the runs of checkpoint {key!r}, "
        f"which is inside `{place}`. Put the block outside every transform, or inside "
        "that function."
    )


class Injector:
    def __init__(
        self, collection: Hashable, values: Mapping[Any, Sequence[Any]]
    ) -> None:
        self.collection = collection
        self._values = {
            key: list(map(_prepare, items)) for key, items in values.items()
        }
        self._counts = dict.fromkeys(values, 0)
        self.error: Exception | None = None
        self.hidden_in: str | None = None

    def wants(self, site: Site) -> bool:
        return site.is_in(self.collection) and site.key in self._values

    def has_more(self, site: Site) -> bool:
        return self.wants(site) and self._counts[site.key] < len(self._values[site.key])

    @contextlib.contextmanager
    def hiding(self, place: str) -> Iterator[None]:
        """Mark code in a trace whose checkpoints this block cannot get to see."""
        outer, self.hidden_in = self.hidden_in, place
        try:
            yield
        finally:
            self.hidden_in = outer

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def unmatched(self) -> list[Any]:
        return [key for key, count in self._counts.items() if count == 0]

    def next_for(self, site: Site) -> list[Any] | None:
        """The arrays for this encounter of a checkpoint, if any are left."""
        if not self.wants(site):
            return None
        index = self._counts[site.key]
        self._counts[site.key] += 1
        if index >= len(self._values[site.key]):
            return None
        return _fit(
            self._values[site.key][index], site, f"values[{site.key!r}][{index}]"
        )


def _fit(value: _Prepared, site: Site, subject: str) -> list[Any]:
    is_array = site.skeleton.roles.is_array
    shapes = value.shapes
    if len(shapes) == len(is_array):  # a number may stand for a scalar array
        shapes = [
            abstract(np.asarray(x)) if flag and isinstance(x, NUMBERS) else x
            for x, flag in zip(shapes, is_array, strict=True)
        ]
    expected = site.skeleton.fill(site.types)
    for difference in differences(expected, value.treedef.unflatten(shapes)):
        if difference.kind not in ("dtype", "weak type"):
            raise ValueError(
                f"inject: {subject} does not fit the checkpoint (expected vs given): "
                f"{difference}."
            )
    arrays = []
    for index, like in zip(
        compress(range(len(shapes)), is_array), site.types, strict=True
    ):
        array = _cast(value.leaves[index], like, shapes[index])
        if array is None:
            raise TypeError(
                f"inject: {subject} does not fit the checkpoint: "
                f"{shown(leaf_paths(expected)[index])} is {like.dtype}, which cannot "
                f"hold the given {shapes[index].dtype} value."
            )
        arrays.append(array)
    return arrays
