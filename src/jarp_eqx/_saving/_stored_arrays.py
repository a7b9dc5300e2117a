"""One value of a state dict: the form in which it is stored, and the way back."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx._internals import with_weak_type
from jarp_eqx._partition._arrays import (
    as_plain_numpy,
    can_lose,
    is_concrete,
    is_key,
    is_numeric,
    is_shaped,
    kind_rank,
    lost_in_cast,
    refuse_masked,
)
from jarp_eqx._partition._metadata import same
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import array_type


def _is_row_major(array: Any) -> bool:
    order = getattr(array.format.layout, "major_to_minor", ())
    return list(order) == sorted(order)


def stored_form(key: str, value: Any) -> Any:
    refuse_masked(value, shown(key))
    if isinstance(value, jax.Ref):
        value = value[...]
    if is_key(value):
        if isinstance(value, jax.ShapeDtypeStruct):
            data = jax.eval_shape(jax.random.key_data, value)
            return data.update(sharding=value.sharding)
        value = jax.random.key_data(value)
    if is_concrete(value) and value.ndim > 1 and not _is_row_major(value):
        return jnp.copy(value)  # safetensors writes the memory as it lies
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    array = np.array(as_plain_numpy(value), order="C")
    if array.dtype.hasobject:
        raise ValueError(
            f"state_dict: {shown(key)} is a {type(value).__name__} that no plain array "
            "can hold. Use an array of numbers, or leave it out with exclude=."
        )
    return array


class Misfit(Exception):
    """One value cannot be loaded. The others are still tried, for one whole error."""


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    if value.dtype == dtype:
        return value
    # `numpy.savez` keeps only the bytes of a dtype that NumPy itself lacks. Of those,
    # bfloat16 alone has two bytes, but a dozen have one.
    if value.dtype == "V2":
        return _in_dtype(value.view(jnp.bfloat16), dtype)
    if value.dtype == "V1":
        raise Misfit(
            "the file has lost the dtype of these bytes, as numpy.savez does for "
            "float8 and int4. View them as the dtype that was saved, as in "
            "array.view(jnp.float8_e4m3fn)"
        )
    are_numbers = is_numeric(value.dtype) and is_numeric(dtype)
    # An integer may become a bool, if it is 0 or 1.
    if not are_numbers or kind_rank(value.dtype) > max(kind_rank(dtype), 1):
        raise Misfit(f"{value.dtype} is not cast to {dtype}")
    is_known = not isinstance(value, jax.core.Tracer)
    if is_known and can_lose(value.dtype, dtype) and lost_in_cast(value, dtype).any():
        raise Misfit(f"a value does not fit {dtype}")
    return value.astype(dtype)


def _target_sharding(array: Any, like: Any) -> Any:
    # An array that is bound to no device stays free to follow the others.
    is_bound = getattr(like, "committed", True) or getattr(array, "committed", False)
    if not is_bound:
        return None
    mesh = getattr(like.sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):  # `like` comes from `eval_shape`
        return None if mesh.empty else like.sharding.spec
    return like.sharding


def _as_array(value: Any, like: Any) -> Any:
    """Give a stored array the dtype, the library and the sharding of `like`."""
    if isinstance(like, np.ndarray | np.generic):
        array = np.array(_in_dtype(np.asarray(value), as_plain_numpy(like).dtype))
        return array if isinstance(like, np.ndarray) else array[()]
    if is_key(like):
        data = _in_dtype(value, np.dtype("uint32"))
        array = jax.random.wrap_key_data(data, dtype=like.dtype)
    else:
        array = _in_dtype(value, jax.dtypes.canonicalize_dtype(like.dtype))
    if isinstance(array, np.ndarray):
        array = array.copy()  # JAX may share the memory, which its owner may change
    is_weak = getattr(like, "weak_type", False)
    if isinstance(like, jax.core.Tracer) or isinstance(array, jax.core.Tracer):
        return with_weak_type(jnp.asarray(array), is_weak)
    sharding = _target_sharding(array, like)
    # Donating the result must not delete the state.
    return with_weak_type(jax.device_put(array, sharding, may_alias=False), is_weak)


def _as_number(value: Any, like: complex) -> complex:
    """The stored number, or the very object `like` if that is the same."""
    value = np.asarray(value)
    if not is_numeric(value.dtype):
        raise Misfit(f"expected a number, got {value.dtype}")
    number = value.item()
    if type(number) is not type(like):
        return number
    # A loader may have rounded it: safetensors' does for JAX, to 32 bits.
    with np.errstate(over="ignore"):
        ours = np.array(like, value.dtype if kind_rank(value.dtype) > 1 else None)
    return like if same(ours.item(), number) else number


def loaded_form(key: str, value: Any, like: Any) -> object:
    """Give a stored value the form of `like`, or raise `Misfit`."""
    if isinstance(like, jax.Ref):  # a new one, so that `like` stays as it is
        return jax.new_ref(loaded_form(key, value, like[...]))
    refuse_masked((value, like), shown(key))
    if is_key(value):
        value = jax.random.key_data(value)
    elif not isinstance(value, jax.Array):
        value = as_plain_numpy(np.asarray(value))
    expected = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    if value.shape != np.shape(expected):
        raise Misfit(f"expected shape {np.shape(expected)}, got {array_type(value)}")
    return _as_array(value, like) if is_shaped(like) else _as_number(value, like)
