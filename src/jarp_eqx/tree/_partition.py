"""`partition` and `combine`."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import PyTree

from jarp_eqx._partition import _skeleton
from jarp_eqx._partition._skeleton import Hole, Skeleton, load
from jarp_eqx._text import short

__all__ = ["Hole", "combine", "load", "partition"]  # pickles name `Hole` and `load`


def partition(tree: PyTree, /) -> tuple[list[Any], Skeleton]:
    """Separate a tree's arrays from everything else.

    Returns:
        The arrays, in JAX's leaf order; and the rest, as a hashable, picklable
            PyTree without leaves. Both pass through a plain `jax.jit`. Two rests that
            differ only in the order of a dict are equal, but compile apart so that each
            keeps its order. One with an unhashable leaf, other than a set or a
            dataclass, shares its compilation with no other.

    Examples:
        >>> arrays, static = jarp.tree.partition({"w": jnp.ones(2), "mode": "fit"})
        >>> arrays
        [Array([1., 1.], dtype=float32)]
        >>> jarp.tree.combine([2 * arrays[0]], static)
        {'w': Array([2., 2.], dtype=float32), 'mode': 'fit'}
    """
    return _skeleton.partition(tree)


def combine(arrays: Sequence[Any], static: Skeleton, /) -> PyTree:
    """Rebuild the tree that [`partition`][jarp_eqx.tree.partition] took apart.

    Examples:
        >>> jarp.tree.combine(*jarp.tree.partition(("a", np.ones(1))))
        ('a', array([1.]))
    """
    if not isinstance(static, Skeleton):
        raise TypeError(
            f"combine(arrays, static) got {short(static)} for `static`. "
            "Pass the two results of partition, in their order."
        )
    arrays = list(arrays)
    if len(arrays) != static.num_arrays:
        raise ValueError(
            f"combine expected {static.num_arrays} arrays, got {len(arrays)}. "
            "Pass one for each array that partition returned."
        )
    return static.fill(arrays)
