"""Join leaves into the flat vector, and cut it into leaves again.

A `Plan` says where each leaf lies. The work is compiled, or done by NumPy.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jarp_eqx._partition._arrays import (
    AnyArray,
    can_lose,
    is_complex,
    is_integer,
    is_too_wide,
    kind_rank,
    lost_in_cast,
    replicated,
    to_host_array,
    x64_is_on,
)
from jarp_eqx._text import described

Shape = tuple[int, ...]
Vector = ArrayLike | Sequence[float]  # with any batch axes in front


def promote(dtypes: Iterable[np.dtype], split_complex: bool) -> np.dtype:
    distinct = {
        np.finfo(dtype).dtype if split_complex and is_complex(dtype) else dtype
        for dtype in dtypes
    }
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*distinct or [float])
    except ValueError:
        raise TypeError(
            f"JAX has no common dtype for {', '.join(sorted(map(str, distinct)))}. "
            "Cast those leaves, or leave some out with `select`."
        ) from None


class Plan:
    """Shapes, dtypes and offsets. It is the static argument of the kernels."""

    def __init__(
        self,
        shapes: tuple[Shape, ...],
        dtypes: tuple[np.dtype, ...],
        split_complex: bool,
    ) -> None:
        self.shapes, self.dtypes = shapes, dtypes
        self.split_complex = split_complex and any(map(is_complex, dtypes))
        self.dtype = promote(dtypes, split_complex)
        self.is_split = tuple(split_complex and is_complex(dtype) for dtype in dtypes)
        self.sizes = tuple(
            math.prod(shape) * (2 if is_split else 1)
            for shape, is_split in zip(shapes, self.is_split, strict=True)
        )
        self.offsets = (0, *itertools.accumulate(self.sizes))
        self.size = self.offsets[-1]
        self.has_integers = any(map(is_integer, dtypes))
        self._key = shapes, dtypes, self.split_complex, self.dtype
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    @functools.cached_property
    def alike(self) -> list[list[int]]:
        """The leaves' indices, grouped by shape and dtype, the largest group first."""
        groups = collections.defaultdict(list)
        for index, leaf_type in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            groups[leaf_type].append(index)
        return sorted(groups.values(), key=len, reverse=True)

    @functools.cached_property
    def slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.offsets)))


@functools.lru_cache(maxsize=64)
def _shared_plan(
    shapes: tuple[Shape, ...],
    dtypes: tuple[np.dtype, ...],
    split_complex: bool,
    _x64: bool,
) -> Plan:
    return Plan(
        shapes, tuple(map(jax.dtypes.canonicalize_dtype, dtypes)), split_complex
    )


def plan_for(
    shapes: Iterable[Shape], dtypes: Iterable[np.dtype], split_complex: bool
) -> Plan:
    return _shared_plan(tuple(shapes), tuple(dtypes), split_complex, x64_is_on())


# Compiling takes milliseconds for each leaf, so NumPy handles larger trees on CPU.
MAX_COMPILED_LEAVES = 128


def host_target(arrays: Sequence[object], num_leaves: int) -> tuple[bool, Any]:
    """Whether NumPy should do the work, and the device that the input is bound to."""
    if num_leaves <= MAX_COMPILED_LEAVES:
        return False, None
    kinds = set(map(type, arrays))
    if any(issubclass(cls, jax.core.Tracer) for cls in kinds):
        return False, None
    if any(issubclass(cls, np.ndarray) for cls in kinds):
        arrays = [array for array in arrays if not isinstance(array, np.ndarray)]
    shardings = list(map(operator.attrgetter("sharding"), arrays))
    distinct = dict(zip(map(id, shardings), shardings, strict=True))  # hashing is slow
    devices = {device for each in distinct.values() for device in each.device_set}
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        return False, None
    is_bound = any(map(operator.attrgetter("committed"), arrays))
    return True, devices.pop() if is_bound else None


# The vector, and for each leaf that could lose a value whether it does.
_Joined = tuple[AnyArray, AnyArray | None]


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
        if can_lose(piece.dtype, plan.dtype):
            losses.append(lost_in_cast(piece, plan.dtype, may_round=False).any())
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
        if can_lose(leaf.dtype, plan.dtype)
    ]
    if is_traced:
        return eqx.branched_error_if(flat, losses.any(), losses.argmax(), messages)
    raise ValueError(messages[int(np.argmax(losses))])


_BATCH = 32
_BATCHED_TYPES = 4  # each takes one compilation, for a batch of leaves
SMALL = 1024  # entries of a leaf that is quicker to handle on the host


def _nearest_integer(xp: ModuleType, x: AnyArray, dtype: np.dtype) -> AnyArray:
    if x.dtype == np.bool_:
        return x.astype(dtype)
    limits = jnp.iinfo(dtype)
    if is_integer(x.dtype):
        own, scalar = jnp.iinfo(x.dtype), x.dtype.type
        low, high = max(own.min, limits.min), min(own.max, limits.max)
        return xp.clip(x, scalar(low), scalar(high)).astype(dtype)
    x = xp.rint(x)
    if xp is np:  # XLA's cast saturates, and NumPy's does not
        high = np.nextafter(float(limits.max + 1), 0)
        x = np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, high)
    return x.astype(dtype)


