"""Cut the flat vector into leaves, each with its own shape and dtype."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jarp_eqx._ravel._placement import host_target, replicated, to_device
from jarp_eqx._ravel._plan import Plan, is_complex, is_integer
from jarp_eqx._text import described
from jarp_eqx.tree._data import is_numeric


def _nearest_integer(xp: Any, x: Any, dtype: Any) -> Any:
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


def _cast(xp: Any, x: Any, dtype: Any) -> Any:
    if is_complex(dtype):
        return x.astype(dtype)
    if is_complex(x.dtype):
        x = x.real
    if dtype == np.bool_:
        return x > (0 if is_integer(x.dtype) else 0.5)
    return _nearest_integer(xp, x, dtype) if is_integer(dtype) else x.astype(dtype)


def _complex(xp: Any, pairs: Any, dtype: Any) -> Any:
    pairs = pairs.astype(np.finfo(dtype).dtype)
    if xp is np:
        return np.ascontiguousarray(pairs).view(dtype)
    return jax.lax.complex(pairs[..., 0::2], pairs[..., 1::2])


def _overridden(own: Any, override: Any) -> Any:
    if is_complex(own) and not is_complex(override):  # keep the imaginary part
        return np.dtype(np.complex128 if override == np.float64 else np.complex64)
    return override


def _cut(xp: Any, flat: Any, plan: Plan, override: Any) -> list[Any]:
    batch, leaves = flat.shape[:-1], []
    if xp is np:
        pieces = [flat[..., part] if batch else flat[part] for part in plan.slices]
    else:  # one split has one gradient, where slices would each pad a whole vector
        pieces = jax.lax.split(flat, plan.sizes, axis=len(batch)) if plan.sizes else []
    rows = zip(pieces, plan.shapes, plan.dtypes, plan.is_split, strict=True)
    for piece, shape, own, is_split in rows:
        dtype = own if override is None else _overridden(own, override)
        if is_split:
            piece = _complex(xp, piece, dtype)
        elif dtype != flat.dtype:
            piece = _cast(xp, piece, dtype)
        leaves.append(piece.reshape(batch + shape))
    return leaves


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut_compiled(flat: Any, plan: Plan, override: Any) -> list[Any]:
    flat = jax.lax.convert_element_type(flat, flat.dtype)  # drops a weak type
    return _cut(jnp, replicated(flat), plan, override)


def cut(flat: Any, plan: Plan, override: Any) -> list[Any]:
    takes_complex = is_complex(plan.dtype) or (
        override is not None and is_complex(override) and not plan.split_complex
    )
    if not is_numeric(flat.dtype) or (is_complex(flat.dtype) and not takes_complex):
        raise TypeError(
            f"Expected a vector that can be cast to {plan.dtype} without loss, got "
            f"{described(flat)}."
        )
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
        return to_device(_cut(np, np.asarray(flat), plan, override), target)
