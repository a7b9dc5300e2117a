"""An array of which only some entries are in the vector."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._ravel._placement import replicated


class EntryMask:
    """A concrete entry mask, in a form that can be hashed and used to index."""

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        self.indices = np.flatnonzero(mask).astype(
            np.int32 if mask.size < 2**31 else int
        )
        self._key = self.shape, np.packbits(mask).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EntryMask) and self._key == other._key

    def mask(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self._key[1], np.uint8))
        return bits[: np.prod(self.shape)].astype(bool).reshape(self.shape)

    def take(self, array: Array | np.ndarray) -> Array | np.ndarray:
        """The chosen entries along a last axis, behind any batch axes."""
        if isinstance(array, np.ndarray):
            return _flat(array, len(self.shape))[..., self.indices]
        return _take(array, self.indices, len(self.shape))

    def put(self, entries: Array, whole: Array | np.ndarray) -> Array:
        """A copy of `whole` with these entries, and with their batch axes."""
        return _put(entries, self.indices, whole)


def _flat(array: Array | np.ndarray, ndim: int) -> Array | np.ndarray:
    batch = array.shape[: array.ndim - ndim]
    return array.reshape(*batch, math.prod(array.shape[len(batch) :]))


@functools.partial(jax.jit, static_argnums=2)
def _take(array: Array, indices: Array, ndim: int) -> Array:
    return jnp.take(_flat(replicated(array), ndim), indices, axis=-1, mode="clip")


@jax.jit
def _put(entries: Array, indices: Array, whole: Array) -> Array:
    batch = entries.shape[:-1]
    flat = replicated(whole).astype(entries.dtype).reshape(-1)
    places = jnp.broadcast_to(flat, (*batch, flat.size)).at[..., indices]
    filled = places.set(entries, indices_are_sorted=True, unique_indices=True)
    return filled.reshape(*batch, *whole.shape)
