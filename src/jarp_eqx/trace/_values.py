"""The value of a checkpoint as a program holds it, and the values that replace it."""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx._partition._arrays import (
    NUMBERS,
    abstract,
    flatten,
    is_key,
    is_numeric,
    is_shaped,
    lost_in_cast,
)
from jarp_eqx._partition._skeleton import Skeleton, partition
from jarp_eqx._paths._diff import Difference, differences, first_difference
from jarp_eqx._paths._parts import leaf_paths, shown
from jarp_eqx.trace._contexts import Request


@dataclasses.dataclass(frozen=True, eq=False)
class CheckpointInfo:
    """One call of `checkpoint`, without its arrays.

    A primitive takes only arrays, so the rest travels as one of its parameters.
    """

    key: Hashable
    collection: Hashable
    skeleton: Skeleton
    types: Sequence[jax.ShapeDtypeStruct]

    def __repr__(self) -> str:
        return repr(self.key)


class Mark(NamedTuple):
    """What a checkpoint leaves in a program for the one tool that is to act on it."""

    info: CheckpointInfo
    request: Request
    batch: tuple[int, ...] = ()  # the `vmap` axes in front of each array

    def __repr__(self) -> str:
        return f"{self.request.tool} {self.info}"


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
    """`new` if `replaced`, else `old`. Keeps a weak type, which decides promotion."""
    if jax.typeof(old).weak_type and not jax.typeof(new).weak_type:
        new = jax.lax.full_like(old, 0).at[...].set(new)
    return jnp.where(replaced, resharded(new, old), old)


class Replacement:
    """A new value for a checkpoint, from `inject` or from an edit of `patch`.

    Its arrays are copied to NumPy at once, since a host callback must not call JAX.
    """

    def __init__(self, value: PyTree) -> None:
        leaves, self._treedef = flatten(value)
        self._types = [abstract(x) if eqx.is_array(x) else x for x in leaves]
        self._leaves = [_host_copy(x) if eqx.is_array(x) else x for x in leaves]
        arrays, self._skeleton = partition(value)
        self._array_types = list(map(abstract, arrays))

    def replace_metadata_of(self, value: PyTree) -> PyTree:
        """Combine the arrays of `value` with the metadata of this replacement.

        If the two have arrays at different paths, `value` is returned as it is, and
        `arrays_for` reports the difference.
        """
        if partition(value)[1] == self._skeleton:
            return value
        template = self._skeleton.fill(self._array_types)
        if isinstance(value, NUMBERS) and isinstance(template, NUMBERS):
            return value  # it is replaced as an array, just as in compiled code
        changed = [
            (left, right)
            for _, kind, left, right, _ in differences(value, template)
            if kind in ("structure", "metadata")
            and not (is_shaped(left) and isinstance(right, NUMBERS))
        ]
        if not changed or any(map(is_shaped, flatten(changed)[0])):
            return value
        leaves = zip(leaf_paths(value), flatten(value)[0], strict=True)
        arrays = {path: leaf for path, leaf in leaves if eqx.is_array(leaf)}
        is_array = [path in arrays for path in leaf_paths(template)]
        _, skeleton = partition(template, also=is_array)
        return skeleton.fill(list(arrays.values()))

    def arrays_for(self, info: CheckpointInfo, subject: str) -> list[Array]:
        """Give the arrays for the checkpoint of `info`, with PRNG keys unwrapped."""
        is_array, types = info.skeleton.roles.is_array, self._types
        if len(types) == len(is_array):  # a number may stand for a scalar array
            types = [
                abstract(np.asarray(x)) if flag and isinstance(x, NUMBERS) else x
                for x, flag in zip(types, is_array, strict=True)
            ]
        shapes = ([x.shape for x in side] for side in (info.types, self._array_types))
        if self._skeleton != info.skeleton or operator.ne(*shapes):
            _require_form(info, self._treedef.unflatten(types), subject)
        arrays = []
        positions = compress(range(len(types)), is_array)
        for index, like in zip(positions, info.types, strict=True):
            array = _in_dtype_of(self._leaves[index], like, types[index])
            if array is None:
                path = info.skeleton.inspect(info.types, leaf_paths)[index]
                raise TypeError(
                    f"{subject} does not fit the checkpoint: "
                    f"{shown(path)} is {like.dtype}, which "
                    f"cannot hold the given {types[index].dtype} value."
                )
            arrays.append(array)
        return arrays


def _require_form(info: CheckpointInfo, given: PyTree, subject: str) -> None:
    """Raise unless `given` has the structure, shapes and metadata of the checkpoint."""
    expected = info.skeleton.fill(info.types)
    difference = first_difference(
        expected, given, lambda d: d.kind not in ("dtype", "weak type")
    )
    if not isinstance(difference, Difference):
        return
    message = (
        f"{subject} does not fit the checkpoint (expected vs given): {difference}."
    )
    has_array = is_shaped(difference.left) or is_shaped(difference.right)
    if difference.kind == "metadata" and not has_array:
        message += " Metadata can be replaced only by inject, outside every transform."
    raise ValueError(message)


def _host_copy(array: Array) -> Array | np.ndarray:
    if isinstance(array, jax.core.Tracer):
        return unwrap_key(array)
    with jax.core.eval_context():
        return np.array(unwrap_key(array))


def _in_dtype_of(
    leaf: Array | np.ndarray, like: jax.ShapeDtypeStruct, given: jax.ShapeDtypeStruct
) -> Array | np.ndarray | None:
    """Give a leaf the dtype of the checkpoint, or `None` if its value would change."""
    if is_key(like) or is_key(given):
        return leaf if given.dtype == like.dtype else None
    drops_imaginary_part = given.dtype.kind == "c" and like.dtype.kind != "c"
    if drops_imaginary_part or not is_numeric(given.dtype):
        return None
    may_round = jnp.issubdtype(like.dtype, jnp.inexact)
    if isinstance(leaf, jax.core.Tracer):
        fits = may_round or np.can_cast(leaf.dtype, like.dtype)
        return leaf.astype(like.dtype) if fits else None
    array = np.asarray(leaf)
    if not may_round and lost_in_cast(array, like.dtype).any():
        return None
    with np.errstate(all="ignore"):
        return array.astype(like.dtype)
