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
    """A concrete bool mask, in a form that can be hashed and used to index."""

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        index_type = np.int32 if mask.size < 2**31 else np.int64
        self.indices = np.flatnonzero(mask).astype(index_type)
        self._bits = np.packbits(mask).tobytes()

    def __hash__(self) -> int:
        return hash(self._bits)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EntryMask):
            return False
        return self.shape == other.shape and self._bits == other._bits

    @functools.cached_property
    def _device_indices(self) -> Any:
        return on_device(self.indices)

    def mask(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self._bits, np.uint8))
        return bits[: math.prod(self.shape)].astype(bool).reshape(self.shape)

    def index_of(self, position: int) -> tuple[int, ...]:
        """Where in the whole array the chosen entry at this position lies."""
        return tuple(map(int, np.unravel_index(self.indices[position], self.shape)))

    def take(self, array: AnyArray) -> Any:
        """The chosen entries along a last axis, behind any batch axes."""
        if isinstance(array, np.ndarray):
            return _flat(array, len(self.shape))[..., self.indices]
        return _take(array, self._device_indices, len(self.shape))

    def take_compact(self, array: AnyArray) -> Any:
        """`take` for an array that only broadcasts to the shape, as a bound does."""
        if array.size == 1:
            return array.reshape(1)
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return self.take(xp.broadcast_to(array, self.shape))

    def put(self, entries: Array, whole: AnyArray) -> Array:
        """A copy of `whole` with these entries, and with their batch axes."""
        return _put(entries, self._device_indices, whole)


def _flat(array: AnyArray, ndim: int) -> AnyArray:
    batch = array.shape[: array.ndim - ndim]
    return array.reshape(*batch, math.prod(array.shape[len(batch) :]))


@functools.partial(jax.jit, static_argnums=2)
def _take(array: Array, indices: Array, ndim: int) -> Array:
    return jnp.take(_flat(replicated(array), ndim), indices, axis=-1, mode="clip")


@jax.jit
def _put(entries: Array, indices: Array, whole: Array) -> Array:
    batched = jnp.broadcast_to(whole, (*entries.shape[:-1], *whole.shape))
    sharding = jax.typeof(batched).sharding
    places = batched.astype(entries.dtype).at[
        ..., *jnp.unravel_index(indices, whole.shape)
    ]
    return places.set(
        replicated(entries),
        indices_are_sorted=True,
        unique_indices=True,
        out_sharding=sharding if any(sharding.spec) else None,
    )