def _nearest_in(xp: ModuleType, x: AnyArray, dtype: np.dtype) -> AnyArray:
    if is_complex(dtype):
        return x.astype(dtype)
    if is_complex(x.dtype):
        x = xp.real(x)
    if dtype == np.bool_:
        return x > (0 if is_integer(x.dtype) else 0.5)
    return _nearest_integer(xp, x, dtype) if is_integer(dtype) else x.astype(dtype)


def _complex(xp: ModuleType, pairs: AnyArray, dtype: np.dtype) -> AnyArray:
    pairs = pairs.astype(np.finfo(dtype).dtype)
    if xp is np:
        return np.ascontiguousarray(pairs).view(dtype)
    return jax.lax.complex(pairs[..., 0::2], pairs[..., 1::2])


def _overridden(own: np.dtype, override: np.dtype) -> np.dtype:
    if is_complex(own) and not is_complex(override):  # keep the imaginary part
        return np.dtype(np.complex128 if override == np.float64 else np.complex64)
    return override


def _as_leaf(
    xp: ModuleType, piece: AnyArray, plan: Plan, index: int, override: np.dtype | None
) -> AnyArray:
    own = plan.dtypes[index]
    dtype = own if override is None else _overridden(own, override)
    if plan.is_split[index]:
        piece = _complex(xp, piece, dtype)
    elif dtype != piece.dtype:
        piece = _nearest_in(xp, piece, dtype)
    return piece.reshape(piece.shape[:-1] + plan.shapes[index])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut_compiled(flat: jax.Array, plan: Plan, override: np.dtype | None) -> list[Any]:
    flat = replicated(jax.lax.convert_element_type(flat, flat.dtype))  # not weak now
    # One split has one gradient, where slices would each pad a whole vector.
    pieces = jax.lax.split(flat, plan.sizes, axis=flat.ndim - 1) if plan.sizes else []
    return [_as_leaf(jnp, piece, plan, i, override) for i, piece in enumerate(pieces)]


_unstack = jax.jit(jnp.unstack)


def _cut_on_host(
    flat: np.ndarray, plan: Plan, override: np.dtype | None, device: object
) -> list[Any]:
    """Small leaves of one type go to the device in batches, which is far quicker."""
    leaves: list[Any] = [None] * len(plan.shapes)
    offsets = np.array(plan.offsets)
    common = [g for g in plan.alike if len(g) >= _BATCH and plan.sizes[g[0]] <= SMALL]
    for group in common[:_BATCHED_TYPES]:
        padded = group + group[: -len(group) % _BATCH]
        entries = offsets[padded][:, None] + np.arange(plan.sizes[group[0]])
        pieces = np.moveaxis(flat[..., entries], -2, 0)
        stacked = _as_leaf(np, pieces, plan, group[0], override)
        batches = [stacked[i : i + _BATCH] for i in range(0, len(padded), _BATCH)]
        placed = batches if device is None else jax.device_put(batches, device)
        rows = itertools.chain.from_iterable(map(_unstack, placed))
        for index, row in zip(group, rows, strict=False):
            leaves[index] = row
    rest = [index for index, leaf in enumerate(leaves) if leaf is None]
    copies = [
        _as_leaf(np, flat[..., plan.slices[i]].copy(), plan, i, override) for i in rest
    ]
    for index, leaf in zip(rest, jax.device_put(copies, device), strict=True):
        leaves[index] = leaf
    return leaves


def require_narrow_leaves(
    flat: AnyArray, plan: Plan, path_of: Callable[[int], str]
) -> None:
    """Refuse what a 64-bit leaf would have held, but its narrowed dtype cannot."""
    for index, dtype in enumerate(plan.dtypes):
        if is_too_wide(dtype) and not isinstance(flat, jax.core.Tracer):
            piece = np.asarray(flat)[..., plan.slices[index]]
            to_host_array(_as_leaf(np, piece, plan, index, None), path_of(index))


def cut_vector(flat: AnyArray, plan: Plan, override: np.dtype | None) -> list[Any]:
    takes_complex = is_complex(plan.dtype) or (
        override is not None and is_complex(override) and not plan.split_complex
    )
    if is_complex(flat.dtype) and not takes_complex:
        raise TypeError(
            f"Expected a vector that can be cast to {plan.dtype} without loss, got "
            f"{described(flat)}."
        )
    if is_too_wide(flat.dtype) and not isinstance(flat, jax.core.Tracer):
        flat = np.asarray(flat)
    on_host, target = host_target([flat], len(plan.shapes))
    if isinstance(flat, np.ndarray) and not on_host:
        narrow = jax.dtypes.canonicalize_dtype(flat.dtype)
        # Narrowing the whole vector first would round its large integers.
        on_host = narrow != flat.dtype and (plan.has_integers or override is not None)
        if not on_host:
            with np.errstate(over="ignore"):
                flat = flat.astype(narrow)  # a copy, for solvers reuse their vectors
    if not on_host:
        return _cut_compiled(flat, plan, override)
    with np.errstate(over="ignore"):
        return _cut_on_host(np.asarray(flat), plan, override, target)


@functools.partial(jax.jit, static_argnums=(0, 1))
def zeros(shape: Shape, dtype: np.dtype) -> jax.Array:
    """`jnp.zeros`, which would send its zero from the host at each call."""
    return jnp.zeros(shape, dtype)
