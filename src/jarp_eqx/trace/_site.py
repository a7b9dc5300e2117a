"""What a program knows about one checkpoint."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jarp_eqx.tree._data import is_key
from jarp_eqx.tree._skeleton import Skeleton


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One checkpoint in a program. Its arrays travel with PRNG keys unwrapped."""

    key: Hashable
    collection: Hashable
    skeleton: Skeleton
    types: Sequence[jax.ShapeDtypeStruct]

    def __repr__(self) -> str:
        return repr(self.key)

    def is_in(self, collection: Hashable) -> bool:
        return collection is ... or collection == self.collection


def unwrap_key(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def wrap_key(array: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array
