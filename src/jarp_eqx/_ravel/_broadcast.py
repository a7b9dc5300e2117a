"""A vector from one value for each subtree, as bounds and scales are given."""

from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._ravel._join import from_host, join_leaves
from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._plan import is_complex, plan_for, promote
from jarp_eqx._ravel._prefix import is_by_pattern, no_prefix, spread
from jarp_eqx._text import described, short
from jarp_eqx.tree._data import is_number_list, refuse_masked
from jarp_eqx.tree._patterns import Patterns


def _values_to_broadcast(
    layout: Layout, given: PyTree, default: ArrayLike | None
) -> list[Any]:
    """The value for each selected leaf, from a prefix tree or else by pattern."""
    treedef = layout.static.treedef
    if (found := spread(given, treedef)) is None:
        # A list of numbers that is no subtree is an array.
        prefix = jax.tree.map(_list_as_array, given, is_leaf=is_number_list)
        found = spread(prefix, treedef)
    if found is not None:
        values = [value for value, _ in compress(found, layout.in_vector)]
    elif is_by_pattern(given):
        patterns = Patterns(list(given), "broadcast").check(layout.leaf_paths)
        by_index = [*given.values(), None]
        values = [by_index[max(patterns.covering(p), default=-1)] for p in layout.paths]
        bare = [path for path in layout.paths if not patterns.covering(path)]
        if bare and default is None:
            raise ValueError(
                f"broadcast has no value for {short(bare)}: the dict is not a prefix "
                "of the tree, and no pattern in it covers that. Add one, or pass "
                "default=."
            )
    else:
        subject = "The argument of broadcast"
        raise layout.inspect(lambda tree: no_prefix(subject, given, tree))
    return [_list_as_array(default if v is None else v) for v in values]


def _list_as_array(value: object) -> object:
    return np.asarray(value) if is_number_list(value) else value


def _as_bound(value: ArrayLike, dtype: np.dtype) -> ArrayLike:
    """Round a host value to the vector's float dtype: too large a bound is no bound."""
    if isinstance(value, jax.Array) or not jnp.issubdtype(dtype, jnp.inexact):
        return value
    with np.errstate(over="ignore"):
        return value if np.iscomplexobj(value) else np.asarray(value).astype(dtype)


def broadcast(layout: Layout, given: PyTree, default: ArrayLike | None) -> jax.Array:
    plan, values = layout.plan, _values_to_broadcast(layout, given, default)
    for index, value in enumerate(values):
        refuse_masked(value, layout.path_of(index))
        if not eqx.is_array_like(value):
            raise TypeError(
                f"{layout.path_of(index)}: expected a scalar or an array to "
                f"broadcast, got {described(value)}."
            )
    values = from_host([_as_bound(v, plan.dtype) for v in values], layout.path_of)
    # A bound such as -inf must survive even if the leaves are all integers.
    dtype = promote([plan.dtype, *(v.dtype for v in values)], plan.split_complex)
    leaves, shapes = [], []
    rows = zip(values, layout.shapes, plan.is_split, strict=True)
    for index, (value, shape, is_split) in enumerate(rows):
        xp: Any = np if isinstance(value, np.ndarray) else jnp
        try:
            leaf = xp.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"{layout.path_of(index)}: cannot broadcast {described(value)} to the "
                f"leaf's shape {shape}."
            ) from None
        if index in layout.entries:
            leaf = layout.entries[index].take(leaf)
        if is_split:
            parts = (
                (xp.real(leaf), xp.imag(leaf))
                if is_complex(leaf.dtype)
                else (leaf, leaf)
            )
            leaf = xp.stack(parts, axis=-1)
        leaves.append(leaf)
        shapes.append(leaf.shape)
    return join_leaves(
        leaves, plan_for(shapes, [dtype] * len(shapes), False), (), layout.path_of
    )
