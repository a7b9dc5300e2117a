"""`EntryMask`: the free entries of an array that is only partly free."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._partition._arrays import AnyArray, on_device, replicated


class EntryMask:
    """A concrete bool mask, in a form that can be hashed and used to index.

    Attributes:
        shape: The shape of the array.
        compact: The mask, with a length of 1 along each axis where it does not vary.
        count: How many entries it chooses.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        # The axes of a broadcast mask go first, since they need not be looked at.
        mask = mask[tuple(slice(None if step else 1) for step in mask.strides)]
        for axis in range(mask.ndim):
            first = mask.take([0], axis)
            mask = first if (mask == first).all() else mask
        self.compact = mask.copy()
        self.count = int(mask.sum()) * math.prod(self.shape) // mask.size
        self._bits = np.packbits(mask).tobytes()

    def __hash__(self) -> int:
        return hash(self._bits)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EntryMask):
            return False
        shapes = self.shape, self.compact.shape
        return (
            shapes == (other.shape, other.compact.shape) and self._bits == other._bits
        )

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """Where the chosen entries lie in the flattened array."""
        return _positions(self.mask())

    @functools.cached_property
    def _rows(self) -> tuple[Any, int]:
        """The chosen rows, and how many leading axes it takes to name a row.

        Freezing layers of a stack then needs an index for each layer, not each entry.
        """
        sizes = self.compact.shape
        ndim = 1 + max((axis for axis, n in enumerate(sizes) if n > 1), default=0)
        mask = np.broadcast_to(self.compact.reshape(sizes[:ndim]), self.shape[:ndim])
        return on_device(_positions(mask)), ndim

    def mask(self) -> np.ndarray:
        return np.broadcast_to(self.compact, self.shape).copy()

    def index_of(self, position: int) -> tuple[int, ...]:
        """Where in the whole array the chosen entry at this position lies."""
        return tuple(map(int, np.unravel_index(self.indices[position], self.shape)))

    def take(self, array: AnyArray) -> Any:
        """The chosen entries along a last axis, behind any batch axes."""
        if isinstance(array, np.ndarray):
            return _flat(array, len(self.shape))[..., self.indices]
        return _take(array, *self._rows, len(self.shape))

    def take_compact(self, array: AnyArray) -> Any:
        """`take` for an array that only broadcasts to the shape, as a bound does."""
        if array.size == 1:
            return array.reshape(1)
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return self.take(xp.broadcast_to(array, self.shape))

    def put(self, entries: Array, whole: AnyArray) -> Array:
        """A copy of `whole` with these entries, and with their batch axes."""
        return _put(entries, *self._rows, whole)


def _flat(array: AnyArray, ndim: int) -> Any:
    batch = array.shape[: array.ndim - ndim]
    return array.reshape(*batch, math.prod(array.shape[len(batch) :]))


def _positions(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask).astype(np.int32 if mask.size < 2**31 else np.int64)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take(array: Array, rows: Array, row_ndim: int, ndim: int) -> Array:
    by_row = _flat(replicated(array), ndim - row_ndim)
    by_row = jax.lax.collapse(by_row, array.ndim - ndim, by_row.ndim - 1)
    return _flat(jnp.take(by_row, rows, axis=-2, mode="clip"), 2)


@functools.partial(jax.jit, static_argnums=2)
def _put(entries: Array, rows: Array, row_ndim: int, whole: Array) -> Array:
    batch, row_shape = entries.shape[:-1], whole.shape[row_ndim:]
    batched = jnp.broadcast_to(whole, (*batch, *whole.shape))
    sharding = jax.typeof(batched).sharding
    index = jnp.unravel_index(rows, whole.shape[:row_ndim])
    places = batched.astype(entries.dtype).at[*[slice(None)] * len(batch), *index]
    return places.set(
        replicated(entries).reshape(*batch, len(rows), *row_shape),
        indices_are_sorted=True,
        unique_indices=True,
        out_sharding=sharding if any(sharding.spec) else None,
    )
