"""`state_dict` and `load_state_dict`: a tree's values by name, for any file format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._replace import copy_with
from jarp_eqx._classes._storage import box
from jarp_eqx._core._arrays import (
    NUMBERS,
    can_lose,
    is_concrete,
    is_key,
    is_numeric,
    is_shaped,
    kind_rank,
    lost_in_cast,
    refuse_masked,
)
from jarp_eqx._core._metadata import Box, same
from jarp_eqx._core._paths import (
    Part,
    Patterns,
    child_path,
    holds_nodes,
    marked_fields,
    parts,
    same_path,
    shown,
    with_changes,
)
from jarp_eqx._internals import warn, with_weak_type
from jarp_eqx._text import array_type, described

_T = TypeVar("_T")


def _saved(found: Sequence[Part]) -> dict[str, int]:
    """The parts that a state dict holds: for each key, its place among `found`."""
    keys, saved = [], {}
    for index, part in enumerate(found):
        keys.append(child_path(keys[part.parent], part.name) if index else "")
        is_field = part.declared is not None and part.declared.role != "plain"
        if (
            part.is_leaf and (is_shaped(part.value) or isinstance(part.value, jax.Ref))
        ) or (type(part.value) in NUMBERS and (part.is_leaf or is_field)):
            if keys[index] in saved:
                raise same_path(keys[index])
            saved[keys[index]] = index
    return saved


def _is_row_major(array: Any) -> bool:
    order = getattr(array.format.layout, "major_to_minor", ())
    return list(order) == sorted(order)


def _stored_form(key: str, value: Any) -> Any:
    if isinstance(value, jax.Ref):
        value = value[...]
    if is_key(value):
        if isinstance(value, jax.ShapeDtypeStruct):
            data = jax.eval_shape(jax.random.key_data, value)
            return data.update(sharding=value.sharding)
        value = jax.random.key_data(value)
    if (
        getattr(value, "ndim", 0) > 1
        and is_concrete(value)
        and not _is_row_major(value)
    ):
        return jnp.copy(value)  # safetensors writes the memory as it lies
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    array = np.array(value, order="C")
    if array.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
        raise ValueError(
            f"state_dict: {shown(key)} is {described(value)}, which no plain array "
            "can hold. Use an array of numbers, or a string."
        )
    return array


def state_dict(tree: PyTree, /) -> dict[str, Any]:
    """Give a flat `{path: array}`, ready for safetensors, `numpy.savez` or Orbax.

    It holds every array, with a typed PRNG key as its key data and a `jax.Ref` as its
    value. It also holds, as 0-d NumPy arrays, the Python numbers that are leaves or are
    the value of a `static()` or `auto()` field. The entries of an `equinox.nn.State` go
    by their layers' paths.

    Raises:
        ValueError: If two of those have the same path.

    Examples:
        >>> class Head(jarp.Module):
        ...     weight: Array = jarp.array()
        ...     heads: int = jarp.static()
        >>> jarp.state_dict({"head": Head([1.0], 2)})
        {'head.weight': Array([1.], dtype=float32), 'head.heads': array(2)}
    """
    found = parts(tree, opens=holds_nodes)
    return {k: _stored_form(k, found[i].value) for k, i in _saved(found).items()}


class _Misfit(Exception):
    """One value cannot be loaded. The others are still tried, for one whole error."""


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    if value.dtype == dtype:
        return value
    if value.dtype == f"V{dtype.itemsize}" and dtype.kind == "V":
        return value.view(dtype)  # `numpy.savez` keeps only the bytes of a bfloat16
    if value.dtype == f"V{value.dtype.itemsize}":
        raise _Misfit(
            f"the file has lost the dtype of these {value.dtype.itemsize}-byte values, "
            "as numpy.savez does for bfloat16 and float8. Restore it first, as with "
            ".view(jnp.bfloat16), or save with safetensors"
        )
    if not (is_numeric(value.dtype) and is_numeric(dtype)) or kind_rank(
        value.dtype
    ) > max(kind_rank(dtype), 1):
        raise _Misfit(f"{value.dtype} is not cast to {dtype}")
    is_known = not isinstance(value, jax.core.Tracer)
    if is_known and can_lose(value.dtype, dtype) and lost_in_cast(value, dtype).any():
        raise _Misfit(f"a value does not fit {dtype}")
    return value.astype(dtype)


def _as_array(value: Any, like: Any) -> Any:
    """Give a stored array the dtype, the library and the sharding of `like`."""
    if isinstance(like, np.ndarray | np.generic):
        array = np.array(_in_dtype(np.asarray(value), like.dtype))
        return array if isinstance(like, np.ndarray) else array[()]
    if is_key(like):
        array = jax.random.wrap_key_data(
            _in_dtype(value, np.dtype("u4")), dtype=like.dtype
        )
    else:
        array = _in_dtype(value, jax.dtypes.canonicalize_dtype(like.dtype))
    if isinstance(array, np.ndarray):
        array = array.copy()  # JAX may share the memory, which its owner may change
    is_weak = getattr(like, "weak_type", False)
    if isinstance(like, jax.core.Tracer) or isinstance(array, jax.core.Tracer):
        return with_weak_type(jnp.asarray(array), is_weak)
    # An array that is bound to no device stays free to follow the others.
    is_bound = any(getattr(x, "committed", x is like) for x in (like, array))
    sharding = like.sharding if is_bound else None
    if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = None if mesh.empty else sharding.spec  # pyright: ignore[reportOptionalMemberAccess]
    # Donating the result must not delete the state.
    return with_weak_type(jax.device_put(array, sharding, may_alias=False), is_weak)


def _as_number(value: Any, like: complex, is_static: bool) -> complex:
    value = np.asarray(value)
    if not is_numeric(value.dtype):
        raise _Misfit(f"expected a number, got {value.dtype}")
    number = value.item()
    if type(number) is type(like):
        # A loader may have rounded it: safetensors' does for JAX, to 32 bits.
        with np.errstate(over="ignore"):
            ours = np.array(like, value.dtype if kind_rank(value.dtype) > 1 else None)
        if same(ours.item(), number):
            return like
    if is_static:
        raise _Misfit(f"the static value is {like!r}, but was {number!r} when saved")
    return number


def _loaded(value: Any, part: Part, found: Sequence[Part]) -> object:
    like = part.value
    if isinstance(like, jax.Ref):  # a new one, so that `like` stays as it is
        return jax.new_ref(_loaded(value, part._replace(value=like[...]), found))
    refuse_masked(value, shown(part.path))
    value = jax.random.key_data(value) if is_key(value) else value
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    expected = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    if value.shape != np.shape(expected):
        raise _Misfit(f"expected shape {np.shape(expected)}, got {array_type(value)}")
    if is_shaped(like):
        return _as_array(value, like)
    is_static = any(d.role == "static" for _, d in marked_fields(found, part))
    return _as_number(value, like, is_static)


def _set_fields(module: eqx.Module, changes: dict[str, Any]) -> eqx.Module:
    """As in unflatten, no converter runs: the values were converted before saving."""
    state, owner = vars(module), type(module).__name__
    return copy_with(
        module,
        {
            name: box(value, f"{owner}.{name}")
            if isinstance(state[name], Box)
            else value
            for name, value in changes.items()
        },
    )


def _warn_of_no_match(wanted: Collection[str], state: Mapping[str, Any]) -> None:
    ours, theirs = next(iter(wanted)), str(next(iter(state)))
    warn(
        f"load_state_dict loaded nothing: the tree has keys like {ours!r}, and the "
        f"state like {theirs!r}. Rename them, as with str.removeprefix. If this is "
        "meant, pass an empty state."
    )


def load_state_dict(
    like: _T,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    exclude: str | Iterable[str] = (),
) -> _T:
    """Give a copy of `like` with the values of a [`state_dict`][jarp_eqx.state_dict].

    Arrays take the dtype, weak type and sharding of those in `like`, but a float is
    never cast to an integer. Numbers come back as Python numbers. A `static()` number
    is only compared, and a number that `state` lacks stays as it is. As in unflatten,
    no converter or check runs, so whatever was saved can be loaded.

    Args:
        like: A tree of the right form. It may come from `filter_eval_shape`.
        state: Arrays by path.
        strict: Whether a missing array or an unexpected key is an error.
        exclude: Patterns for keys to pass over, in `like` and in `state`. There the
            values of `like` stay.

    Raises:
        ValueError: One error that lists all that does not fit.

    Examples:
        >>> like = {"w": jnp.zeros(2), "rate": 0.5}
        >>> jarp.load_state_dict(like, {"w": np.arange(2), "rate": np.array(0.25)})
        {'w': Array([0., 1.], dtype=float32), 'rate': 0.25}
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict(like, state) needs a dict of arrays by path for `state`, "
            f"got {described(state)}."
        )
    found = parts(like, opens=holds_nodes)
    saved, new, problems = _saved(found), {}, []
    excluded = Patterns(exclude, "load_state_dict(exclude=)")
    if excluded.texts:
        excluded.check_paths([*(part.path for part in found), *saved, *map(str, state)])
    wanted = [key for key in saved if not (excluded.texts and excluded.covering(key))]
    if not strict and wanted and state and not any(key in state for key in wanted):
        _warn_of_no_match(wanted, state)
    for key in wanted:
        part = found[index := saved[key]]
        if key in state:
            try:
                if (value := _loaded(state[key], part, found)) is not part.value:
                    new[index] = value
            except _Misfit as misfit:
                problems.append(f"{shown(key)}: {misfit}")
        elif strict and is_shaped(part.value):
            problems.append(f"{shown(key)}: missing from the state")
        elif strict and isinstance(part.value, jax.Ref):  # older files have none
            warn(
                f"load_state_dict: the state lacks the jax.Ref at {shown(key)}, which "
                "keeps its value. If this is meant, name it in exclude=."
            )
    if strict:
        extra = (key for key in state if key not in saved)
        problems += [
            f"{k}: unexpected key" for k in extra if not excluded.covering(str(k))
        ]
    if problems:
        advice = "; strict=False allows missing and unexpected keys" * strict
        raise ValueError(
            f"The state does not fit this {type(like).__name__}:\n  "
            + "\n  ".join(problems)
            + "\nBuild the tree as it was saved, rename the keys, or pass over some "
            + f"with exclude={advice}."
        )
    return with_changes(found, new, _set_fields)
