"""`state_dict` and `load_state_dict`: a tree's values by name, for any file format."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._storage import box, copy_with
from jarp_eqx._internals import warn, with_weak_type
from jarp_eqx._partition._arrays import (
    NUMBERS,
    as_plain_numpy,
    can_lose,
    is_concrete,
    is_key,
    is_numeric,
    is_shaped,
    kind_rank,
    lost_in_cast,
    refuse_unit_or_mask,
)
from jarp_eqx._partition._metadata import Box, same
from jarp_eqx._paths._parts import RAW, child_path, same_path, shown, with_changes
from jarp_eqx._paths._selection import Selection
from jarp_eqx._saving._contents import Contents
from jarp_eqx._saving._static_record import (
    RECORD_KEY,
    compare_record,
    has_every_number,
    static_differs,
    write_record,
)
from jarp_eqx._text import array_type, described

_T = TypeVar("_T")

_MAX_LISTED = 5  # keys for each kind of problem, in an error or a warning

_OPTIMIZER_MIGRATION = (
    ' For a state that jarp.optimizer saved in 0.2.0, see "Resume a run of 0.2.0" in '
    "docs/training.md."
)


def _is_row_major(array: Any) -> bool:
    order = getattr(array.format.layout, "major_to_minor", ())
    return list(order) == sorted(order)


def _stored_form(key: str, value: Any) -> Any:
    refuse_unit_or_mask(value, shown(key))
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


def state_dict(
    tree: PyTree, /, *, select: Selection = None, exclude: Selection = None
) -> dict[str, Any]:
    """Give a flat `{path: array}`, ready for safetensors, `numpy.savez` or Orbax.

    It holds every array, with a typed PRNG key as its key data and a `jax.Ref` as its
    value. Python numbers are 0-d NumPy arrays. The key `__static__` holds a record of
    static fields, strings, `None`s and the lengths of lists, which loading compares.
    Functions, classes and dtypes are passed over.

    Args:
        tree: Any PyTree.
        select: The [parts](choosing.md) to save; by default all. The numbers and static
            values of the modules that hold them are saved too.
        exclude: The parts to leave out. `"__static__"` leaves out the record.

    Raises:
        TypeError: For any other object, such as a random generator or a pandas Series.
        ValueError: If two values have the same path, if a value would lose its unit or
            mask, or if an `eqx.nn.State` does not come from `make_with_state`.

    Examples:
        >>> class Head(jarp.Module):
        ...     weight: Array = jarp.array()
        ...     bias: Array = jarp.array()
        ...     heads: int = jarp.static()
        >>> list(jarp.state_dict({"head": Head([1.0], [0.0], 2)}, exclude="**.bias"))
        ['head.weight', 'head.heads', '__static__']
    """
    chosen = Contents(tree, select, exclude, "state_dict", [RECORD_KEY])
    chosen.refuse_losses()
    if chosen.has_values and not chosen.keys:
        raise ValueError("state_dict: select= and exclude= leave nothing to save.")
    state = {
        key: _stored_form(key, chosen.all_parts[index].value)
        for key, index in chosen.keys.items()
    }
    if chosen.static and RECORD_KEY in state:
        raise same_path(RECORD_KEY)
    if chosen.static and chosen.records:
        state[RECORD_KEY] = write_record(chosen.static)
    return state


class _Misfit(Exception):
    """One value cannot be loaded. The others are still tried, for one whole error."""


def _in_dtype(value: Any, dtype: np.dtype) -> Any:
    if value.dtype == dtype:
        return value
    # `numpy.savez` keeps only the bytes of a dtype that NumPy itself lacks. Of those,
    # bfloat16 alone has two bytes, but a dozen have one.
    if value.dtype == "V2":
        return _in_dtype(value.view(jnp.bfloat16), dtype)
    if value.dtype == "V1":
        raise _Misfit(
            "the file has lost the dtype of these bytes, as numpy.savez does for "
            "float8 and int4. View them as the dtype that was saved, as in "
            "array.view(jnp.float8_e4m3fn)"
        )
    are_numbers = is_numeric(value.dtype) and is_numeric(dtype)
    # An integer may become a bool, if it is 0 or 1.
    if not are_numbers or kind_rank(value.dtype) > max(kind_rank(dtype), 1):
        raise _Misfit(f"{value.dtype} is not cast to {dtype}")
    is_known = not isinstance(value, jax.core.Tracer)
    if is_known and can_lose(value.dtype, dtype) and lost_in_cast(value, dtype).any():
        raise _Misfit(f"a value does not fit {dtype}")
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
        raise _Misfit(f"expected a number, got {value.dtype}")
    number = value.item()
    if type(number) is not type(like):
        return number
    # A loader may have rounded it: safetensors' does for JAX, to 32 bits.
    with np.errstate(over="ignore"):
        ours = np.array(like, value.dtype if kind_rank(value.dtype) > 1 else None)
    return like if same(ours.item(), number) else number


def _loaded_form(key: str, value: Any, like: Any) -> object:
    """Give a stored value the form of `like`, or raise `_Misfit`."""
    if isinstance(like, jax.Ref):  # a new one, so that `like` stays as it is
        return jax.new_ref(_loaded_form(key, value, like[...]))
    refuse_unit_or_mask((value, like), shown(key))
    if is_key(value):
        value = jax.random.key_data(value)
    elif not isinstance(value, jax.Array):
        value = as_plain_numpy(np.asarray(value))
    expected = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    if value.shape != np.shape(expected):
        raise _Misfit(f"expected shape {np.shape(expected)}, got {array_type(value)}")
    return _as_array(value, like) if is_shaped(like) else _as_number(value, like)


def _set_fields(module: eqx.Module, changes: dict[str, Any]) -> eqx.Module:
    """As in unflatten, no converter runs: the values were converted before saving."""
    state, values = vars(module), dict(changes)
    for name, value in changes.items():
        if isinstance(state[name], Box):
            values[name] = box(value, f"{type(module).__name__}.{name}")
    return copy_with(module, values)


def _read(
    chosen: Contents, state: Mapping[str, Any]
) -> tuple[dict[int, object], dict[str, str]]:
    """The new values by the index of their part, and what does not fit by path."""
    new, misfits, compared = {}, {}, chosen.containers | chosen.static
    for key, index in chosen.keys.items():
        like = chosen.all_parts[index].value
        try:
            value = _loaded_form(key, state[key], like) if key in state else like
        except _Misfit as misfit:
            misfits[key] = str(misfit)
            continue
        if value is not like and key in chosen.static:
            misfits[key] = static_differs(like, repr(value))
        elif value is not like:
            new[index] = value
        elif key not in state and type(like) in NUMBERS:
            compared[key] = like  # it may have been a `None` or a string when saved
    for key in chosen.records:
        misfits |= compare_record(key, state[key], compared)
    return new, misfits


def _missing(
    chosen: Contents, absent: Sequence[str], state: Mapping[str, Any]
) -> list[str]:
    """Those of the absent keys that the state ought to have.

    Other frameworks save no Python number of a layer, such as the rate of a dropout.
    """
    records = [key for key in chosen.records if absent and has_every_number(state[key])]
    complete = tuple(key.removesuffix(RECORD_KEY) for key in records)
    return [
        key
        for key in absent
        if key.startswith(complete) or not chosen.is_number_in_module(key)
    ]


def _some(lines: Sequence[str], rest: str) -> list[str]:
    if len(lines) <= _MAX_LISTED:
        return list(lines)
    return [*lines[:_MAX_LISTED], f"... and {len(lines) - _MAX_LISTED:,} more {rest}"]


def _near_miss(key: str, others: Sequence[str]) -> str | None:
    for other in others:
        if other.endswith(f".{key}") or key.endswith(f".{other}"):
            return other
    return next(iter(difflib.get_close_matches(key, others, n=1)), None)


def _key_problems(missing: Sequence[str], unexpected: Sequence[str]) -> list[str]:
    lines = [f"{shown(key)}: missing from the state" for key in missing]
    for number, key in enumerate(missing[:_MAX_LISTED]):
        if near := _near_miss(key, unexpected):
            lines[number] += f", which has {near!r}"
    unused = [f"{key}: unexpected key" for key in unexpected]
    return _some(lines, "missing") + _some(unused, "unexpected")


def _refuse_other_units(absent: Iterable[str], state: Mapping[str, Any]) -> None:
    """Raise if one side has a natural value where the other has its `.raw` value."""
    meaning = (
        "In `params`, a key that ends in .raw holds the unconstrained form of a value "
        "with a bound, scale or transform, which differs from the value itself."
    )
    for key in absent:
        raw, natural = child_path(key, RAW), key.removesuffix(f".{RAW}")
        if raw in state:
            raise ValueError(
                f"The tree needs {shown(key)!r}, but the state has {raw!r}. {meaning} "
                "Load this state into `params`, and get the model from build(params)."
                f"{_OPTIMIZER_MIGRATION}"
            )
        if natural in state:
            raise ValueError(
                f"The tree needs {key!r}, but the state has {natural!r}. {meaning} If "
                "the state is a model's, load it into the model, and call "
                "jarp.parameters on that. If it holds `params` or an optimiser's state "
                "from jarp-eqx 0.1.0, rename its keys: the changelog has the migration."
            )


def _lie_in_optax(paths: Iterable[str], chosen: Contents) -> bool:
    """Whether any of these paths leads into the state of an optimiser."""
    states = tuple(
        child_path(part.path, "")
        for part in chosen.all_parts
        if type(part.value).__module__.split(".")[0] == "optax"
    )
    return any(path.startswith(states) for path in paths)


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def load_state_dict(
    like: _T,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    select: Selection = None,
    exclude: Selection = None,
) -> _T:
    """Give a copy of `like` with the values of a [`state_dict`][jarp_eqx.state_dict].

    Arrays take the dtype, weak type and sharding of those in `like`, but a float is
    never cast to an integer. Numbers come back as Python numbers. A state from another
    framework may lack those in modules, which then stay as they are. Static values are
    only compared. As in unflatten, no converter or check runs, so whatever was saved
    can be loaded.

    Args:
        like: A tree of the right form. It may come from `filter_eval_shape`.
        state: Arrays by path.
        strict: Whether a missing value or an unexpected key is an error. Otherwise one
            warning lists them.
        select: The [parts](choosing.md) to load, with the numbers and static values of
            the modules that hold them; by default all.
        exclude: The parts to pass over, in `like` and in `state`. There the values of
            `like` stay.

    Raises:
        ValueError: One error for all that does not fit, or if nothing would be loaded.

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
    chosen = Contents(like, select, exclude, "load_state_dict", map(str, state))
    wanted = [key for key in chosen.keys if key not in chosen.static]
    absent = [key for key in wanted if key not in state]
    _refuse_other_units(absent, state)
    new, misfits = _read(chosen, state)

    loads_nothing = chosen.has_values and len(absent) == len(wanted)
    missing = [key for key in _missing(chosen, absent, state) if key not in misfits]
    unexpected = [key for key in chosen.unexpected if key not in misfits]
    key_problems = _key_problems(missing, unexpected)
    problems = _some([f"{shown(k)}: {x}" for k, x in misfits.items()], "that differ")
    if strict or loads_nothing:
        problems += key_problems
    if loads_nothing:
        problems.append("nothing would be loaded")
    if problems:
        migration = _OPTIMIZER_MIGRATION if _lie_in_optax(misfits, chosen) else ""
        raise ValueError(
            f"The state does not fit this {type(like).__name__}:{_indented(problems)}\n"
            "Build the tree as it was saved, or rename the keys. If a difference is "
            f"meant, name that part in exclude=.{migration}"
        )
    if key_problems:
        warn(
            f"load_state_dict left arrays unloaded or keys unused:"
            f"{_indented(key_problems)}\nIf this is meant, name them in exclude=."
        )
    return with_changes(chosen.all_parts, new, _set_fields)
