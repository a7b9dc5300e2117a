"""Cut the flat vector into leaves, each with its own shape and dtype."""

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx._ravel._placement import host_target, replicated
from jarp_eqx._ravel._plan import Plan, is_complex, is_integer
from jarp_eqx._text import described
from jarp_eqx.tree._data import AnyArray, is_numeric, is_too_wide, to_host_array

_BATCH = 32
_BATCHED_TYPES = 4  # each takes one compilation, for a batch of leaves
_SMALL = 1024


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
    common = [g for g in plan.alike if len(g) >= _BATCH and plan.sizes[g[0]] <= _SMALL]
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
    if not is_numeric(flat.dtype) or (is_complex(flat.dtype) and not takes_complex):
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
