"""The bounds of a whole vector, kept for its bounded leaves alone."""

import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._constraints._bounds import Bounds
from jarp_eqx._constraints._maps import Interval, ValueMap
from jarp_eqx._constraints._starts import MANY, slack_among_many
from jarp_eqx._partition._arrays import on_device, replicated, x64_is_on
from jarp_eqx._ravel._kernels import Plan


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a vector's bounds, which must hold an infinity."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.finfo(dtype).dtype
    return jax.dtypes.canonicalize_dtype(float)


def _compact(side: np.ndarray) -> np.ndarray:
    """Cut each axis along which nothing changes, so that equal bounds look alike."""
    for axis in range(side.ndim if side.size > 1 else 0):
        if (side == (first := side.take([0], axis))).all():
            side = first
    return side.reshape(()) if side.size == 1 else side


class VectorBounds:
    """The bounds of each leaf that has any, by its index, as hashable metadata."""

    def __init__(self, by_leaf: Mapping[int, Bounds], plan: Plan) -> None:
        self.by_leaf = {
            leaf: Bounds(*map(_compact, bounds.sides))
            for leaf, bounds in by_leaf.items()
            if plan.sizes[leaf] and not bounds.is_open
        }
        self._plan = plan
        self._key = tuple((leaf, bounds.key) for leaf, bounds in self.by_leaf.items())
        self._maps: dict[bool, list[ValueMap]] = {}  # by whether 64-bit types are on

    def __bool__(self) -> bool:
        return bool(self.by_leaf)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorBounds) and self._key == other._key

    def of_entries(
        self, dtype: np.dtype, leaves: Iterable[int] | None = None
    ) -> Bounds:
        """The bounds as two vectors: all of them, or only those of some leaves."""
        plan = self._plan
        vectors = [np.full(plan.size, end, dtype) for end in (-np.inf, np.inf)]
        for leaf in self.by_leaf if leaves is None else leaves:
            for vector, side in zip(vectors, self.by_leaf[leaf].sides, strict=True):
                vector[plan.slices[leaf]].reshape(plan.shapes[leaf])[...] = side
        return Bounds(*vectors)

    def maps(self) -> list[ValueMap]:
        """Maps of the whole vector, which share out its bounded entries.

        There is one for each dtype, since a value must keep its bounds in its leaf.
        """
        if (x64 := x64_is_on()) not in self._maps:
            dtypes = {leaf: own.lower.dtype for leaf, own in self.by_leaf.items()}
            maps = []
            for dtype in dict.fromkeys(dtypes.values()):
                leaves = [leaf for leaf in dtypes if dtypes[leaf] == dtype]
                sides = map(_compact, self.of_entries(dtype, leaves).sides)
                maps.append(ValueMap(bounds=Interval.of(Bounds(*sides))))
            self._maps[x64] = on_device(maps)
        return self._maps[x64]


@functools.partial(jax.jit, static_argnums=1)
def slack_by_leaf(vector: Array, plan: Plan) -> Array:
    """The slack of each entry, as `try_start` would find it for each leaf alone."""
    sizes, num_leaves = np.array(plan.sizes), len(plan.sizes)
    leaf_of = jnp.repeat(jnp.arange(num_leaves), sizes, total_repeat_length=plan.size)
    entries = jnp.moveaxis(jnp.abs(replicated(vector)), -1, 0)
    largest = jnp.moveaxis(jax.ops.segment_max(entries, leaf_of, num_leaves), 0, -1)
    is_many = np.broadcast_to(sizes >= MANY, largest.shape)
    return jnp.where(is_many, slack_among_many(largest), 0)[..., leaf_of]
