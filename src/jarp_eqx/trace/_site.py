"""What a program knows about one checkpoint."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jarp_eqx._core._arrays import is_key
from jarp_eqx._core._contexts import Watch
from jarp_eqx._core._partition import Static
from jarp_eqx._core._skeleton import Skeleton


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One call of `checkpoint`, less its arrays.

    A primitive takes only arrays, so the rest travels as one of its parameters.
    """

    key: Hashable
    collection: Hashable
    static: Static
    types: Sequence[jax.ShapeDtypeStruct]

    @property
    def skeleton(self) -> Skeleton:
        return self.static.skeleton

    def __repr__(self) -> str:
        return repr(self.key)


class Mark(NamedTuple):
    """What a checkpoint leaves in a program for the one tool that is to act on it."""

    site: Site
    watch: Watch
    batch: tuple[int, ...] = ()  # the `vmap` axes in front of each array

    def __repr__(self) -> str:
        return f"{self.watch.tool} {self.site}"


_CONSTRUCTS = {
    "cond": "`cond` or `switch`",
    "while": "`while_loop`, or a `fori_loop` with traced bounds",
    "custom_jvp_call": "`custom_jvp_call`, a function with a custom derivative",
    "custom_vjp_call": "`custom_vjp_call`, a function with a custom derivative",
}


def out_of_reach(mark: Mark, construct: str) -> RuntimeError:
    """The error for a mark in a construct whose runs the evaluator cannot count."""
    place = _CONSTRUCTS.get(construct, f"`{construct}`")
    key, tool = mark.site.key, mark.watch.tool
    if tool == "inject":
        return RuntimeError(
            "inject inside a traced function cannot count the runs of checkpoint "
            f"{key!r}, which is inside {place}. Put the block outside every "
            "transform, or inside that function."
        )
    return RuntimeError(
        f"{tool} cannot reach checkpoint {key!r}, which is inside {place}. {WAYS_OUT}"
    )


WAYS_OUT = (
    "Move the checkpoint out of it, apply the transform to the function inside it, "
    "or use the blocks trace.collect and trace.inject."
)


def unwrap_key(array: Array) -> Array:
    """Give a PRNG key as its integers, which NumPy can hold."""
    return jax.random.key_data(array) if is_key(array) else array


def wrap_key(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def resharded(array: Array, like: Array) -> Array:
    """Give an array the explicit sharding of another, which JAX will not do unasked."""
    own, wanted = jax.typeof(array).sharding, jax.typeof(like).sharding
    if own.spec == wanted.spec or not any(own.spec):
        return array
    return jax.sharding.reshard(array, own.update(spec=wanted.spec))


def replace_if(replaced: ArrayLike, new: Array, old: Array) -> Array:
    """`new` if `replaced`, else `old`, whose weak type later dtypes depend on."""
    if jax.typeof(old).weak_type and not jax.typeof(new).weak_type:
        new = jax.lax.full_like(old, 0).at[...].set(new)
    return jnp.where(replaced, resharded(new, old), old)
