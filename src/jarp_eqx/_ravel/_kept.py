"""How a `Structure` carries the arrays that are left out of the vector."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jarp_eqx.tree._data import is_key, to_host_array
from jarp_eqx.tree._metadata import Box


def keep(array: Any) -> Any:
    """Protect an array from later changes, and from jit if that would change it."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.hasobject:
        return array
    try:
        to_host_array(array, "")
    except (TypeError, ValueError):  # text, or too wide: it travels as metadata
        return Box((array.dtype, array.shape, array.tobytes()))
    copy = array.copy()
    if isinstance(copy, np.ndarray):
        copy.flags.writeable = False
    return copy


def restore(kept: Any) -> Any:
    if isinstance(kept, Box):
        dtype, shape, data = kept.value
        return np.frombuffer(data, dtype).reshape(shape)
    return kept


def same_array(a: Any, b: Any) -> bool:
    if a is b or not (eqx.is_array(a) and eqx.is_array(b)):
        return a is b or (type(a) is type(b) and a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if is_key(a):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
