"""`first_true_index`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jarp_eqx.lax._arguments import Expect, require
from jarp_eqx.tree._batches import MAX_FUSED, stack_arrays


@jax.jit
def _first_in_stack(stacked: jax.Array) -> jax.Array:
    return jnp.where(stacked.any(axis=0), stacked.argmax(axis=0), len(stacked))


@jax.jit
def _first_in_list(conditions: Sequence[ArrayLike]) -> jax.Array:
    return _first_in_stack(jnp.stack(jnp.broadcast_arrays(*conditions)))


def first_true_index(conditions: Sequence[ArrayLike] | jax.Array) -> jax.Array:
    """Give the index of the first true condition, at each position.

    Args:
        conditions: Boolean scalars or arrays that broadcast together, in order; or
            one array with the conditions along its first axis.

    Returns:
        The indices, with `len(conditions)` where no condition is true.

    Examples:
        >>> score = jnp.array([0.95, 0.6, 0.1])
        >>> jarp.lax.first_true_index([score > 0.9, score > 0.5])
        Array([0, 1, 2], dtype=int32)
    """
    is_list = isinstance(conditions, Sequence)
    if not is_list:
        require("first_true_index() conditions", conditions, Expect.MASKS)
    if len(conditions) == 0:
        raise ValueError("first_true_index() needs at least one condition, got none.")
    if not is_list:
        return _first_in_stack(conditions)
    for position, condition in enumerate(conditions):
        require(f"first_true_index() conditions[{position}]", condition, Expect.MASK)
    shapes = dict.fromkeys(map(jnp.shape, conditions))
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            "first_true_index() conditions must broadcast together, but have the "
            f"shapes {', '.join(map(str, shapes))}."
        ) from None
    if len(conditions) <= MAX_FUSED:
        return _first_in_list(list(conditions))
    return _first_in_stack(
        stack_arrays([jnp.broadcast_to(c, shape) for c in conditions])
    )
