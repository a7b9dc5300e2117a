"""A vector from one value for each subtree, as bounds and scales are given."""

from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jarp_eqx._ravel._join import from_host, join
from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._plan import is_complex, plan_for, promote
from jarp_eqx._ravel._prefix import no_prefix, spread
from jarp_eqx._text import described
from jarp_eqx.tree._data import is_number_list


def _spread(layout: Layout, prefix: Any) -> list[Any]:
    treedef = layout.static.treedef
    if (values := spread(prefix, treedef)) is None:
        # A list of numbers that is no subtree is an array.
        prefix = jax.tree.map(
            lambda x: np.asarray(x) if is_number_list(x) else x,
            prefix,
            is_leaf=is_number_list,
        )
        values = spread(prefix, treedef)
    if values is None:
        raise layout.inspect(
            lambda tree: no_prefix("The argument of broadcast", prefix, tree)
        )
    return [value for value, _ in compress(values, layout.in_vector)]


def _as_bound(value: Any, dtype: Any) -> Any:
    """Round a host value to the vector's float dtype: too large a bound is no bound."""
    if isinstance(value, jax.Array) or not jnp.issubdtype(dtype, jnp.inexact):
        return value
    with np.errstate(over="ignore"):
        return value if np.iscomplexobj(value) else np.asarray(value).astype(dtype)


def broadcast(layout: Layout, prefix: Any) -> jax.Array:
    plan, values = layout.plan, _spread(layout, prefix)
    for index, value in enumerate(values):
        if not eqx.is_array_like(value):
            raise TypeError(
                f"{layout.path_of(index)}: expected a scalar or an array to "
                f"broadcast, got {described(value)}."
            )
    values = from_host([_as_bound(v, plan.dtype) for v in values], layout.path_of)
    # A bound such as -inf must survive even if the leaves are all integers.
    dtype = promote([plan.dtype, *(v.dtype for v in values)], plan.split_complex)
    leaves, shapes = [], []
    rows = zip(values, plan.shapes, plan.is_split, strict=True)
    for index, (value, shape, is_split) in enumerate(rows):
        xp: Any = np if isinstance(value, np.ndarray) else jnp
        try:
            leaf = xp.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"{layout.path_of(index)}: cannot broadcast {described(value)} to the "
                f"leaf's shape {shape}."
            ) from None
        if is_split:
            parts = (leaf.real, leaf.imag) if is_complex(leaf.dtype) else (leaf, leaf)
            leaf = xp.stack(parts, axis=-1)
        leaves.append(leaf)
        shapes.append(leaf.shape)
    return join(
        leaves, plan_for(shapes, [dtype] * len(shapes), False), (), layout.path_of
    )
