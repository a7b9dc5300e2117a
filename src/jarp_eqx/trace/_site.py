"""What a program knows about one checkpoint."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jarp_eqx.tree._data import is_key
from jarp_eqx.tree._skeleton import Skeleton


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One call of `checkpoint`, less its arrays.

    A primitive takes only arrays, so the rest travels as one of its parameters.
    """

    key: Hashable
    collection: Hashable
    skeleton: Skeleton
    types: Sequence[jax.ShapeDtypeStruct]

    def __repr__(self) -> str:
        return repr(self.key)

    def is_in(self, collection: Hashable) -> bool:
        return collection is ... or collection == self.collection


def unwrap_key(array: Array) -> Array:
    """Give a PRNG key as its integers, which NumPy can hold."""
    return jax.random.key_data(array) if is_key(array) else array


def wrap_key(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def choose(replaced: ArrayLike, new: Array, old: Array) -> Array:
    """`new` if `replaced`, else `old`, whose weak type later dtypes depend on."""
    if jax.typeof(old).weak_type and not jax.typeof(new).weak_type:
        new = jax.lax.full_like(old, 0).at[...].set(new)
    return jnp.where(replaced, new, old)
