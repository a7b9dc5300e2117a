"""Join leaves into the flat vector, refusing values that it cannot hold."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx._ravel._placement import host_target, replicated
from jarp_eqx._ravel._plan import Plan, Shape, is_integer
from jarp_eqx.tree._data import AnyArray, is_too_wide, kind_rank, to_host_array

# The vector, and for each leaf that could lose a value whether it does.
_Joined = tuple[AnyArray, AnyArray | None]


@functools.cache
def _can_lose(source: np.dtype, target: np.dtype) -> bool:
    if not is_integer(source):  # a float may be rounded, but must not overflow
        are_inexact = min(kind_rank(source), kind_rank(target)) > 1
        return are_inexact and float(jnp.finfo(source).max) > float(
            jnp.finfo(target).max
        )
    own = jnp.iinfo(source)
    if is_integer(target):
        return own.min < jnp.iinfo(target).min or own.max > jnp.iinfo(target).max
    return own.max > 2 ** (jnp.finfo(target).nmant + 1)


def _loses(xp: ModuleType, x: AnyArray, target: np.dtype) -> AnyArray:
    """Decide without the cast: a compiler may drop one to float and back."""
    if not is_integer(x.dtype):
        largest = jnp.finfo(x.dtype).dtype.type(jnp.finfo(target).max)
        return (xp.isfinite(x) & (xp.abs(x) > largest)).any()
    own = jnp.iinfo(x.dtype)
    if is_integer(target):
        limits = jnp.iinfo(target)
        low, high = max(own.min, limits.min), min(own.max, limits.max)
        return ((x < x.dtype.type(low)) | (x > x.dtype.type(high))).any()
    limits, unsigned = jnp.finfo(target), np.dtype(f"uint{own.bits}")
    magnitude = xp.abs(x).astype(unsigned)
    lowest_bit = magnitude & (~magnitude + 1)
    too_fine = (magnitude != 0) & (magnitude >> (limits.nmant + 1) >= lowest_bit)
    too_large = magnitude > unsigned.type(min(int(limits.max), 2**own.bits - 1))
    return (too_fine | too_large).any()


class _WrongKind(Exception):
    """The leaf at this index has a dtype of too high a rank."""


def _concatenate(
    xp: ModuleType, leaves: Sequence[AnyArray], plan: Plan, batch: Shape
) -> _Joined:
    pieces, losses = [], []
    for leaf, size, is_split in zip(leaves, plan.sizes, plan.is_split, strict=True):
        if (
            leaf.dtype != plan.dtype
            and kind_rank(leaf.dtype) > kind_rank(plan.dtype) + is_split
        ):
            raise _WrongKind(len(pieces))
        if is_split:
            leaf = xp.stack([xp.real(leaf), xp.imag(leaf)], axis=-1)
        piece = leaf.reshape((*batch, size))
        if _can_lose(piece.dtype, plan.dtype):
            losses.append(_loses(xp, piece, plan.dtype))
        pieces.append(piece.astype(plan.dtype))
    if not pieces:
        return xp.zeros((*batch, 0), plan.dtype), None
    return xp.concatenate(pieces, axis=-1), xp.stack(losses) if losses else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _join_compiled(plan: Plan, batch: Shape, *leaves: jax.Array) -> _Joined:
    return _concatenate(jnp, list(map(replicated, leaves)), plan, batch)


def _join_on_host(leaves: Sequence[AnyArray], plan: Plan, batch: Shape) -> _Joined:
    dtypes = set(attribute_of_each("dtype", leaves))
    if not batch and not plan.split_complex and dtypes == {plan.dtype}:
        with contextlib.suppress(BufferError, TypeError):  # not all are plain buffers
            return np.frombuffer(b"".join(leaves), plan.dtype), None
    with np.errstate(over="ignore"):
        return _concatenate(np, list(map(np.asarray, leaves)), plan, batch)


def is_on_device(leaves: Sequence[object]) -> bool:
    """Whether all are concrete JAX arrays, which is quick to tell for many."""
    return _are_on_device(frozenset(map(type, leaves)))


@functools.lru_cache(maxsize=64)
def _are_on_device(types: frozenset[type]) -> bool:
    is_concrete = not any(issubclass(cls, jax.core.Tracer) for cls in types)
    return is_concrete and all(issubclass(cls, jax.Array) for cls in types)


def attribute_of_each(
    name: Literal["shape", "dtype"], arrays: Sequence[AnyArray]
) -> Iterator[Any]:
    """An attribute of many arrays. A JAX array's own is a slow Python property."""
    path = f"aval.{name}" if is_on_device(arrays) else name
    return map(operator.attrgetter(path), arrays)


def from_host(leaves: list[Any], path_of: Callable[[int], str]) -> list[Any]:
    """Give Python and NumPy values their JAX dtypes, without wrapping any.

    So too for a 64-bit JAX array, once those types are off.
    """
    if is_on_device(leaves) and not any(
        map(is_too_wide, {x.aval.dtype for x in leaves})
    ):
        return leaves
    converted = []
    for index, leaf in enumerate(leaves):
        is_ready = isinstance(leaf, jax.core.Tracer) or (
            isinstance(leaf, jax.Array) and not is_too_wide(leaf.dtype)
        )
        try:
            converted.append(leaf if is_ready else to_host_array(leaf, ""))
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{path_of(index)}{error} Or leave it out with `select`."
            ) from None
    return converted


def join_leaves(
    leaves: Sequence[AnyArray], plan: Plan, batch: Shape, path_of: Callable[[int], str]
) -> jax.Array:
    on_host, target = host_target(leaves, len(leaves))
    try:
        if on_host:
            flat, losses = _join_on_host(leaves, plan, batch)
            flat = jax.device_put(flat, target)
        else:
            flat, losses = _join_compiled(plan, batch, *leaves)
    except _WrongKind as error:
        (index,) = error.args
        raise TypeError(
            f"{path_of(index)} was {plan.dtypes[index]} but is {leaves[index].dtype}, "
            f"which the {plan.dtype} vector cannot hold. Cast the leaf, or ravel a "
            "tree that has this dtype."
        ) from None
    is_traced = isinstance(losses, jax.core.Tracer)
    if losses is None or not (is_traced or np.asarray(losses).any()):
        return flat
    messages = [
        f"{path_of(index)} holds an {leaf.dtype} value that the {plan.dtype} vector "
        "cannot hold exactly. Leave the leaf out, as with "
        "select=eqx.is_inexact_array, or give the other leaves a wider dtype."
        for index, leaf in enumerate(leaves)
        if _can_lose(leaf.dtype, plan.dtype)
    ]
    if is_traced:
        return eqx.branched_error_if(flat, losses.any(), losses.argmax(), messages)
    raise ValueError(messages[int(np.argmax(losses))])
